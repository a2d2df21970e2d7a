"""Which stored entries are stale, and what has become of them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tuner.core.device import Device
from tuner.prediction.evidence import Evidence, is_evidence, leave_evidence
from tuner.runtime.devices import toolchain
from tuner.storage.database import Database
from tuner.storage.schema import FAULTS, Trial
from tuner.storage.table import TableEntry
from tuner.tuning.entries import describe, restored
from tuner.tuning.inspection import Inspector
from tuner.tuning.learning import learn
from tuner.tuning.rematch import Rematch, Result, hold_rematches
from tuner.tuning.run import check_size

FAILING = ("invalid", "wrong", "failed", "slower")


@dataclass(frozen=True)
class Finding:
    entry: TableEntry
    stale: str | None  # "source" or "toolchain"
    verdict: str  # "current", "unchecked", "ok", or one of `FAILING`
    reason: str
    time_us: float | None = None  # now: of the stored winner, or of the new one if that is no longer an instance
    best: str | None = None
    best_us: float | None = None


def recheck(
    database: Database, inspector: Inspector, *, most_slowdown: float, timeout: float, update: bool
) -> Iterator[Finding]:
    """A finding for each problem and device. Those that take no time come first."""
    if update and database.read_only:
        database.begin([])  # raises
    waiting: dict[Device, list[tuple[Finding, Rematch]]] = defaultdict(list)
    for entry in _in_use(database, inspector):
        finding, rematch = _examine(entry, database, inspector)
        if rematch is None:
            yield finding
        else:
            waiting[inspector.devices[entry.subject.device]].append((finding, rematch))
    for device, pairs in waiting.items():
        rematches = [rematch for _, rematch in pairs]
        if update:
            database.begin([describe(each.target, each.problem, device) for each in rematches])
        results = hold_rematches(rematches, device, inspector.locations[device], timeout)
        for result, (finding, rematch) in zip(results, pairs, strict=True):
            if update:
                _store(database, finding, rematch, result, device)
            yield _judge(finding, rematch, result, most_slowdown)
        for target in dict.fromkeys(each.target for each in rematches if update):
            learn(database, target, device)


def _in_use(database: Database, inspector: Inspector) -> list[TableEntry]:
    """Of each problem and device's entries, the one that dispatch trusts most."""
    entries = database.as_table().entries
    trust = [None, "toolchain", "source"]
    first: dict[tuple[str, ...], TableEntry] = {}
    for entry in sorted(entries, key=lambda each: trust.index(inspector.staleness(each.subject, each.winner))):
        first.setdefault(entry.key[:3], entry)
    return sorted(
        first.values(), key=lambda each: (each.subject.operation, each.subject.device, each.subject.min_bytes)
    )


def _examine(entry: TableEntry, database: Database, inspector: Inspector) -> tuple[Finding, Rematch | None]:
    """What is known before anything runs, and the rematch that would tell more."""
    subject, stale = entry.subject, inspector.staleness(entry.subject, entry.winner)
    target, device = inspector.targets.get(subject.operation), inspector.devices.get(subject.device)
    objection = inspector.objection(subject, entry.winner)

    def unchecked(why: str) -> tuple[Finding, None]:
        return Finding(entry, stale, "invalid" if objection else "unchecked", objection or why), None

    if target is None:
        return unchecked("its operation is not known here")
    if device is None:
        return unchecked("its GPU model is not here")
    if not stale and not objection:
        return Finding(entry, None, "current", "its source and toolchain are those of this process"), None
    problem = restored(target, subject)
    if problem is None:
        return unchecked("its problem cannot be made from its key alone, so tune it again")
    try:
        target.default(problem, device)
        check_size(problem, device, inspector.locations[device])
        wrong = database.history(describe(target, problem, device), list(target.fingerprints.values())).wrong
    except Exception as error:  # the problem's class may have changed in any way since
        return unchecked(f"its problem cannot be run here: {error}")
    changes = ["the source of its family has changed"] if stale == "source" else []
    if subject.toolchain != toolchain(device):
        changes.append(f"it was tuned under {subject.toolchain}, and this is {toolchain(device)}")
    finding = Finding(entry, stale, "invalid" if objection else "ok", objection or ", and ".join(changes))
    rivals = {trial.instance: trial.time_us for trial in entry.trials if trial.time_us}
    return finding, Rematch(target, problem, entry.winner, rivals, wrong)


def _judge(finding: Finding, rematch: Rematch, result: Result, most_slowdown: float) -> Finding:
    old, best, instance = rematch.holder, result.winner, rematch.target.existing(rematch.holder.instance)
    name = instance.name if instance else old.instance
    failures = {trial.instance: trial for trial in result.trials if trial.reason}
    if best:
        time = None if name in failures or name in rematch.barred else result.times.get(name, best.time_us)
        finding = replace(finding, time_us=time, best=best.instance, best_us=best.time_us)
    if finding.verdict == "invalid":
        return finding

    def verdict(word: str, why: str) -> Finding:
        return replace(finding, verdict=word, reason=f"{finding.reason}; {why}")

    if name in rematch.barred:
        return verdict("wrong", f"{name} has given a wrong result here before")
    for trial in sorted(failures.values(), key=lambda each: each.instance != name):
        if trial.status in FAULTS or trial.instance == name:
            word = "wrong" if trial.status == "wrong" else "failed"
            return verdict(word, f"{trial.instance} failed as {trial.status}: {trial.reason}")
    if finding.time_us is None:
        return verdict("failed", str(result.error))
    if finding.time_us > (1 + most_slowdown) * old.time_us:
        return verdict("slower", f"it takes {finding.time_us / old.time_us - 1:.1%} longer")
    return finding


def _store(database: Database, finding: Finding, rematch: Rematch, result: Result, device: Device) -> None:
    """A winner that another run has stored in the meantime stays."""
    target, subject, old = rematch.target, result.subject, finding.entry.evidence
    for trial in result.trials:
        database.add_trial(subject, trial)
    replacing = None if finding.stale else rematch.holder.instance
    fingerprints = list(target.fingerprints.values())
    if result.winner and database.settle(subject, result.winner, fingerprints, replacing=replacing):
        # The old search knows far more instances than this final, whose times put it on the new scale.
        outcomes = Evidence.parse(old.trials).outcomes if old and is_evidence(old) else ()
        earlier = [
            Trial(stage="search", instance=each.instance, fingerprint="", status="ok", time_us=each.slowdown)
            for each in outcomes
        ]
        trials = [*earlier, *result.trials]
        leave_evidence(database, subject, target, rematch.problem, device, trials, result.winner.instance)
