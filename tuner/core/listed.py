"""The candidates of a decorated kernel or function, which the user lists one by one as `triton.Config`s."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from tuner.core.family import Config, Family, Instance
from tuner.core.names import listed_name
from tuner.errors import ArgumentError


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ListedInstance(Instance):
    """A `triton.Config` as a candidate. `config` has only the parameters that it sets, in the form used in names."""

    _name: str
    _values: Config
    _triton_config: Any = field(compare=False)

    @property
    def name(self) -> str:
        return self._name

    @property
    def values(self) -> Config:
        return self._values

    @property
    def user_config(self) -> Any:
        return self._triton_config

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ListedInstance) and self._name == other._name

    def __hash__(self) -> int:
        return hash(self._name)


@dataclass(frozen=True, kw_only=True, eq=False)
class ListedFamily(Family):
    """A family that has only the listed combinations. None is the value of a parameter that an instance lacks."""

    listed: dict[str, Instance]  # by name

    @classmethod
    def of(cls, name: str, instances: Iterable[Instance], **fields: Any) -> Self:
        listed = {instance.name: instance for instance in instances}
        configs = [instance.config for instance in listed.values()]
        parameters = {
            key: list({str(config.get(key)): config.get(key) for config in configs}.values())
            for key in sorted({key for config in configs for key in config})
        }
        return cls(name=name, parameters=parameters, listed=listed, **fields)

    def points(self) -> np.ndarray:
        """Return a matrix with a row per instance, holding each value's index in its parameter's list of values."""
        positions = {
            key: {str(value): at for at, value in enumerate(values)} for key, values in self.parameters.items()
        }
        configs = (instance.config for instance in self.listed.values())
        return np.array([[positions[key][str(config.get(key))] for key in positions] for config in configs], np.int32)

    def instance(self, config: Config) -> Instance:
        if (name := listed_name(self.name, config)) not in self.listed:
            raise ArgumentError(f"instance: {name} is not among the configs")
        return self.listed[name]

    def _of(self, config: Config) -> Instance:
        return self.instance(config)
