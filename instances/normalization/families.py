"""Builders of families whose rules, preferences and default see the problem as (M, K) matrices.

`rows` holds whole rows in registers. `loops` goes over each row twice in one launch. `split` spreads K over programs,
with a launch for each pass, and `exchange` does so in one launch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from tuner import Config, Device, Family, Plan, Rule
from tuner.instances import split_k
from tuner.instances.common import powers_of_two
from tuner.instances.normalization.defaults import split_default
from tuner.instances.normalization.preferences import (
    PREFERENCES,
    contends,
    device_is_filled,
    eviction_helps,
    walks_are_plain,
)
from tuner.instances.normalization.problem import Normalization
from tuner.instances.normalization.rules import MOST_ITEMS, TILE_RULES, Check, grid_fits, split_shortens_walk
from tuner.instances.normalization.views import WIDTHS, View, view_of

Default = Callable[[View, Device], Config]
Planner = Callable[..., Plan]


def family(
    name: str,
    parameters: dict[str, tuple[int | str, ...]],
    rules: dict[str, Check],
    preferences: dict[str, Check],
    default: Default,
    plan: Planner,
    applies: tuple[Rule, ...] = (),
    implied: Config | None = None,
) -> Family:
    """Build a family whose `rules`, `preferences` and `default` are given the problem's `View`."""
    view = partial(view_of, by_channel="axis" in parameters)

    def of_view(checks: dict[str, Check]) -> list[Rule]:
        return [Rule(name=rule_name, check=partial(_on_view, view, check)) for rule_name, check in checks.items()]

    tile = {"m_cluster": powers_of_two(256), "k_cluster": powers_of_two(1024), "m_slice": WIDTHS}
    parameters = {**tile, "k_slice": powers_of_two(MOST_ITEMS), "width": WIDTHS, **parameters}
    problem_default = partial(_on_view, view, default)
    return Family(
        name=name,
        parameters=parameters,
        rules=[*applies, *of_view(TILE_RULES | rules)],
        preferences=[
            *(
                Rule(name="contends", check=partial(contends, name, problem_default, parameter))
                for parameter in parameters
            ),
            *of_view(PREFERENCES | preferences),
        ],
        default=problem_default,
        plan=plan,
        implied=implied or {},
    )


def _on_view(view: Callable[[Any], View], function: Callable[..., Any], problem: Normalization, *rest: Any) -> Any:
    return function(view(problem), *rest)


def split_family(plan: Planner, k_slices: dict[str, int]) -> Family:
    """Build a `split` family. `k_slices` gives the default `k_slice` for each value of `axis`."""
    return family(
        "split",
        {"axis": ("m", "k"), "split": split_k.SPLITS, "evict": (0, 1)},
        {"split": split_shortens_walk, "grid": grid_fits},
        {"plain_walks": walks_are_plain, "device_filled": device_is_filled, "eviction": eviction_helps},
        partial(split_default, k_slices),
        plan,
    )
