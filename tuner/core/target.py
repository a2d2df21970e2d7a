"""Anything that can be tuned, and the questions about its candidates that need no launch."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any

from tuner.core.case import Case, Checks
from tuner.core.device import Device
from tuner.core.family import Family, Instance, Rule
from tuner.core.fingerprint import CURRENT, Fingerprint
from tuner.core.plan import Plan, TorchPlan
from tuner.core.problem import Problem, key_fields, key_text
from tuner.errors import ArgumentError
from tuner.text import printable

TORCH = Instance(family="torch", config={})


class Target(ABC):
    """An operation, or a decorated kernel or function. A candidate is an `Instance` of one of its families."""

    families: Mapping[str, Family]
    checks: Checks
    miss_policy: str  # applies where no setting gives one
    remembers_wrong: bool  # a forced search does not try a wrong candidate again, since a race may not show twice
    table: Path | None = None  # an exported table of winners that comes with the target

    def __init__(self, name: str, source: CodeType | None) -> None:
        """Warnings point at `source`."""
        self.name, self._source = name, source
        self._warned: set[str] = set()

    def warn(self, text: str, topic: str | None = None) -> None:
        """Once for each text or topic."""
        if (topic or text) not in self._warned:
            self._warned.add(topic or text)
            place = (self._source.co_filename, self._source.co_firstlineno) if self._source else (self.name, 0)
            warnings.warn_explicit(printable(f"{self.name}: {text}"), UserWarning, *place)

    # The key

    def key_fields(self, problem: Problem) -> dict[str, Any]:
        """What tells this problem from others."""
        return key_fields(problem)

    def key(self, problem: Problem) -> str:
        return key_text(self.key_fields(problem))

    def restore(self, key: str) -> Problem | None:
        """The problem with a stored key, if the key alone gives it back."""
        return None

    def call_id(self, problem: Problem) -> str:
        """Identify a call among those that share its key. Only times with the same id can be compared."""
        return ""

    @abstractmethod
    def stored_case(self, key: str, saved_call: str | None, values: Path | None = None) -> Case | None:
        """Make a case from a stored key, its saved call and the file with that call's integer tensors.

        Returns None if they are not enough, and raises `ArgumentError` for a bad saved call.
        """

    @abstractmethod
    def split_key(self, key: str) -> tuple[Any, list[int]]:
        """Of a stored key: the part that decides the binary or the result, and its run-time lengths."""

    # The candidates

    @property
    def searched_families(self) -> list[Family]:
        return [family for family in self.families.values() if family.name != TORCH.family]

    def listed(self, problem: Problem) -> Mapping[str, Instance]:
        """Return the valid candidates by name and in order, if the user lists them one by one, and else nothing."""
        return {}

    def known_configs(self) -> Mapping[str, Instance]:
        """Return every config that the user lists, before any pruning, and those that pruning has made so far."""
        return {}

    def stored_listed(self, saved_call: Callable[[], str | None]) -> Collection[str] | None:
        """Return the names that `listed` would give for a stored call, or None if that takes the live call."""
        return ()

    def has_choice(self, problem: Problem) -> bool:
        """Return False for a single listed candidate with no reference, which runs as it is."""
        return len(self.listed(problem)) != 1 or self.checks.reference is not None

    def rules(self, family: str) -> Sequence[Rule]:
        return self.families[family].rules

    def resolve(self, instance: Instance | str) -> Instance:
        """The instance that an object or a name stands for."""
        if not isinstance(instance, Instance | str):
            raise ArgumentError(f"instance: expected an Instance or its name, got {type(instance).__name__}")
        family, _, settings = str(instance).partition(":")
        if family not in self.families:
            raise ArgumentError(f"instance: {self.name} has no family {family!r}, only {', '.join(self.families)}")
        pairs = [setting.partition("=") for setting in settings.split(",") if setting]
        config = {key.strip(): value.strip() for key, _, value in pairs}
        if len(config) < len(pairs):
            raise ArgumentError(f"instance: {str(instance)!r} gives a parameter twice")
        return self.families[family].instance(config)

    def existing(self, name: str) -> Instance | None:
        """The instance with a stored name, unless its family has changed so that it has none."""
        try:
            return self.resolve(name)
        except ArgumentError:
            return None

    def refusal(self, problem: Problem, instance: Instance, device: Device) -> str | None:
        """The sentence of the first rule that refuses the instance."""
        refusals = (rule.check(problem, instance.config, device) for rule in self.rules(instance.family))
        return next(filter(None, refusals), None)

    def usable(self, name: str, problem: Problem, device: Device) -> Instance | None:
        """The instance with a stored name, if it still exists and is still valid."""
        instance = self.existing(name)
        return None if instance is None or self.refusal(problem, instance, device) else instance

    def default(self, problem: Problem, device: Device) -> Instance:
        refusals = []
        for family in self.families.values():
            instance = family.instance(family.default(problem, device))
            if not (refusal := self.refusal(problem, instance, device)):
                return instance
            refusals.append(f"{family.name}: {refusal}")
        raise ArgumentError(f"{self.name} has no valid default for {problem.label} ({'; '.join(refusals)})")

    def family_defaults(self, problem: Problem, device: Device) -> Iterator[Instance]:
        """Each family's, where it is valid."""
        for family in self.families.values():
            with suppress(Exception):  # the default of a family that does not apply may never have been asked for
                if not self.refusal(problem, instance := family.instance(family.default(problem, device)), device):
                    yield instance

    def unmeasured(self, problem: Problem, instance: Instance, device: Device) -> Instance:
        """What runs in the place of an instance that has not been timed on the problem."""
        return instance

    def plan(self, problem: Problem, instance: Instance, device: Device) -> Plan | TorchPlan:
        return self.families[instance.family].plan(problem, instance.config, device)

    def try_plan(self, problem: Problem, instance: Instance, device: Device) -> Plan | TorchPlan | None:
        """None if the plan raises. The instance's own trial is the place to report that."""
        try:
            return self.plan(problem, instance, device)
        except Exception:
            return None

    # Whether what is stored still holds

    @property
    @abstractmethod
    def definition(self) -> Hashable:
        """It differs between two targets of one name unless a worker that has imported one can run the other."""

    @abstractmethod
    def fingerprint(self, problem: Problem, instance: Instance, device: Device) -> Fingerprint: ...

    @property
    def version(self) -> tuple[str, str] | None:
        """The digests of the code and of the checks, if all its fingerprints have the same."""
        return None

    def change(
        self, stored: str, problem: Problem, instance: Instance, device_name: str, *, any_launches: bool = False
    ) -> str | None:
        """What has changed since an instance got this fingerprint: "source", "checks" or nothing.

        With `any_launches`, the fingerprint may be that of another problem or candidate.
        """
        if (then := Fingerprint.parse(stored, device_name)) is None:
            return None if stored == CURRENT else "source"
        now = self.fingerprint(problem, instance, then.device)
        if now.code != then.code or (now.launches != then.launches and not any_launches):
            return "source"
        return None if now.checks == then.checks else "checks"

    def is_retired(self, name: str, stored: str, problem: Problem, device_name: str) -> bool:
        """Of a stored winner that is no longer valid: whether it is of other source, and not simply a bad entry."""
        if (then := Fingerprint.parse(stored, device_name)) is None:
            return stored != CURRENT
        similar = filter(None, [self.existing(name), *self.family_defaults(problem, then.device)])
        return all(self.change(stored, problem, each, device_name, any_launches=True) == "source" for each in similar)
