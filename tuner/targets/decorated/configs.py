"""Builds a long list of Triton configs from the values of each parameter."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import triton

from tuner.errors import ArgumentError
from tuner.runtime.launches import OPTIONS

MOST_CONFIGS = 100_000
_MOST_COMBINATIONS = 2_000_000


def configs(
    *,
    where: Callable[[dict[str, Any]], bool] | None = None,
    pre_hook: Callable[[dict[str, Any]], None] | None = None,
    **values: Iterable[Any],
) -> list[triton.Config]:
    """Return a `triton.Config` for each combination of the values that `where`, given it as a dict, accepts.

    `num_warps`, `num_stages`, `num_ctas` and `maxnreg` are Triton's options, and the rest are the kernel's arguments.
    """
    choices = {}
    for name, given in values.items():
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise ArgumentError(f"{name}: expected its values in a list or a range, got {given!r}")
        choices[name] = list(itertools.islice(given, _MOST_COMBINATIONS + 1))
        if not choices[name]:
            raise ArgumentError(f"{name}: expected at least one value")
    if math.prod(map(len, choices.values())) > _MOST_COMBINATIONS:
        raise ArgumentError(f"configs: the values have over {_MOST_COMBINATIONS:,} combinations")
    combinations = (
        dict(zip(choices, combination, strict=True)) for combination in itertools.product(*choices.values())
    )
    accepted = list(itertools.islice(filter(where, combinations) if where else combinations, MOST_CONFIGS + 1))
    if not accepted:
        raise ArgumentError("where: it accepts no combination of the values")
    refuse_too_many(accepted)
    return [as_config(values, pre_hook) for values in accepted]


def as_config(config: Any, pre_hook: Callable[[dict[str, Any]], None] | None = None) -> triton.Config:
    """Return a `triton.Config` as it is, or build one from a dict of a kernel's arguments and Triton's options."""
    if isinstance(config, triton.Config):
        return config
    if not isinstance(config, Mapping):
        raise ArgumentError(f"config: expected a triton.Config or a dict, got {config!r:.60}")
    kwargs = dict(config)
    options = {name: kwargs.pop(name) for name in OPTIONS if name in kwargs}
    return triton.Config(kwargs, pre_hook=pre_hook, **options)


def refuse_too_many(listed: Sequence[Any]) -> None:
    if len(listed) > MOST_CONFIGS:
        raise ArgumentError(f"configs: expected at most {MOST_CONFIGS:,}")
