"""A family whose instances are given one by one, and are not all the combinations of its parameters."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tuner.core.family import Config, Family, Instance
from tuner.errors import ArgumentError


class ListedInstance(Instance):
    """None is the value of a parameter that it lacks. Its name leaves those out, and so outlasts a longer list."""

    @property
    def name(self) -> str:
        return listed_name(self.family, self.config)


def listed_name(family: str, config: Config) -> str:
    return f"{family}:{','.join(sorted([f'{key}={value}' for key, value in config.items() if value is not None]))}"


@dataclass(frozen=True, kw_only=True, eq=False)
class ListedFamily(Family):
    listed: dict[str, Config]  # by name, each with every parameter

    @classmethod
    def of(cls, name: str, configs: Iterable[Config], **rest: Any) -> Self:
        given = {listed_name(name, config): config for config in configs}
        keys = sorted({key for config in given.values() for key in config})
        listed: dict[str, Config] = {text: {key: each.get(key) for key in keys} for text, each in given.items()}
        parameters = {key: list({str(each[key]): each[key] for each in listed.values()}.values()) for key in keys}
        return cls(name=name, parameters=parameters, listed=listed, **rest)

    def points(self) -> np.ndarray:
        """[instance, parameter]: each value's position among its parameter's."""
        positions = {key: {str(value): at for at, value in enumerate(each)} for key, each in self.parameters.items()}
        rows = [[positions[key][str(value)] for key, value in config.items()] for config in self.listed.values()]
        return np.array(rows, dtype=np.int32)

    def instance(self, config: Config) -> Instance:
        if (name := listed_name(self.name, config)) not in self.listed:
            raise ArgumentError(f"instance: {name} is not among the configs")
        return self._of(self.listed[name])

    def _of(self, config: Config) -> Instance:
        return ListedInstance(family=self.name, config=config)
