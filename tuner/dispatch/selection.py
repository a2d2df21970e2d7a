"""Which instance runs a problem. This reads the database, and never times or writes."""

from dataclasses import dataclass

from tuner import settings
from tuner.prediction.evidence import FORMAT
from tuner.prediction.predictor import Predictor
from tuner.prediction.ranking import Ranker, Ranking
from tuner.registry.device import Device
from tuner.registry.family import Instance
from tuner.registry.operation import Catalogue
from tuner.registry.problem import Problem
from tuner.storage.database import Database, Found
from tuner.tuning.entries import as_entries, describe


@dataclass(frozen=True, kw_only=True)
class Selection:
    """What `.select()` returns."""

    instance: Instance
    source: str  # "tuned", "predicted" or "default"
    stale: bool  # tuned under another toolchain
    reason: str


class Selector:
    """One operation's choices. It keeps a predictor for each device, but only as long as the database has the same."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._rankers: dict[str, tuple[str, Ranker]] = {}

    def select(self, problem: Problem, device: Device, database: Database) -> Selection:
        """The stored winner; on a miss the prediction, if the policy allows and there is one; or the default."""
        catalogue = self._catalogue
        if device.backend == "cpu":
            return _default(catalogue.default(problem, device), "CPU tensors run on torch unless TRITON_INTERPRET=1")
        found = database.find(describe(catalogue, problem, device))
        entries = as_entries(found.winners, catalogue, problem, device)
        for entry in entries:
            if entry.same_source and entry.instance:
                reason = f"it won with {entry.winner.time_us:.1f} us under {entry.toolchain}"
                return Selection(instance=entry.instance, source="tuned", stale=not entry.same_toolchain, reason=reason)
        if not entries:
            miss = f"{database.name} has no winner for this problem on {device.name}"
        elif entries[0].same_source:
            miss = "the stored winner is no longer a valid instance"
        else:
            miss = "the stored winner is stale, since the source of its family has changed"
        if not found.predictor or settings.on_miss() not in ("predict", "tune"):
            return _default(catalogue.default(problem, device), miss)
        ranking = self._ranking(problem, device, database, found)
        if ranking is None:
            unusable = "its predictor is damaged or another release's, until the next tuning"
            return _default(catalogue.default(problem, device), f"{miss}, and {unusable}")
        [nearest], best = ranking.neighbours(1), next(iter(ranking), None)
        if best is None:
            lack = "is too far" if ranking.is_far else "suggests nothing that is valid here"
            return _default(ranking.default, f"{miss}, and the nearest tuned problem, {nearest.problem}, {lack}")
        reason = (
            f"{miss}, and it ranks first by the trials of other problems, of which the nearest is {nearest.problem}"
        )
        return Selection(instance=best.instance, source="predicted", stale=False, reason=reason)

    def ranking(self, problem: Problem, device: Device, database: Database) -> Ranking | None:
        """What a prediction rests on, or None with no usable predictor."""
        found = database.find(describe(self._catalogue, problem, device))
        return self._ranking(problem, device, database, found)

    def _ranking(self, problem: Problem, device: Device, database: Database, found: Found) -> Ranking | None:
        known, ranker = self._rankers.get(device.name, (None, None))
        if known != found.predictor:
            stored = database.evidence.predictor(self._catalogue.operation.name, device.name)
            if stored is None:
                return None
            ranker = Ranker(self._catalogue, Predictor.loads(stored.arrays)) if stored.is_sound(FORMAT) else None
            if ranker:
                self._rankers[device.name] = stored.digest, ranker
        return Ranking(ranker, problem, device, found.failed) if ranker else None


def _default(instance: Instance, reason: str) -> Selection:
    return Selection(instance=instance, source="default", stale=False, reason=reason)
