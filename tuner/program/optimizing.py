"""Tunes the keys of a recorded program, and says for each what has changed and what that gains."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from tuner.core.device import Device
from tuner.core.names import AUTHORS
from tuner.errors import NotReached, TuningError
from tuner.history.barred import barred_options
from tuner.history.exact import keeps_bits
from tuner.history.history import History
from tuner.program.planning import RecordedKey
from tuner.program.summary import Outcome, Outcomes, change_text
from tuner.storage.database import Database
from tuner.tuning.confirmation import LEAST_GAIN
from tuner.tuning.options import Options
from tuner.tuning.result import Tuned
from tuner.tuning.run import tune
from tuner.tuning.task import Request
from tuner.workers.executor import Executor


def optimize(
    keys: Sequence[RecordedKey],
    executor: Executor,
    locations: Sequence[torch.device],
    database: Database,
    options: Options,
) -> Outcomes:
    """Tune the keys that have requests, and return the outcomes of every key."""
    requests = [request for key in keys for request in _requests(key)]
    device = executor.device(locations[0])
    database.begin([])
    if requests and requests[0].exact:
        _withdraw_other_bits(requests, database)
    tuned = tune(requests, executor, locations, database, options, quiet=False) if requests else []
    outcomes = (_outcome(*pair, database, device) for pair in zip(requests, tuned, strict=False))
    return {(key.kernel, key.key): _of_key(key, outcomes) for key in keys}


def _requests(key: RecordedKey) -> list[Request]:
    return [key.request, *(request for _, request in key.variants)] if key.request else []


def _of_key(key: RecordedKey, outcomes: Iterator[Outcome]) -> list[Outcome]:
    """Take the outcomes of a key's requests. A variant with no change of its own gets the key's."""
    if key.request is None:
        return [Outcome(reason=key.reason)]
    own, *variants = (replace(next(outcomes), share=share) for share in (1, *(share for share, _ in key.variants)))
    changed = [variant for variant in variants if variant.change]
    rest = replace(own, share=1 - sum(variant.share for variant in changed))
    if variants and not changed and not own.change:
        rest = replace(rest, reason=variants[0].reason)
    return [*changed, *[rest] * (rest.share > 1e-9)]


def _withdraw_other_bits(requests: Sequence[Request], database: Database) -> None:
    """Delete the changes that earlier runs have stored for these kernels, unless they are known to keep the bits."""
    for name in {request.target.name for request in requests if request.case.follows_author}:
        winners = database.winners_of(name)
        database.withdraw(
            [key for key, won in winners if won.instance != AUTHORS and not keeps_bits(database, key, won)]
        )


def _outcome(request: Request, tuned: Tuned | TuningError, database: Database, device: Device) -> Outcome:
    case = request.case
    label, history = case.problem.label, History(request.target, case.problem, device, database)
    best = history.best
    if isinstance(tuned, TuningError) and not (isinstance(tuned, NotReached) and best and best.won):
        cause = "it was not reached within --seconds; the same command goes on" if isinstance(tuned, NotReached) else ""
        return Outcome(
            label, reason=cause or str(tuned).removeprefix(f"{request.target.name}: ").removeprefix(f"{label}: ")
        )
    if best is None or not best.won or best.name == case.incumbent:
        return Outcome(label, reason=_why_unchanged(request, tuned, database, device))
    winner, comparison = best.winner, tuned._comparison if isinstance(tuned, Tuned) else None
    if comparison:
        ratio = comparison.after_us / comparison.before_us
    else:
        ratio = winner.time_us / winner.default_us if winner.default_us and case.follows_author else 1
    same_bits = comparison.same_bits if comparison else keeps_bits(database, history.key, winner)
    return Outcome(label, change=dict(history.instance(best).values), ratio=ratio, same_bits=same_bits)


def _why_unchanged(request: Request, tuned: Tuned | TuningError, database: Database, device: Device) -> str:
    if request.case.follows_author and (causes := barred_options(database, request.target, device.name).causes):
        change = change_text(next(iter(causes.values())))
        return f"it keeps its {' and '.join(causes)}, since {change} gave a wrong result or crashed"
    if isinstance(tuned, Tuned) and tuned._passed_over:
        return tuned._passed_over[0]
    if request.case.follows_author and not device.is_gpu and not getattr(request.case.problem, "variant", ""):
        return "the interpreter ignores options, so only --vary can change a launch"
    subject = "no change" if request.case.follows_author else "over Triton's choice, no config of its list"
    return f"{subject} gains {LEAST_GAIN:.0%}"
