"""The `gemm` family: an implicit matrix product, which supports every problem."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from tuner import Buffer, Config, Device, Family, IndexMap, Launch, Plan, Rule, TensorSpec
from tuner.instances import common
from tuner.instances.common import cdiv, power_of_two
from tuner.instances.conv2d_bwd_weight import splits
from tuner.instances.conv2d_bwd_weight.problem import CHANNELS_LAST, ConvProblem
from tuner.kernels.conv2d_bwd_weight.gemm import multiply
from tuner.kernels.vectors import Vectors


@dataclass(frozen=True, kw_only=True)
class Operands:
    """The index maps and vector accesses of the two matrices. Each map holds one tensor, under the name ""."""

    x_positions: IndexMap
    x_taps: IndexMap
    dy_positions: IndexMap
    x: Vectors  # in a tile [K, N]
    dy: Vectors  # in a tile [M, K]


def _map(lengths: tuple[int, ...], strides: tuple[int, ...], collapse: bool = True) -> IndexMap:
    if collapse:
        return IndexMap.merge(shape=lengths, dims=range(3), strides={"": strides})
    return IndexMap(lengths=lengths, strides={"": strides})


def _vectors(
    spec: TensorSpec, axes: tuple[IndexMap, IndexMap], other_stride: int, usable: tuple[bool, bool]
) -> Vectors:
    """Return the widest valid vectors along the axis with the smaller stride."""
    axis = int((axes[1].strides[""][-1] or math.inf) <= (axes[0].strides[""][-1] or math.inf))
    strides = (other_stride, *axes[1 - axis].strides[""], *axes[axis].strides[""])
    return Vectors(axis, splits.widest(spec, axes[axis].lengths[-1], strides) if usable[axis] else 1)


@lru_cache(maxsize=64)
def operands(problem: ConvProblem) -> Operands:
    x, dy, padded = problem.x, problem.dy, any(problem.padding)
    image, channel, row, column = x.strides
    positions = (dy.shape[0], *dy.shape[2:])
    # Padding needs the row and the column of each position and tap, so with padding x's dims are not collapsed.
    x_positions = _map(positions, (image, row * problem.stride[0], column * problem.stride[1]), not padded)
    taps = (row * problem.dilation[0], column * problem.dilation[1], channel)
    x_taps = _map((*problem.weight_shape[2:], max(problem.group_in, 1)), taps, not padded)
    dy_positions = _map(positions, (dy.strides[0], *dy.strides[2:]))
    dy_channels = IndexMap(lengths=(problem.group_out,), strides={"": (dy.strides[1],)})
    grouped = problem.groups > 1
    others = math.gcd(grouped * problem.group_in * channel, padded * row, padded * column)
    return Operands(
        x_positions=x_positions,
        x_taps=x_taps,
        dy_positions=dy_positions,
        x=_vectors(x, (x_positions, x_taps), others, (not padded, True)),
        dy=_vectors(dy, (dy_channels, dy_positions), 0, (True, True)),
    )


def _n_length(problem: ConvProblem) -> int:
    return problem.taps * problem.group_in


def _sizes(problem: ConvProblem, config: Config) -> dict[str, int]:
    n_tiles = cdiv(_n_length(problem), config["n_tile"] * config["n_parts"])
    tiles = problem.groups * cdiv(problem.group_out, config["m_tile"]) * n_tiles
    return {"tiles": tiles, "steps": cdiv(problem.positions, config["k_tile"])}


def _accumulators(config: Config, device: Device) -> float:
    """Return the number of accumulators per thread."""
    return config["m_tile"] * config["n_tile"] * config["n_parts"] / (config["warps"] * device.warp_size)


def _shared_bytes(problem: ConvProblem, config: Config) -> int:
    stage = (config["m_tile"] + config["n_tile"] * config["n_parts"]) * config["k_tile"] * problem.x.dtype.itemsize
    return config["stages"] * stage


# Rules


def _registers_suffice(problem: ConvProblem, config: Config, device: Device) -> str | None:
    if (count := _accumulators(config, device)) > 192:
        return f"warps: {config['warps']} leave each thread {count:g} accumulators, and registers hold 192"
    return None


def _stages_fit(problem: ConvProblem, config: Config, device: Device) -> str | None:
    return common.shared_refusal("stages", _shared_bytes(problem, config), device)


def _waves_split(problem: ConvProblem, config: Config, device: Device) -> str | None:
    return splits.waves_refusal(config["waves"], device, **_sizes(problem, config))


def _strategy_is_valid(problem: ConvProblem, config: Config, device: Device) -> str | None:
    strategy, maps = config["strategy"], operands(problem)
    walk = 1
    if strategy == "no_carry":
        steps, _ = splits.walk_and_splits(config["waves"], device, **_sizes(problem, config))
        walk = min(steps * config["k_tile"], max(problem.positions, 1))
    return maps.x_positions.refusal(strategy, walk=walk) or maps.dy_positions.refusal(strategy, walk=walk)


RULES = (
    Rule(name="registers", check=_registers_suffice),
    Rule(name="shared_memory", check=_stages_fit),
    Rule(name="waves", check=_waves_split),
    Rule(name="strategy", check=_strategy_is_valid),
)


# Where to search, and what to run without searching


def _default_strategy(problem: ConvProblem) -> str:
    return common.default_strategy(operands(problem).x_positions, operands(problem).dy_positions)


def _wgmma_transposes(problem: ConvProblem) -> bool:
    """Return whether Hopper's `wgmma` would need a TF32 tile transposed, which is done word by word.

    Triton uses `wgmma` for tiles of 64 rows or more, and it needs TF32 tiles to be K-major.
    """
    return problem.tf32 and (int(operands(problem).dy.axis), int(operands(problem).x.axis)) != (1, 0)


def _strategy_is_cheap(problem: ConvProblem, config: Config, device: Device) -> str | None:
    usual = _default_strategy(problem)
    cheap = (usual, "no_carry") if usual == "magic" else (usual,)
    return None if config["strategy"] in cheap else "another strategy does less work"


def _tile_fits(problem: ConvProblem, config: Config, device: Device) -> str | None:
    m, n, wide = problem.group_out, _n_length(problem), config["n_tile"] * config["n_parts"]
    if config["m_tile"] >= max(2 * m, 128) or cdiv(n, wide) * wide > max(1.4 * n, power_of_two(n), 16):
        return "much of the tile is idle"
    return None


def _tile_is_large(problem: ConvProblem, config: Config, device: Device) -> str | None:
    m, n = (min(64, power_of_two(length)) for length in (problem.group_out, _n_length(problem)))
    if _wgmma_transposes(problem):
        m = min(m, 32)
    return None if config["m_tile"] >= m and config["n_tile"] >= n else "a small tile reads its operands too often"


def _tile_suits_a_filter(problem: ConvProblem, config: Config, device: Device) -> str | None:
    """Prefer tiles that suit a filter with many taps, whose long loop is bound by L2 reads and index arithmetic."""
    if problem.taps == 1 or _n_length(problem) <= 256:
        return None
    rereads = config["n_parts"] == 1 and config["m_tile"] < 128
    if rereads or config["n_tile"] == 256 or config["k_tile"] == 128:
        return "a tile in three parts, or a taller one, reads less or unravels fewer positions a thread"
    return None


def _warps_have_work(problem: ConvProblem, config: Config, device: Device) -> str | None:
    return None if config["warps"] == 4 or _accumulators(config, device) >= 48 else "a warp has too little work"


def _pipeline_is_deep(problem: ConvProblem, config: Config, device: Device) -> str | None:
    depth = (config["stages"] - 1) * config["k_tile"] * problem.x.dtype.itemsize
    return None if config["stages"] > 2 and 256 <= depth <= 512 else "too few or too many loads are in flight"


def _resident(problem: ConvProblem, config: Config, device: Device) -> int:
    """Estimate how many programs an SM holds at once, up to the four that hide all latency."""
    registers = min(_accumulators(config, device) + 64, 255) * config["warps"] * device.warp_size
    return max(int(min(2**16 // registers, common.shared_limit(device) // _shared_bytes(problem, config), 4)), 1)


def _waves_are_resident(problem: ConvProblem, config: Config, device: Device) -> str | None:
    sizes, resident = _sizes(problem, config), _resident(problem, config, device)
    coarse = 4 * sizes["tiles"] > device.processors * resident  # multiples of this many tiles fill the SMs unevenly
    most = splits.least_waves(resident * (1 + coarse), device, **sizes)
    if splits.least_waves(1, device, **sizes) <= config["waves"] <= most:
        return None
    return "it leaves the device idle, or writes more partial sums than it must"


PREFERENCES = (
    Rule(name="cheap_strategy", check=_strategy_is_cheap),
    Rule(name="tile_fits", check=_tile_fits),
    Rule(name="large_tile", check=_tile_is_large),
    Rule(name="filter_tile", check=_tile_suits_a_filter),
    Rule(name="busy_warps", check=_warps_have_work),
    Rule(name="deep_pipeline", check=_pipeline_is_deep),
    Rule(name="resident_waves", check=_waves_are_resident),
)


def default(problem: ConvProblem, device: Device) -> Config:
    """Return the default config.

    On an H100, one program per SM with a large tile and four stages is within a few percent of the best.
    """
    half, n = problem.x.dtype.itemsize == 2, _n_length(problem)
    tensor_cores = half or problem.tf32
    thirds = tensor_cores and cdiv(n, 192) * 192 <= cdiv(n, 128) * 128
    m_tile = min(max(power_of_two(problem.group_out), 16), 128 if half else 32 if _wgmma_transposes(problem) else 64)
    config: dict[str, Any] = {
        "m_tile": m_tile,
        "n_tile": min(max(power_of_two(n), 16), 128 if tensor_cores and not thirds else 64),
        "n_parts": 3 if thirds else 1,
        "k_tile": 64 if half else 32,
        "warps": 8 if m_tile == 128 else 4,
        "stages": 4 if half else 3,
        "strategy": _default_strategy(problem),
    }
    for smaller in ({"k_tile": 32}, {"stages": 3}, {"stages": 2}):
        if _stages_fit(problem, config, device):
            config |= smaller
    waves = 1 if half and m_tile >= 64 else _resident(problem, config, device)
    return config | {"waves": splits.least_waves(waves, device, **_sizes(problem, config))}


# The plan


def product(problem: ConvProblem, config: Config, device: Device, *, result: ConvProblem, x: str, dy: str) -> Plan:
    """Plan the product of the buffers named `x` and `dy`, which `problem` describes.

    The output is the gradient of `result`, which may have fewer weights than `problem`.
    """
    maps, sizes, strategy = operands(problem), _sizes(problem, config), config["strategy"]
    steps, count = splits.walk_and_splits(config["waves"], device, **sizes)
    partial_spec, dw = common.dense_in_order(problem.weight_shape, torch.float32, CHANNELS_LAST), result.outputs["dw"]
    # If so, the product writes dw itself.
    writes_dw = count == 1 and (partial_spec.shape, partial_spec.strides) == (dw.shape, dw.strides)
    has_tf32 = device.arch == "gfx942" or (device.backend == "cuda" and int(device.arch) >= 80)
    launch = Launch(
        kernel=multiply,
        grid=(sizes["tiles"], count),
        args={
            "x": Buffer(name=x),
            "dy": Buffer(name=dy),
            "partials": Buffer(name="dw" if writes_dw else "partials"),
            "m_length": problem.group_out,
            "n_length": _n_length(problem),
            "k_length": problem.positions,
            "k_walk": steps * config["k_tile"],
            "height": problem.x.shape[2],
            "width": problem.x.shape[3],
            "x_positions": (maps.x_positions.divisors(strategy), maps.x_positions.strides[""]),
            "x_taps": (maps.x_taps.divisors("magic"), maps.x_taps.strides[""], *problem.x.strides[2:]),
            "dy_positions": (maps.dy_positions.divisors(strategy), maps.dy_positions.strides[""]),
            "strides": (problem.group_in * problem.x.strides[1], problem.dy.strides[1]),
            "window": (problem.stride, problem.padding, problem.dilation),
            **{name.upper(): config[name] for name in ("m_tile", "n_tile", "n_parts", "k_tile", "strategy")},
            "X": maps.x,
            "DY": maps.dy,
            "PARTIALS": Vectors(
                1,
                math.gcd(_n_length(problem), common.VECTOR_BYTES // (dw if writes_dw else partial_spec).dtype.itemsize),
            ),
            "PADDED": any(problem.padding),
            "PRECISION": "tf32" if problem.tf32 and has_tf32 else "ieee",
            "WIDE": splits.needs_wide_indices(problem, count),
            "OVERLAP": common.can_overlap(device),
        },
        options=common.launch_options(config["warps"] * device.warp_size, device) | {"num_stages": config["stages"]},
    )
    return Plan(launches=[launch]) if writes_dw else splits.finished(result, device, launch, count, partial_spec)


def plan(problem: ConvProblem, config: Config, device: Device) -> Plan:
    return product(problem, config, device, result=problem, x="x", dy="dy")


GEMM = Family(
    name="gemm",
    parameters={
        "m_tile": (16, 32, 64, 128, 256),
        "n_tile": (16, 32, 64, 128, 256),
        "n_parts": (1, 3),
        "k_tile": (16, 32, 64, 128),
        "warps": (4, 8),
        "stages": (2, 3, 4, 5, 6),
        "waves": splits.WAVES,
        "strategy": IndexMap.STRATEGIES,
    },
    rules=RULES,
    preferences=PREFERENCES,
    default=default,
    plan=plan,
)
