"""Families of instances, and the rules that say where an instance is valid."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tuner.core.device import Device
from tuner.core.names import json_value
from tuner.core.plan import Plan, TorchPlan
from tuner.errors import ArgumentError

Config = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Rule:
    """A named condition. `check(problem, config, device)` returns None to pass, or the reason for refusing."""

    name: str
    check: Callable[[Any, Config, Device], str | None]


@dataclass(frozen=True, kw_only=True, repr=False)
class Instance:
    """A family, by name, with one config."""

    family: str
    config: Config
    _traits: Callable[[Config], Mapping[str, Any]] | None = field(default=None, compare=False)

    @property
    def traits(self) -> Mapping[str, Any]:
        """The facts that the family derives from this config, beyond its parameters."""
        return self._traits(self.config) if self._traits else {}

    @property
    def name(self) -> str:
        settings = ",".join([f"{key}={value}" for key, value in self.config.items()])
        return f"{self.family}:{settings}" if settings else self.family

    @property
    def values(self) -> Config:
        """The config as it is stored: values that JSON can hold stay as they are, and others become text."""
        return {name: json_value(value, str(value)) for name, value in self.config.items()}

    @property
    def user_config(self) -> Any:
        """The config in the form that the user wrote, which for decorated code is a `triton.Config`."""
        return self.config

    def __hash__(self) -> int:
        return hash((self.family, frozenset(self.config.items())))

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<Instance {self.name}>"


@dataclass(frozen=True, kw_only=True, eq=False)
class Family:
    """One way to compute an operation.

    parameters: each parameter's values.
    rules: an instance is valid where all of them pass. Each may rely on those before it.
    preferences: rules that only narrow the search, to spare it instances that cannot be the fastest.
        One that would leave nothing, or fewer than the trials asked for, is ignored.
    default: `(problem, device)` -> the config to use without tuning.
    plan: `(problem, config, device)` -> what to launch.
    implied: for a parameter added later, its value in the names that were stored without it.
    traits: `(config)` -> facts that follow from a config, which its instance reports.
    """

    name: str
    parameters: Mapping[str, Sequence[Any]]
    default: Callable[[Any, Device], Config]
    plan: Callable[[Any, Config, Device], Plan | TorchPlan]
    rules: Sequence[Rule] = ()
    preferences: Sequence[Rule] = ()
    implied: Config = field(default_factory=dict)
    traits: Callable[[Config], Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        for name in (self.name, *self.parameters):
            if not name.isidentifier():
                raise ArgumentError(f"family {self.name}: {name!r} is not an identifier")
        for name, values in self.parameters.items():
            texts = {str(value) for value in values}
            if not values or len(texts) < len(values) or any("," in text for text in texts):
                raise ArgumentError(f"family {self.name}: {name} needs distinct values that print without a comma")

    def instance(self, config: Config) -> Instance:
        """Return the instance with this config. Each value may be given as itself or as its text."""
        given = {**self.implied, **config}
        if unknown := [name for name in given if name not in self.parameters]:
            raise ArgumentError(f"instance: family {self.name} has no parameter {unknown[0]!r}")
        if missing := [name for name in self.parameters if name not in given]:
            raise ArgumentError(f"instance: family {self.name} needs a value for {', '.join(missing)}")
        resolved = {}
        for name, values in self.parameters.items():
            by_text = {str(value): value for value in values}
            if str(given[name]) not in by_text:
                raise ArgumentError(f"instance: {name} must be one of {', '.join(by_text)}, got {given[name]}")
            resolved[name] = by_text[str(given[name])]
        return self._of(resolved)

    def _of(self, config: Config) -> Instance:
        return Instance(family=self.name, config=config, _traits=self.traits)
