"""The records that go in and out of the database. Importing this module needs no SQLAlchemy."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tuner.core.code import digest
from tuner.core.traits import Traits

KEY = ("operation", "problem", "device", "toolchain")
FAULTS = ("wrong", "illegal_access", "crash")  # the statuses that are the candidate's own fault, and bar it
KILLED = "killed"  # the status of a trial whose worker was ended from outside, which says nothing of the candidate

Values = Mapping[str, Any]  # a config's values, as JSON holds them


@dataclass(frozen=True, kw_only=True)
class ProblemKey:
    """Identifies a problem on a device with a toolchain, and has what the commands show of it."""

    operation: str
    problem: str
    device: str
    toolchain: str
    label: str
    flops: float
    min_bytes: int


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One candidate's time on one call, or why it failed."""

    stage: str  # "search" or "final"
    instance: str
    fingerprint: str
    status: str  # "ok" and "slow" have a time; the others have a reason
    time_us: float | None = None
    reason: str | None = None
    elapsed_s: float = 0.0  # since this run began on this problem
    # The GPU resources that the binary uses. With several launches, each is the maximum.
    registers: int | None = None  # for each thread
    spills: int | None = None  # words of local memory for each thread
    shared_bytes: int | None = None
    call_id: str = ""


@dataclass(frozen=True, kw_only=True)
class Winner:
    """The winner of a final on one call, with the times that were measured beside it."""

    fingerprint: str
    instance: str
    time_us: float
    spread_us: float
    default_us: float | None
    torch_us: float | None
    ceiling_bytes_per_s: float | None
    default_instance: str | None = None
    call_id: str = ""


@dataclass(frozen=True, kw_only=True)
class SearchedList:
    """Says that a search on one call could choose from a list of configs. Problems share the list by its digest."""

    call_id: str
    fingerprint: str  # the default config's, which gives the version of the code and the checks
    digest: str  # empty if it is not known
    size: int
    names: frozenset[str] | None = None  # set where the loader has decoded them already


@dataclass(frozen=True, kw_only=True)
class Check(Traits):
    """Says that a winner was verified on a call with these traits. A failed check has only the traits that were new."""

    instance: str
    fingerprint: str
    passed: bool = True
    dummies: Mapping[str, int] = field(default_factory=dict)  # the `dummy_level` of each tensor with dummy values
    blank: str = ""  # the `work_digest` of a call that had no work
    same_bits: bool | None = None  # whether it gave the very bits of the config that it replaces, if that is known
    # Set on a check that chooses the config for exact mode: a digest of the first valid config, whose bits it gives.
    exact_for: str | None = None


def list_digest(names: Iterable[str]) -> str:
    return digest("\n".join(sorted(names)))


@dataclass(eq=False)
class StoredProblem:
    """All that is stored under one key, for any version of the code."""

    key: ProblemKey
    id: int | None = None  # None if nothing is stored yet
    settled: bool = False  # whether a final has been held since the last trial
    trials: list[Trial] = field(default_factory=list)  # of the current search, in order
    wrong_before: list[Trial] = field(default_factory=list)  # the wrong results of earlier searches
    winners: list[Winner] = field(default_factory=list)  # newest first
    lists: list[SearchedList] = field(default_factory=list)  # newest first
    untranslated: dict[Winner, Winner] = field(default_factory=dict)  # the stored row of a winner that was translated
