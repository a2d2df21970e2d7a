"""Split-K for all convolution families: programs share the sum over the positions, and a last launch adds the parts."""

import math
from collections.abc import Sequence

import torch

from tuner import Buffer, Device, IndexMap, Launch, Plan, TensorSpec
from tuner.instances import common
from tuner.instances.common import cdiv
from tuner.instances.conv2d_bwd_weight.problem import ConvProblem
from tuner.kernels.conv2d_bwd_weight.passes import add_splits
from tuner.kernels.vectors import Vectors

# The sum is split until each SM has this many programs. A fixed list of splits could not match these counts.
WAVES = (0, 1, 2, 3, 4, 6, 8, 12, 16)


def walk_and_splits(waves: int, device: Device, *, tiles: int, steps: int) -> tuple[int, int]:
    """Return how many of a loop's `steps` each program takes, and how many programs then share a tile."""
    walk = max(cdiv(steps, max(waves * device.processors // max(tiles, 1), 1)), 1)
    return walk, max(cdiv(steps, walk), 1)


def waves_refusal(waves: int, device: Device, *, tiles: int, steps: int) -> str | None:
    if waves:
        fewer = WAVES[WAVES.index(waves) - 1]
        before, now = (walk_and_splits(count, device, tiles=tiles, steps=steps) for count in (fewer, waves))
        if before == now:
            return f"waves: {waves} give the same {now[1]} splits as {fewer}"
    return None


def least_waves(waves: int, device: Device, *, tiles: int, steps: int) -> int:
    """Return the valid value of the `waves` parameter that gives the same splits as `waves`."""
    return max(
        count for count in WAVES if count <= waves and not waves_refusal(count, device, tiles=tiles, steps=steps)
    )


def widest(spec: TensorSpec, length: int, strides: Sequence[int]) -> int:
    """Return the widest valid vector along a dim of `length` whose stride is the last of `strides`."""
    widths = common.powers_of_two(common.VECTOR_BYTES)
    return max(w for w in widths if not common.vector_refusal("", spec, w, length=length, strides=strides, where=""))


def needs_wide_indices(problem: ConvProblem, splits: int) -> bool:
    """Return whether the kernel needs 64-bit indices.

    A masked offset may overflow. A row, a column, a position or an offset into the padding may not.
    """
    rows_and_columns = 2 * max(problem.x.shape[2:]) + 4 * max(problem.padding) + 8 * max(problem.stride)
    padded_span = problem.x.span + 2 * max(problem.padding) * sum(problem.x.strides[2:])
    sizes = padded_span, problem.dy.span, splits * math.prod(problem.weight_shape)
    return common.needs_wide_indices(*sizes, 2 * problem.positions, rows_and_columns)


def finished(problem: ConvProblem, device: Device, first: Launch, splits: int, one: TensorSpec) -> Plan:
    """Return the plan that runs `first` and then adds its partial results into dw.

    `first` writes `splits` partial results, each with the weights' dims and the layout `one`.
    """
    dw = problem.outputs["dw"]
    partials = TensorSpec.dense((splits, one.span), torch.float32)
    order = sorted(range(4), key=lambda dim: -one.strides[dim])
    weights = IndexMap.merge(shape=dw.shape, dims=order, strides={"partials": one.strides, "dw": dw.strides})
    strategy = common.default_strategy(weights)
    read = widest(partials, weights.lengths[-1], (one.span, *weights.strides["partials"]))
    written = min(read, widest(dw, weights.lengths[-1], weights.strides["dw"]))
    at_once = min(max(common.power_of_two(splits), 4), 128)
    block = 4096 // at_once  # eight vectors a thread
    last = Launch(
        kernel=add_splits,
        grid=(cdiv(math.prod(dw.shape), block),),
        args={
            "partials": Buffer(name="partials"),
            "dw": Buffer(name="dw"),
            "size": weights.length,
            "splits": splits,
            "split_stride": one.span,
            "divisors": weights.divisors(strategy),
            "strides": (weights.strides["partials"], weights.strides["dw"]),
            "SPLITS": at_once,
            "BLOCK": block,
            "PARTIALS": Vectors(1, read),
            "DW": Vectors(1, written),
            "STRATEGY": strategy,
            "WIDE": common.needs_wide_indices(partials.span),
            "OVERLAP": common.can_overlap(device),
        },
        options=common.launch_options(128, device) | common.loads_first(device),
    )
    return Plan(launches=[first, last], workspace={"partials": partials})
