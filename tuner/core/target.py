"""The base class of all that can be tuned, with the queries about candidates that need no launch."""

import itertools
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
from tuner.core.traits import Traits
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
        """Create a target whose warnings point at `source`."""
        self.name, self._source = name, source
        self._warned: set[str] = set()

    def warn(self, text: str, topic: str | None = None) -> None:
        """Issue a warning, once for each topic, or once for each text if there is no topic."""
        if (topic or text) not in self._warned:
            self._warned.add(topic or text)
            place = (self._source.co_filename, self._source.co_firstlineno) if self._source else (self.name, 0)
            warnings.warn_explicit(printable(f"{self.name}: {text}"), UserWarning, *place)

    # The key

    def key_fields(self, problem: Problem) -> dict[str, Any]:
        """Return the fields that distinguish this problem from others."""
        return key_fields(problem)

    def key(self, problem: Problem) -> str:
        return key_text(self.key_fields(problem))

    def restore(self, key: str) -> Problem | None:
        """Rebuild the problem from a stored key, or return None if the key alone is not enough."""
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
        """Split a stored key into the part that decides the binary or the result, and its run-time lengths."""

    def traits(self, problem: Problem, instance: Instance, *, of_all_configs: bool = False) -> Traits | None:
        """Return what a verification of a candidate on this call holds for, or None if the key says all of that.

        With `of_all_configs`, the call's lengths are cut by the tiles of every config.
        """
        return None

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

    def still_listed(self, names: Collection[str]) -> Collection[str]:
        """Return those of a stored list's configs that some call may still have."""
        return [name for name in names if name in self.known_configs()]

    def has_choice(self, problem: Problem) -> bool:
        """Return False for a single listed candidate with no reference, which runs as it is."""
        return len(self.listed(problem)) != 1 or self.checks.reference is not None

    def rules(self, family: str) -> Sequence[Rule]:
        return self.families[family].rules

    def resolve(self, instance: Instance | str) -> Instance:
        """Return the instance that an `Instance` or a name refers to."""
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
        """Return the instance with a stored name, or None if it no longer exists."""
        try:
            return self.resolve(name)
        except ArgumentError:
            return None

    def refusal(self, problem: Problem, instance: Instance, device: Device) -> str | None:
        """Return the reason given by the first rule that refuses the instance, or None if it is valid."""
        refusals = (rule.check(problem, instance.config, device) for rule in self.rules(instance.family))
        return next(filter(None, refusals), None)

    def usable(self, name: str, problem: Problem, device: Device) -> Instance | None:
        """Return the instance with a stored name, if it still exists and is still valid."""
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
        """Yield the default instance of each family, if it is valid for the problem."""
        for family in self.families.values():
            with suppress(Exception):  # the default of a family that does not apply may never have been asked for
                if not self.refusal(problem, instance := family.instance(family.default(problem, device)), device):
                    yield instance

    def in_default_order(self, problem: Problem, device: Device) -> Iterator[Instance]:
        """Yield the candidates that may run with nothing known of them: the default, and then its substitutes."""
        seen = set()
        others = itertools.chain(self.family_defaults(problem, device), self.listed(problem).values())
        for instance in itertools.chain([self.default(problem, device)], others):
            if instance not in seen:
                seen.add(instance)
                yield self.unmeasured(problem, instance, device)

    def unmeasured(self, problem: Problem, instance: Instance, device: Device) -> Instance:
        """Return the instance to run in place of one that has not been timed on this problem."""
        return instance

    def plan(self, problem: Problem, instance: Instance, device: Device) -> Plan | TorchPlan:
        return self.families[instance.family].plan(problem, instance.config, device)

    def try_plan(self, problem: Problem, instance: Instance, device: Device) -> Plan | TorchPlan | None:
        """Return the instance's plan, or None if planning raises. The instance's trial reports that error."""
        try:
            return self.plan(problem, instance, device)
        except Exception:
            return None

    # Whether what is stored still holds

    @property
    @abstractmethod
    def definition(self) -> Hashable:
        """The identity of the target's code. Targets with the same name and definition can share a worker."""

    @abstractmethod
    def fingerprint(self, problem: Problem, instance: Instance, device: Device) -> Fingerprint: ...

    @property
    def version(self) -> tuple[str, str] | None:
        """The digests of the code and of the checks, if all of the target's fingerprints share them."""
        return None

    @property
    def python_digest(self) -> str | None:
        """The digest of the code without the C and CUDA files that it builds, if it builds any."""
        return None

    def change(
        self, stored: str, problem: Problem, instance: Instance, device_name: str, *, any_launches: bool = False
    ) -> str | None:
        """Return what has changed since an instance got the `stored` fingerprint: "source", "checks" or None.

        With `any_launches`, the fingerprint may be that of another problem or candidate.
        """
        if (then := Fingerprint.parse(stored, device_name)) is None:
            return None if stored == CURRENT else "source"
        now = self.fingerprint(problem, instance, then.device)
        if now.code != then.code or (now.launches != then.launches and not any_launches):
            return "source"
        return None if now.checks == then.checks else "checks"

    def is_retired(self, name: str, stored: str, problem: Problem, device_name: str) -> bool:
        """Return whether an invalid stored winner comes from another version of the source, rather than a bad entry."""
        if (then := Fingerprint.parse(stored, device_name)) is None:
            return stored != CURRENT
        similar = filter(None, [self.existing(name), *self.family_defaults(problem, then.device)])
        return all(
            self.change(stored, problem, instance, device_name, any_launches=True) == "source" for instance in similar
        )
