"""Decides whether the checks that a winner has passed hold for another call."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from tuner.core.fingerprint import code_of, version_of
from tuner.core.traits import Traits
from tuner.storage.database import Database
from tuner.storage.records import Check, ProblemKey

MOST_CHECKS = 32  # that one winner passes. Calls with further traits then run it as it is


@dataclass(frozen=True)
class Doubts:
    """What the values of the verified calls have left open."""

    dummies: dict[str, int]  # the tensors that have had only dummy values, with the highest level among those
    blanks: set[str] | None  # if those calls have had no work, their digests

    def __bool__(self) -> bool:
        return bool(self.dummies) or self.blanks is not None


class Coverage:
    """The checks of one winner."""

    def __init__(self, checks: Iterable[Check]) -> None:
        self.checks = list(checks)

    @property
    def passed(self) -> list[Check]:
        return [check for check in self.checks if check.passed]

    def failure(self, traits: Traits) -> Check | None:
        """Return a failed check whose call had something in common with this one that no passed check had."""
        failed = (check for check in self.checks if not check.passed and check.constants == traits.constants)
        return next((check for check in failed if not check.lengths or check.facts & traits.facts), None)

    def new_traits(self, traits: Traits) -> Traits | None:
        """Return what no passed check has covered of a call, or None. For new constants it has no lengths."""
        if not (alike := self._alike(traits)):
            return replace(traits, lengths={})
        lengths = dict(traits.lengths)
        for check in alike:
            lengths = {name: new for name, bits in lengths.items() if (new := bits & ~check.lengths.get(name, 0))}
        return replace(traits, lengths=lengths) if lengths else None

    def doubts(self, traits: Traits) -> Doubts:
        """Return the doubts about a call with no new traits. Each of its traits needs a check on real values."""
        alike, dummies, blanks = self._alike(traits), dict[str, int](), None
        if not any(check.dummies or check.blank for check in alike):
            return Doubts({}, None)
        facts = [check.facts for check in alike]
        groups = {tuple(at for at, covered in enumerate(facts) if fact in covered) for fact in traits.facts}
        for group in (alike, *([alike[at] for at in positions] for positions in groups)):
            if not (worked := [check for check in group if not check.blank]):
                blanks = {check.blank for check in group} & (blanks if blanks is not None else {c.blank for c in alike})
            for name, count in Counter(name for check in worked for name in check.dummies).items():
                if count == len(worked):
                    level = max(check.dummies[name] for check in worked)
                    dummies[name] = min(level, dummies.get(name, level))
        return Doubts(dummies, blanks)

    def _alike(self, traits: Traits) -> list[Check]:
        return [check for check in self.passed if check.constants == traits.constants]


def stored_checks(
    database: Database, key: ProblemKey, instance: str, fingerprint: str, *, any_version: bool = False
) -> list[Check]:
    """Return a winner's checks that still hold. One that has passed holds only under its own toolchain.

    With `any_version`, only the code must be the same, as for a stale or a shipped winner.
    """

    def holds(toolchain: str, check: Check) -> bool:
        if any_version:
            return code_of(check.fingerprint) == code_of(fingerprint)
        return version_of(check.fingerprint) == version_of(fingerprint) and (
            toolchain == key.toolchain or not check.passed
        )

    own = ((toolchain, check) for toolchain, check in database.checks(key) if check.instance == instance)
    return [check for toolchain, check in own if holds(toolchain, check) and not check.exact_for]
