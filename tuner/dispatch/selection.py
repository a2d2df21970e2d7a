"""Which instance runs a problem. This reads the database, and never times or writes."""

from dataclasses import dataclass

from tuner.registry.device import Device
from tuner.registry.family import Instance
from tuner.registry.operation import Catalogue
from tuner.registry.problem import Problem
from tuner.storage.database import Database
from tuner.tuning.entries import stored_winners


@dataclass(frozen=True, kw_only=True)
class Selection:
    """What `.select()` returns."""

    instance: Instance
    source: str  # "tuned" or "default"
    stale: bool  # tuned under another toolchain
    reason: str


def select(catalogue: Catalogue, problem: Problem, device: Device, database: Database) -> Selection:
    """The stored winner, or on a miss the default."""
    entries = [] if device.backend == "cpu" else stored_winners(database, catalogue, problem, device)
    for entry in entries:
        if entry.same_source and entry.instance:
            reason = f"it won with {entry.winner.time_us:.1f} us under {entry.toolchain}"
            return Selection(instance=entry.instance, source="tuned", stale=not entry.same_toolchain, reason=reason)
    if device.backend == "cpu":
        reason = "CPU tensors run on torch unless TRITON_INTERPRET=1"
    elif not entries:
        reason = f"{database.name} has no winner for this problem on {device.name}"
    elif entries[0].same_source:
        reason = "the stored winner is no longer a valid instance"
    else:
        reason = "the stored winner is stale, since the source of its family has changed"
    return Selection(instance=catalogue.default(problem, device), source="default", stale=False, reason=reason)
