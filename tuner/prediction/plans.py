"""What an instance's plan tells without a compile: how much it launches, and which parameters are only arguments."""

import functools
import inspect
import math
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

from tuner.registry.device import Device
from tuner.registry.family import Instance
from tuner.registry.operation import Catalogue
from tuner.registry.plan import Buffer, Launch, Plan, TorchPlan
from tuner.registry.problem import Problem
from tuner.runtime.executable import nonempty_launches

_PROBES = 4  # values of each parameter


class Grid(NamedTuple):
    programs: int
    warps: int  # of each


def main_launch(problem: Problem, plan: Plan | TorchPlan) -> Launch | None:
    """The launch that is given the most input, as against one that prepares for it or adds up after it."""
    launches = nonempty_launches(plan)
    if len(launches) < 2:
        return next(iter(launches), None)
    sizes = {name: spec.span for name, spec in problem.inputs.items()}

    def weight(launch: Launch) -> tuple[int, int]:
        given = sum(sizes.get(value.name, 0) for value in launch.args.values() if isinstance(value, Buffer))
        return given, math.prod(launch.grid)

    return max(launches, key=weight)


def grid_of(problem: Problem, plan: Plan | TorchPlan) -> Grid:
    launch = main_launch(problem, plan)
    return Grid(math.prod(launch.grid), launch.options.get("num_warps", 4)) if launch else Grid(1, 1)


def binary_of(instance: Instance, run_time: Collection[str]) -> Hashable:
    """Equal for the instances whose main launches share a binary."""
    return instance.family, *(str(value) for name, value in instance.config.items() if name not in run_time)


def run_time_parameters(catalogue: Catalogue, problem: Problem, base: Instance, device: Device) -> dict[str, float]:
    """The parameters that change no constant of the main launch, each with the power by which it scales the grid.

    They are found by varying one at a time in a valid instance.
    """
    found = {}
    for name, values in catalogue.families[base.family].parameters.items():
        seen: dict[str, tuple[Any, int]] = {}
        for value in values:
            variant = Instance(family=base.family, config={**base.config, name: value})
            plan = (
                None if catalogue.refusal(problem, variant, device) else try_plan(catalogue, problem, variant, device)
            )
            if launch := plan and main_launch(problem, plan):
                code, programs = compiled_form(launch), math.prod(launch.grid)
                if code in seen:
                    found[name] = _power(*seen[code], value, programs)
                    break
                seen[code] = value, programs
                if len(seen) == _PROBES:
                    break
    return found


def try_plan(catalogue: Catalogue, problem: Problem, instance: Instance, device: Device) -> Plan | TorchPlan | None:
    """None if the plan raises. The instance's own trial is the place to report that."""
    try:
        return catalogue.plan(problem, instance, device)
    except Exception:
        return None


def compiled_form(launch: Launch) -> str:
    constants = [launch.args.get(name) for name in _constant_names(launch.kernel.fn)]
    return repr((id(launch.kernel), constants, sorted(launch.options.items())))


@functools.lru_cache(maxsize=256)
def _constant_names(function: Any) -> list[str]:
    return [
        name for name, each in inspect.signature(function).parameters.items() if "constexpr" in str(each.annotation)
    ]


def _power(a: Any, a_programs: int, b: Any, b_programs: int) -> float:
    if not all(type(value) in (int, float) and value > 0 for value in (a, b)):
        return 0
    return round(math.log(b_programs / a_programs) / math.log(b / a))
