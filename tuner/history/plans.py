"""Reads from an instance's plan, without compiling, its grid and which parameters are only run-time arguments."""

import math
import statistics
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from tuner.core.device import Device
from tuner.core.family import Instance
from tuner.core.plan import Buffer, Launch, Plan, TorchPlan
from tuner.core.problem import Problem
from tuner.core.target import Target
from tuner.runtime.executable import nonempty_launches
from tuner.runtime.triton_api.kernels import constant_names

_MOST_VALUES, _MOST_FORMS = 32, 4  # the most values, and compiled forms, that are probed for one parameter


class Grid(NamedTuple):
    programs: int
    warps: int  # per program


def main_launch(problem: Problem, plan: Plan | TorchPlan) -> Launch | None:
    """Return the launch that takes the most tensors, and not one that prepares for it or reduces its output."""
    launches = nonempty_launches(plan)
    if len(launches) < 2:
        return next(iter(launches), None)
    sizes = {name: spec.span for name, spec in problem.inputs.items()}

    def weight(launch: Launch) -> tuple[int, int, int]:
        names = {value.name for value in launch.args.values() if isinstance(value, Buffer)}
        return len(names), sum(sizes.get(name, 0) for name in names), math.prod(launch.grid)

    return max(launches, key=weight)


def grid_of(problem: Problem, plan: Plan | TorchPlan) -> Grid:
    launch = main_launch(problem, plan)
    return Grid(math.prod(launch.grid), launch.options.get("num_warps", 4)) if launch else Grid(1, 1)


def binary_of(name: str, run_time: Mapping[str, Collection[str]]) -> Hashable:
    """Return a key that is equal for instances whose main launches share a binary.

    `run_time` names each family's run-time parameters, which the key leaves out.
    """
    family, _, settings = name.partition(":")
    free = run_time.get(family, ())
    return family, *(setting for setting in settings.split(",") if setting.partition("=")[0] not in free)


def run_time_parameters(target: Target, problem: Problem, base: Instance, device: Device) -> dict[str, float]:
    """Return the parameters that change no constant of the main launch, with the power by which each scales the grid.

    They are found by varying one at a time in a valid instance.
    """
    found = {}
    for name, values in target.families[base.family].parameters.items():
        forms: dict[str, list[tuple[Any, int]]] = {}
        for value in list(values)[:: len(values) // _MOST_VALUES + 1]:
            variant = Instance(family=base.family, config={**base.config, name: value})
            valid = not target.refusal(problem, variant, device)
            plan = target.try_plan(problem, variant, device) if valid else None
            if launch := plan and main_launch(problem, plan):
                forms.setdefault(compiled_form(launch), []).append((value, math.prod(launch.grid)))
                if len(forms) == _MOST_FORMS:
                    break
        shared = max(forms.values(), key=len, default=[])
        if len(shared) > 1:
            found[name] = _power(shared)
    return found


def compiled_form(launch: Launch) -> str:
    constants = [launch.args.get(name) for name in constant_names(launch.kernel.fn)]
    return repr((id(launch.kernel), constants, sorted(launch.options.items())))


def _power(grids: Sequence[tuple[Any, int]]) -> float:
    """Fit the exponent in `programs ~ value ** exponent` to (value, programs) pairs, skipping values with no log."""
    points = [(math.log(value), math.log(n)) for value, n in grids if type(value) in (int, float) and value > 0]
    return round(statistics.linear_regression(*zip(*points, strict=True)).slope, 1) if len(points) > 1 else 0
