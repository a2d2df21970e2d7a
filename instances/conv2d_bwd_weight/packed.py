"""The `packed` family: `gemm` on a copy of x that can be read in whole vectors, for few input channels and for NCHW.

The copy is channels last and holds its padding. With 3 channels and stride 2, a fourth channel and
an eighth filter column make each filter row 32 adjacent, aligned elements. Their sums are dropped.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from tuner import Buffer, Config, Device, Family, IndexMap, Launch, Plan, Rule, TensorSpec
from tuner.instances import common
from tuner.instances.common import VECTOR_BYTES, cdiv, power_of_two
from tuner.instances.conv2d_bwd_weight import gemm, splits
from tuner.instances.conv2d_bwd_weight.problem import CHANNELS_LAST, ConvProblem, Pair
from tuner.kernels.conv2d_bwd_weight.passes import pack
from tuner.kernels.vectors import Vectors

_GROWTH = 4  # the copy of x may have this many times its elements


def _rounded_up(length: int, multiple: int) -> int:
    return cdiv(length, multiple) * multiple


def _is_narrow(vectors: Vectors, spec: TensorSpec, least_bytes: int) -> bool:
    return int(vectors.width) * spec.dtype.itemsize < least_bytes


@lru_cache(maxsize=64)
def repacked(problem: ConvProblem) -> ConvProblem:
    """Return the problem as it is on the packed copies.

    dy is copied too if its vectors are under 8 bytes and a channels-last layout would widen them.
    """
    dtype, (outputs, channels, rows, columns) = problem.x.dtype, problem.weight_shape
    vector = VECTOR_BYTES // dtype.itemsize
    # A vector may span the pixels that one stride skips, if a filter row's channels are all adjacent.
    pixels = math.gcd(vector, problem.stride[1]) if problem.groups == 1 and problem.dilation[1] == 1 else 1
    channels = _rounded_up(channels, vector // pixels)
    run = vector // math.gcd(vector, channels)
    columns = _rounded_up(columns, run)
    height, width = (
        (length - 1) * stride + (taps - 1) * dilation + 1
        for length, stride, taps, dilation in zip(
            problem.dy.shape[2:], problem.stride, (rows, columns), problem.dilation, strict=True
        )
    )
    shape = problem.x.shape[0], problem.groups * channels, height, _rounded_up(width, run)
    dy = problem.dy
    if _is_narrow(gemm.operands(problem).dy, dy, 8) and problem.group_out % vector == 0:
        dy = common.dense_in_order(dy.shape, dtype, CHANNELS_LAST)
    x = common.dense_in_order(shape, dtype, CHANNELS_LAST)
    return replace(problem, x=x, dy=dy, weight_shape=(outputs, channels, rows, columns), padding=(0, 0))


def _packing_helps(problem: ConvProblem, config: Config, device: Device) -> str | None:
    if not _is_narrow(gemm.operands(problem).x, problem.x, VECTOR_BYTES):
        return f"x: it can be read in {VECTOR_BYTES}-byte vectors as it is"
    if not 0 < (size := repacked(problem).x.span) <= _GROWTH * math.prod(problem.x.shape) + 2**20:
        return f"x: its copy would have {size} elements, and may have from 1 to {_GROWTH} times as many as x"
    return None


def _on_copies(check: Callable[..., Any], problem: ConvProblem, *rest: Any) -> Any:
    return check(repacked(problem), *rest)


def _copy(name: str, source: TensorSpec, target: TensorSpec, groups: int, padding: Pair, device: Device) -> Launch:
    images, total, *plane = target.shape
    pixels = IndexMap(lengths=(images, *plane), strides={})
    strategy = common.default_strategy(pixels)
    channels = min(power_of_two(total), 32)
    per_program = 2048 // channels
    image, channel, row, column = source.strides
    return Launch(
        kernel=pack,
        grid=(cdiv(pixels.length, per_program) * cdiv(total, channels),),
        args={
            "source": Buffer(name=name),
            "target": Buffer(name=f"packed_{name}"),
            "pixels": pixels.length,
            "height": source.shape[2],
            "width": source.shape[3],
            "channels": (source.shape[1] // groups, total // groups, total),
            "divisors": pixels.divisors(strategy),
            "strides": (image, row, column, channel),
            "padding": padding,
            "PIXELS": per_program,
            "CHANNELS": channels,
            "SOURCE": Vectors(int(0 < channel < column and channels > 8), 1),
            "TARGET": Vectors(1, splits.widest(target, total, (total, 1))),
            "STRATEGY": strategy,
            "WIDE": common.needs_wide_indices(source.span, target.span),
            "OVERLAP": common.can_overlap(device),
        },
        options=common.launch_options(128, device),
    )


def plan(problem: ConvProblem, config: Config, device: Device) -> Plan:
    packed = repacked(problem)
    copies = [_copy("x", problem.x, packed.x, problem.groups, problem.padding, device)]
    workspace = {"packed_x": packed.x}
    if packed.dy != problem.dy:
        copies.append(_copy("dy", problem.dy, packed.dy, 1, (0, 0), device))
        workspace["packed_dy"] = packed.dy
    rest = gemm.product(packed, config, device, result=problem, x="packed_x", dy="packed_dy" if copies[1:] else "dy")
    return Plan(launches=[*copies, *rest.launches], workspace={**workspace, **rest.workspace})


def _wrapped(rules: tuple[Rule, ...]) -> list[Rule]:
    return [Rule(name=rule.name, check=partial(_on_copies, rule.check)) for rule in rules]


PACKED = Family(
    name="packed",
    parameters=gemm.GEMM.parameters,
    rules=[Rule(name="narrow_reads", check=_packing_helps), *_wrapped(gemm.RULES)],
    preferences=_wrapped(gemm.PREFERENCES),
    default=partial(_on_copies, gemm.default),
    plan=plan,
)
