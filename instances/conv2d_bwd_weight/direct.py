"""The families for depthwise convolutions and small groups, which keep all taps in a thread's registers."""

import math
from typing import Any

import torch

from tuner import Buffer, Config, Device, Family, IndexMap, Launch, Plan, Rule
from tuner.instances import common
from tuner.instances.common import cdiv, powers_of_two
from tuner.instances.conv2d_bwd_weight import splits
from tuner.instances.conv2d_bwd_weight.problem import ConvProblem
from tuner.kernels.conv2d_bwd_weight.direct import Axis, Threads, slide
from tuner.kernels.tiles import Access

MOST_ACCUMULATORS = 176
MOST_GROUP_WEIGHTS = 64  # output x input channels of a group; beyond it the tensor cores win
_MOST_MULTIPLIES = 4096  # in the unrolled loop


# The geometry of an instance. `depthwise` has a single slice parameter, since each of its channels is a group.


def _is_depthwise(problem: ConvProblem) -> bool:
    return problem.group_out == problem.group_in == 1


def _slices(problem: ConvProblem, config: Config) -> tuple[int, int]:
    return (config["slice"],) * 2 if _is_depthwise(problem) else (config["out_slice"], config["in_slice"])


def _weights_a_thread(problem: ConvProblem, config: Config) -> int:
    """Return how many weights a thread accumulates for each filter tap."""
    return config["slice"] if _is_depthwise(problem) else math.prod(_slices(problem, config))


def _channel_threads(problem: ConvProblem, config: Config) -> int:
    return math.prod(problem.weight_shape[:2]) // _weights_a_thread(problem, config)


def _patches(problem: ConvProblem, config: Config) -> IndexMap:
    images, _, height, width = problem.dy.shape
    return IndexMap(
        lengths=(images, cdiv(height, config["patch_rows"]), cdiv(width, config["patch_columns"])), strides={}
    )


def _sizes(problem: ConvProblem, config: Config) -> dict[str, int]:
    return {
        "tiles": cdiv(_channel_threads(problem, config), config["channel_threads"]),
        "steps": cdiv(_patches(problem, config).length, config["block"] // config["channel_threads"]),
    }


def _multiplies(problem: ConvProblem, config: Config) -> int:
    return problem.taps * _weights_a_thread(problem, config) * config["patch_rows"] * config["patch_columns"]


# Rules


def _groups_are_single(problem: ConvProblem, config: Config, device: Device) -> str | None:
    if not _is_depthwise(problem):
        return f"weight_shape: it needs groups of 1 x 1 channels, got {problem.group_out} x {problem.group_in}"
    return None


def _groups_are_small(problem: ConvProblem, config: Config, device: Device) -> str | None:
    outputs, inputs = problem.group_out, problem.group_in
    if problem.groups == 1 or not 1 < outputs * inputs <= MOST_GROUP_WEIGHTS:
        needs = f"several groups of 2 to {MOST_GROUP_WEIGHTS} pairs of channels"
        return f"weight_shape: it needs {needs}, got {problem.groups} of {outputs} x {inputs}"
    return None


def _slices_divide(problem: ConvProblem, config: Config, device: Device) -> str | None:
    grouped = {"out_slice": problem.group_out, "in_slice": problem.group_in}
    for name, channels in ({"slice": problem.groups} if _is_depthwise(problem) else grouped).items():
        if channels % config[name]:
            return f"{name}: {config[name]} does not divide the {channels} channels"
    return None


def _registers_suffice(problem: ConvProblem, config: Config, device: Device) -> str | None:
    if (count := problem.taps * _weights_a_thread(problem, config)) > MOST_ACCUMULATORS:
        return f"weight_shape: its taps need {count} accumulators a thread, and registers hold {MOST_ACCUMULATORS}"
    return None


def _loop_is_short(problem: ConvProblem, config: Config, device: Device) -> str | None:
    if (count := _multiplies(problem, config)) > _MOST_MULTIPLIES:
        return f"patch_rows: the patch unrolls to {count} multiply-adds, and the limit is {_MOST_MULTIPLIES}"
    return None


def _waves_split(problem: ConvProblem, config: Config, device: Device) -> str | None:
    return splits.waves_refusal(config["waves"], device, **_sizes(problem, config))


RULES = (
    Rule(name="slices", check=_slices_divide),
    Rule(name="registers", check=_registers_suffice),
    Rule(name="unrolling", check=_loop_is_short),
    Rule(name="waves", check=_waves_split),
)


# Where to search, and what to run without searching


def _default_slices(problem: ConvProblem) -> dict[str, int]:
    if _is_depthwise(problem):
        pairs = problem.channels_last and problem.groups % 2 == 0 and 2 * problem.taps <= 100
        return {"slice": 2 if pairs else 1}
    most = max(count for count in powers_of_two(16) if count == 1 or count * problem.taps <= 144)
    in_slice = math.gcd(problem.group_in, most, 4)
    return {"out_slice": math.gcd(problem.group_out, most // in_slice, 4), "in_slice": in_slice}


def _channel_lanes(problem: ConvProblem, config: Config) -> int:
    """Return the most lanes that can lie along the channels with few of them idle, for a channels-last input."""
    needed = _channel_threads(problem, config)
    return max(lanes for lanes in powers_of_two(32) if cdiv(needed, lanes) * lanes <= 1.15 * needed)


def _slices_pay(problem: ConvProblem, config: Config, device: Device) -> str | None:
    usual = _default_slices(problem)
    if _is_depthwise(problem):
        near = usual["slice"] <= 2 * config["slice"] <= 4 * usual["slice"]
    else:
        near = config["in_slice"] == usual["in_slice"] and usual["out_slice"] <= 2 * config["out_slice"]
    return None if near else "it uses each value that it loads too little, or its registers leave few warps"


def _patch_pays(problem: ConvProblem, config: Config, device: Device) -> str | None:
    rows, columns = config["patch_rows"], config["patch_columns"]
    height, width = problem.dy.shape[2:]
    if cdiv(height, rows) * rows * cdiv(width, columns) * columns > 1.35 * height * width:
        return "much of the patch hangs over the edge"
    if not (rows <= columns <= 4 * rows and min(16 * problem.taps, 500) <= _multiplies(problem, config) <= 2048):
        return "it uses each value that it loads too little, or is more code than the instruction cache holds"
    return None


def _lanes_follow_memory(problem: ConvProblem, config: Config, device: Device) -> str | None:
    wanted = (_channel_lanes(problem, config),) if problem.channels_last else (1, 2)
    return None if config["channel_threads"] in wanted else "its lanes read far apart, or have no channel"


def _block_is_large(problem: ConvProblem, config: Config, device: Device) -> str | None:
    return None if config["block"] >= 128 else "it shares little of L1, and writes more partial sums than it must"


def _resident(problem: ConvProblem, config: Config) -> int:
    """Estimate how many programs an SM holds at once."""
    return 2**16 // (config["block"] * min(problem.taps * _weights_a_thread(problem, config) + 96, 256))


def _waves_are_resident(problem: ConvProblem, config: Config, device: Device) -> str | None:
    resident, sizes = _resident(problem, config), _sizes(problem, config)
    wanted = {splits.least_waves(waves, device, **sizes) for waves in (resident, resident + 1, 2 * resident)}
    return None if config["waves"] in wanted else "it leaves the device idle, or writes more partial sums than it must"


PREFERENCES = (
    Rule(name="slices_pay", check=_slices_pay),
    Rule(name="patch_pays", check=_patch_pays),
    Rule(name="near_lanes", check=_lanes_follow_memory),
    Rule(name="large_block", check=_block_is_large),
    Rule(name="resident_waves", check=_waves_are_resident),
)


def _default(problem: ConvProblem, device: Device) -> Config:
    """Return the default config, with the slice parameters of both `depthwise` and `grouped`.

    A family that does not fit the problem is also asked for its default, before its rule refuses it.
    """
    config = {"patch_rows": 1, "patch_columns": 1, "block": 128, "channel_threads": 1, **_default_slices(problem)}
    height, width = problem.dy.shape[2:]
    rows, columns = ("patch_rows", height), ("patch_columns", width)
    for name, length in (columns, rows, columns, columns, rows):
        if config[name] < length and _multiplies(problem, config) <= 800:
            config[name] *= 2
    if problem.channels_last:
        config["channel_threads"] = _channel_lanes(problem, config)
    waves = splits.least_waves(_resident(problem, config), device, **_sizes(problem, config))
    return {"slice": 1, "out_slice": 1, "in_slice": 1, **config, "waves": waves}


# The plan


def _axis(problem: ConvProblem, dim: int, patch: int) -> Axis:
    taps, stride, dilation = problem.weight_shape[2 + dim], problem.stride[dim], problem.dilation[dim]
    places = sorted({position * stride + tap * dilation for position in range(patch) for tap in range(taps)})
    return Axis(taps, patch, stride, dilation, tuple(places))


def plan(problem: ConvProblem, config: Config, device: Device) -> Plan:
    patches, sizes = _patches(problem, config), _sizes(problem, config)
    steps, count = splits.walk_and_splits(config["waves"], device, **sizes)
    strategy, patch_threads = common.default_strategy(patches), config["block"] // config["channel_threads"]
    lanes = device.warp_size // config["channel_threads"] if problem.channels_last else device.warp_size
    patch_lanes = min(max(lanes, 1), patch_threads)
    partial_spec = common.dense_in_order(problem.weight_shape, torch.float32, (2, 3, 0, 1))
    slices = _slices(problem, config)
    tensors: dict[str, Any] = {}
    for name, length in zip(("dy", "x"), slices, strict=True):
        spec = problem.inputs[name]
        image, channel, row, column = spec.strides
        tensors |= {
            name: Buffer(name=name),
            name.upper(): Access(splits.widest(spec, length, (image, row, column, channel)), along_k=False),
            f"{name}_strides": (image, channel, row),
            f"{name.upper()}_COLUMN_STRIDE": column,
        }
    launch = Launch(
        kernel=slide,
        grid=(sizes["tiles"], count),
        args={
            **tensors,
            "partials": Buffer(name="partials"),
            "patches": patches.length,
            "walk": steps * patch_threads,
            "groups": problem.groups,
            **dict(zip(("height", "width"), problem.x.shape[2:], strict=True)),
            **dict(zip(("out_height", "out_width"), problem.dy.shape[2:], strict=True)),
            "padding": problem.padding,
            "divisors": patches.divisors(strategy),
            "GROUP_OUT": problem.group_out,
            "GROUP_IN": problem.group_in,
            "ROWS": _axis(problem, 0, config["patch_rows"]),
            "COLUMNS": _axis(problem, 1, config["patch_columns"]),
            "THREADS": Threads(
                config["channel_threads"],
                patch_threads,
                patch_lanes,
                problem.channels_last,
                *slices,
                _is_depthwise(problem),
            ),
            "STRATEGY": strategy,
            "WIDE": splits.needs_wide_indices(problem, count),
            "OVERLAP": common.can_overlap(device),
        },
        options=common.launch_options(config["block"], device),
    )
    return splits.finished(problem, device, launch, count, partial_spec)


def _family(name: str, fits: Rule, *slices: str) -> Family:
    parameters = {
        **dict.fromkeys(slices, powers_of_two(8)),
        "patch_rows": (1, 2, 4, 7),
        "patch_columns": (1, 2, 4, 7, 8),
        "block": (64, 128, 256),
        "channel_threads": powers_of_two(64),
        "waves": splits.WAVES,
    }

    def own_default(problem: ConvProblem, device: Device) -> Config:
        return {name: value for name, value in _default(problem, device).items() if name in parameters}

    return Family(
        name=name, parameters=parameters, rules=(fits, *RULES), preferences=PREFERENCES, default=own_default, plan=plan
    )


DEPTHWISE = _family("depthwise", Rule(name="single_channels", check=_groups_are_single), "slice")
GROUPED = _family("grouped", Rule(name="small_groups", check=_groups_are_small), "out_slice", "in_slice")
