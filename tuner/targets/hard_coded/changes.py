"""The candidates of a hard-coded launch. Each is a change: the options and constexprs that differ from the author's."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import triton

Change = Mapping[str, Any]
Choices = Mapping[str, Sequence[Any]]  # the values of each option or constexpr, the author's first

OPTION_VALUES: Choices = {
    "num_warps": (1, 2, 4, 8, 16, 32),
    "num_stages": (1, 2, 3, 4, 5, 6, 7, 8),
    "maxnreg": (32, 48, 64, 80, 96, 128, 168, 255),
}
MOST_VARIED = 64  # combinations of the values that a user gives for one kernel's constexprs

_WARPS_FACTOR = 4  # the most by which the number of warps changes. Far fewer warps take minutes to compile
_FIRST_STAGES = 6  # the most in the first round. More are tried only beside the fastest
_REGISTER_STEPS = 2  # limits that are tried below a binary's number of registers
_THREADS = 1024  # the most in a block


def config_of(change: Change) -> triton.Config:
    """Return a config that sets only what a change names."""
    options = {name: change.get(name) for name in (*OPTION_VALUES, "num_ctas")}
    return triton.Config({name: value for name, value in change.items() if name not in options}, **options)


def option_choices(given: Mapping[str, Any], *, is_amd: bool, pipelines: bool) -> dict[str, list[Any]]:
    """Return the options to search for a launch with these keywords. `pipelines` says if `num_stages` has an effect."""
    defaults: dict[str, Any] = {"num_warps": 4, "num_stages": 2 if is_amd else 3, "maxnreg": None}
    authors = {name: default if given.get(name) is None else given[name] for name, default in defaults.items()}
    least, most = (
        authors["num_warps"] / _WARPS_FACTOR,
        min(authors["num_warps"] * _WARPS_FACTOR, _THREADS // 32 >> is_amd),
    )
    others = {
        "num_warps": [warps for warps in OPTION_VALUES["num_warps"] if least <= warps <= most],
        "num_stages": OPTION_VALUES["num_stages"] if pipelines else (),
        "maxnreg": () if is_amd else OPTION_VALUES["maxnreg"][: None if authors["maxnreg"] else -1],
    }
    return {name: list(dict.fromkeys([authors[name], *values])) for name, values in others.items() if values}


def all_changes(choices: Choices) -> list[Change]:
    """Return every combination of the choices, those that change least first."""
    combinations = (dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values()))
    return sorted((_change(choices, combination) for combination in combinations), key=len)


def neighbouring_changes(choices: Choices, change: Change, registers: int | None) -> Iterator[Change]:
    """Yield the changes to try if this one is the fastest. Before anything has run, `registers` is None.

    The best number of stages depends on the number of warps, so those two are searched together.
    """
    values = {name: change.get(name, listed[0]) for name, listed in choices.items()}
    near = {name: _near(choices[name], values[name]) for name in ("num_warps", "num_stages") if name in choices}
    if registers is None and "num_stages" in near:
        near["num_stages"] = [values["num_stages"], *range(1, _FIRST_STAGES + 1)]
    points = [dict(zip(near, point, strict=True)) for point in itertools.product(*near.values())]
    points += [{name: value} for name in choices if name not in OPTION_VALUES for value in choices[name]]
    if registers and "maxnreg" in choices and "maxnreg" not in change:
        limits = sorted(limit for limit in choices["maxnreg"][1:] if limit < registers)[-_REGISTER_STEPS:]
        limits += [limit for limit in choices["maxnreg"][1:] if values["maxnreg"] and limit > values["maxnreg"]]
        points += [{"maxnreg": limit} for limit in limits]
    yield from sorted((_change(choices, values | point) for point in points), key=len)


def _near(listed: Sequence[int], value: int) -> list[int]:
    """Return a value, and those next to it in size."""
    ordered = sorted(listed)
    return ordered[max(ordered.index(value) - 1, 0) : ordered.index(value) + 2]


def _change(choices: Choices, values: Mapping[str, Any]) -> Change:
    return {name: value for name, value in sorted(values.items()) if value != choices[name][0]}
