"""Finds the stored winners that are stale, and verifies and times them again in a new final."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tuner.core.case import Case
from tuner.core.device import Device
from tuner.core.target import Target
from tuner.errors import TuningError
from tuner.history.history import History
from tuner.history.inspection import Inspector
from tuner.history.listing import WinnerRow, list_winners
from tuner.history.loading import stored_keys, translate
from tuner.runtime.devices import toolchain
from tuner.storage.database import Database
from tuner.storage.records import FAULTS, ProblemKey, Trial, Winner
from tuner.tuning.options import Options
from tuner.tuning.result import Tuned
from tuner.tuning.run import tune
from tuner.tuning.task import Request
from tuner.workers.executor import Executor

_CHANGES = {"source": "the source of its kernel has changed", "checks": "its reference, tolerance or clock has changed"}

FAILING = ("invalid", "wrong", "failed", "slower")


@dataclass(frozen=True)
class Finding:
    key: ProblemKey
    winner: Winner
    stale: str | None  # "source", "checks" or "toolchain"
    verdict: str  # "current", "unchecked", "ok", or one of `FAILING`
    reason: str
    time_us: float | None = None  # the stored winner's new time, or the new winner's if the stored one is invalid
    best: str | None = None
    best_us: float | None = None


def recheck(
    database: Database,
    inspector: Inspector,
    executor: Executor,
    workload: Sequence[Request],
    *,
    most_slowdown: float,
    timeout: float,
    update: bool,
) -> Iterator[Finding]:
    """Yield a finding for each problem and device, first those that need no run. `workload` has saved inputs."""
    if update and database.read_only:
        database.begin([])  # raises the error that says that the database is read-only
    recorded = by_stored_key(workload, database)
    waiting: dict[Device, list[tuple[Finding, Request]]] = defaultdict(list)
    for row in _checked_rows(database, inspector):
        request = recorded.get((row.key.operation, row.key.problem))
        finding, needed = _examine(row, request.case if request else None, database, inspector, executor)
        if needed is None:
            yield finding
        else:
            waiting[inspector.devices[row.key.device]].append((finding, needed))
    for device, pairs in waiting.items():
        with tempfile.TemporaryDirectory() as folder:
            results = database if update else Database(f"{folder}/recheck.db")
            requests, locations = [request for _, request in pairs], [inspector.locations[device]]
            outcomes = tune(requests, executor, locations, results, Options(timeout=timeout), quiet=True)
            for (finding, request), outcome in zip(pairs, outcomes, strict=True):
                history = History(request.target, request.case.problem, device, results)
                yield _with_verdict(finding, history, request, outcome, most_slowdown)


def by_stored_key(workload: Sequence[Request], database: Database) -> dict[tuple[str, str], Request]:
    """Return a workload's requests by the name and the key under which their results are stored."""
    found: dict[tuple[str, str], Request] = {}
    for request in workload:
        target, problem = request.target, request.case.problem
        found |= {(target.name, key): request for key in stored_keys(database, target, problem, target.key(problem))}
    return found


def _checked_rows(database: Database, inspector: Inspector) -> list[WinnerRow]:
    """Return the winners that calls run. For a key that has none, return the stored one that has changed least."""
    order = [None, "toolchain", "checks", "source"]

    def distance(row: WinnerRow) -> int:
        assert row.winner is not None
        return order.index(inspector.staleness(row.key, row.winner))

    checked = []
    for rows in list_winners(database, inspector):
        checked += [row for row in rows if row.runs] or sorted((row for row in rows if row.winner), key=distance)[:1]
    return sorted(checked, key=lambda row: (row.key.operation, row.key.device, row.key.min_bytes))


def _examine(
    row: WinnerRow, recorded: Case | None, database: Database, inspector: Inspector, executor: Executor
) -> tuple[Finding, Request | None]:
    """Return what is known of a winner before anything runs, and the request that would tell more."""
    key, winner = row.key, row.displaced or row.winner
    assert row.winner is not None and winner is not None
    stale, invalidity = inspector.staleness(key, winner), inspector.invalidity(key, winner)
    target, device = inspector.targets.get(key.operation), inspector.devices.get(key.device)

    def unchecked(why: str) -> tuple[Finding, None]:
        return Finding(key, winner, stale, "invalid" if invalidity else "unchecked", invalidity or why), None

    if target is None:
        return unchecked("its operation or kernel is not known here, so --import the module that defines it")
    if device is None:
        return unchecked("its GPU model is not here")
    if not inspector.knows_code(key):
        return unchecked("its problem cannot be made from its key alone, so --import the functions that it names")
    if row.runs and not row.displaced and not stale:
        return Finding(key, winner, None, "current", "its source and toolchain are those of this process"), None
    try:
        case = case_of(target, key, winner, recorded, database)
        if case is None or case.skip_reason:
            change = _CHANGES.get(stale or "", "it may be out of date")
            return unchecked(
                f"{change}, and {case.skip_reason if case else 'no call of it was saved'}: give --workload"
            )
        target.default(case.problem, device)
        case.check_memory(device, partial(executor.memory, inspector.locations[device]))
    except Exception as error:  # the problem's class, or the kernel, may have changed in any way since
        return unchecked(f"its problem cannot be run here: {error}")
    history = History(target, case.problem, device, database)
    if not stale and not invalidity and not history.usable(winner.instance):
        invalidity = f"{winner.instance} is no longer among its configs"
    changes = [_CHANGES[stale]] if stale in _CHANGES else []
    if key.toolchain != toolchain(device):
        changes.append(f"it was tuned under {key.toolchain}, and this is {toolchain(device)}")
    reason = invalidity or ", and ".join(changes) or "it has failed since it won"
    finding = Finding(
        key,
        winner,
        stale,
        "invalid" if invalidity else "ok",
        reason + f"; calls run {row.winner.instance}" * bool(row.displaced),
    )
    if winner.instance in history.wrong and not invalidity:
        return _failed(finding, "wrong", f"{winner.instance} has given a wrong result here before"), None
    database.overview.add_trials([row.stored], "finals")
    translate(row.stored, target)
    finals = (trial for trial in row.stored.trials if trial.call_id == winner.call_id)
    finalists = sorted((trial.time_us, trial.instance) for trial in finals if trial.time_us)
    names = dict.fromkeys([winner.instance, *(name for _, name in finalists if name not in history.wrong)])
    return finding, Request(target, case, recheck=list(names))


def case_of(target: Target, key: ProblemKey, winner: Winner, recorded: Case | None, database: Database) -> Case | None:
    """Return the winner's own call if it can be rebuilt, since its time is compared, and else the recorded call."""
    if recorded and not recorded.skip_reason and winner.call_id in ("", target.call_id(recorded.problem)):
        return recorded
    stored = target.stored_case(key.problem, database.saved_call(key, winner.call_id))
    return (
        recorded if recorded and not recorded.skip_reason and (not stored or stored.skip_reason) else stored or recorded
    )


def _with_verdict(
    finding: Finding, history: History, request: Request, outcome: Tuned | TuningError, most_slowdown: float
) -> Finding:
    old = finding.winner
    name = instance.name if (instance := history.target.existing(old.instance)) else old.instance
    trials: Sequence[Trial] = history.trials if isinstance(outcome, TuningError) else outcome._recorded
    # A kernel's config that disagrees with the others is refused before the final.
    refused = {trial.instance: trial for trial in trials if trial.reason and trial.instance in request.recheck}
    results = refused | {trial.instance: trial for trial in trials if trial.stage == "final"}
    if isinstance(outcome, Tuned):
        time = results[name].time_us if name in results else outcome.time_us
        finding = replace(finding, time_us=time, best=outcome.instance.name, best_us=outcome.time_us)
    if finding.verdict == "invalid":
        return finding
    for trial in sorted(results.values(), key=lambda trial: trial.instance != name):
        if trial.reason and (trial.status in FAULTS or trial.instance == name):
            verdict = "wrong" if trial.status == "wrong" else "failed"
            return _failed(finding, verdict, f"{trial.instance} failed as {trial.status}: {trial.reason}")
    if finding.time_us is None:
        return _failed(finding, "failed", str(outcome))
    if finding.time_us > (1 + most_slowdown) * old.time_us:
        return _failed(finding, "slower", f"it takes {finding.time_us / old.time_us - 1:.1%} longer")
    return finding


def _failed(finding: Finding, verdict: str, why: str) -> Finding:
    return replace(finding, verdict=verdict, reason=f"{finding.reason}; {why}")
