"""The families `gluon` and `plain`, which differ only in their thread parameters and in how they load tiles."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import triton

from tuner import Buffer, Config, Device, Family, Launch, Plan, Rule, TensorSpec
from tuner.instances import common
from tuner.instances.common import cdiv, power_of_two, powers_of_two
from tuner.instances.pairwise_distance.problem import METRICS, DistanceProblem
from tuner.kernels.pairwise_distance import metrics, plain
from tuner.kernels.tiles import Access
from tuner.kernels.vectors import Vectors

try:
    from tuner.kernels.pairwise_distance import staged

    _NO_GLUON = None
except (ImportError, AttributeError) as error:  # Gluon is experimental
    _NO_GLUON = str(error)

WIDTHS = powers_of_two(8)
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)
WORKSPACE_BYTES = 16 * 2**20
_SIDES = {"a": "m", "b": "n"}


# The geometry of an instance


def _threads(config: Config, side: str) -> int:
    if f"{side}_threads" in config:
        return config[f"{side}_threads"]
    return config[f"{side}_lanes"] * config[f"{side}_warps"]


def _block(config: Config) -> int:
    return _threads(config, "m") * _threads(config, "n")


def _tile(config: Config, side: str) -> int:
    return _threads(config, side) * config[f"{side}_slice"]


def _tiles(problem: DistanceProblem, config: Config) -> int:
    return cdiv(problem.lengths[0], _tile(config, "m")) * cdiv(problem.lengths[1], _tile(config, "n"))


def _walk(problem: DistanceProblem, split: int) -> int:
    """Return the length of K in one split, rounded up so that no vector straddles two splits."""
    return max(cdiv(problem.lengths[2], split * max(WIDTHS)), 1) * max(WIDTHS)


def _axis(spec: TensorSpec) -> int:
    """Return the dim with the smaller stride, along which vectors run."""
    return int((spec.strides[1] or math.inf) <= (spec.strides[0] or math.inf))


# Rules


def _gluon_builds(problem: DistanceProblem, config: Config, device: Device) -> str | None:
    if _NO_GLUON:
        return f"instance: the Gluon of Triton {triton.__version__} cannot build this family ({_NO_GLUON})"
    return None if device.is_gpu else "instance: Gluon does not run on Triton's interpreter"


def _lanes_are_a_warp(problem: DistanceProblem, config: Config, device: Device) -> str | None:
    m, n = config["m_lanes"], config["n_lanes"]
    return None if m * n == device.warp_size else f"m_lanes: {m} x {n} lanes are not a warp of {device.warp_size}"


def _tiles_fit_shared_memory(problem: DistanceProblem, config: Config, device: Device) -> str | None:
    staged_bytes = 4 * (_tile(config, "m") + _tile(config, "n")) * config["k_step"]
    return common.shared_refusal("k_step", staged_bytes + 1024, device)  # the compiler aligns the second tile


def _block_is_valid(problem: DistanceProblem, config: Config, device: Device) -> str | None:
    if not device.warp_size <= (block := _block(config)) <= 512:
        return f"instance: a block needs {device.warp_size} to 512 threads, got {block}"
    return None


def _registers_suffice(problem: DistanceProblem, config: Config, device: Device) -> str | None:
    m, n = config["m_slice"], config["n_slice"]
    return None if m * n <= 128 else f"m_slice: {m} x {n} accumulators are more than the 128 that registers hold"


def _layout_holds_vectors(name: str, problem: DistanceProblem, config: Config, device: Device) -> str | None:
    spec = problem.inputs[name]
    axis = _axis(spec)
    strides = spec.strides[1 - axis], spec.strides[axis]
    width = config[f"{name}_width"]
    return common.vector_refusal(name, spec, width, length=spec.shape[axis], strides=strides, where=f"dim {axis}")


def _slice_holds_vectors(name: str, problem: DistanceProblem, config: Config, device: Device) -> str | None:
    width, along = config[f"{name}_width"], "k_step" if _axis(problem.inputs[name]) else f"{_SIDES[name]}_slice"
    if config[along] % width:
        return f"{name}: vector width {width} needs {along} to be a multiple of {width}, got {config[along]}"
    return None


def _split_shortens_walk(problem: DistanceProblem, config: Config, device: Device) -> str | None:
    return common.split_refusal(config["split"], SPLITS, partial(_walk, problem), problem.lengths[2])


def _workspace_is_small(problem: DistanceProblem, config: Config, device: Device) -> str | None:
    split, (m, n, _) = config["split"], problem.lengths
    if split > 1 and 4 * split * m * n > WORKSPACE_BYTES:
        return f"split: {split} partial results of {m}x{n} take more than {WORKSPACE_BYTES >> 20} MiB"
    return None


def _grid_fits(problem: DistanceProblem, config: Config, device: Device) -> str | None:
    # Read the tile's parameters only for a huge output, so that otherwise the search space can enumerate them
    # separately.
    huge = math.prod(problem.lengths[:2]) >= 2**31
    return common.grid_refusal("m_slice", _tiles(problem, config)) if huge else None


RULES = (
    Rule(name="block", check=_block_is_valid),
    Rule(name="registers", check=_registers_suffice),
    *(
        Rule(name=f"{name}_{kind}", check=partial(check, name))
        for name in _SIDES
        for kind, check in (("vector", _layout_holds_vectors), ("slice", _slice_holds_vectors))
    ),
    Rule(name="split", check=_split_shortens_walk),
    Rule(name="workspace", check=_workspace_is_small),
    Rule(name="grid", check=_grid_fits),
)


# Where to search, and what to run without searching


def _widest(name: str, problem: DistanceProblem, config: Config, device: Device) -> int:
    def valid(width: int) -> bool:
        trial = {f"{name}_width": width} | {
            parameter: config[parameter] for parameter in ("k_step", f"{_SIDES[name]}_slice")
        }
        return not any(check(name, problem, trial, device) for check in (_layout_holds_vectors, _slice_holds_vectors))

    return max(filter(valid, WIDTHS))


def _vectors_are_widest(problem: DistanceProblem, config: Config, device: Device) -> str | None:
    widest = all(config[f"{name}_width"] == _widest(name, problem, config, device) for name in _SIDES)
    return None if widest else "a wider vector is valid"


def _is_cheap(problem: DistanceProblem) -> bool:
    return METRICS[problem.metric].instructions == 2


def _is_narrow(problem: DistanceProblem) -> bool:
    return min(problem.lengths[:2]) < 32


def _slices_pay(problem: DistanceProblem, config: Config, device: Device) -> str | None:
    least, most = (4, 8) if _is_cheap(problem) else (2, 4)
    for side, length in zip("mn", problem.lengths, strict=False):
        if not min(least, power_of_two(length)) <= config[f"{side}_slice"] <= most:
            return "its loads outweigh its arithmetic, or its registers leave few warps"
    return None if config["m_slice"] >= config["n_slice"] or _is_narrow(problem) else "its transpose reads less"


def _step_pays(problem: DistanceProblem, config: Config, device: Device) -> str | None:
    fitting = {min(step, power_of_two(problem.lengths[2])) for step in (8, 16)}
    return None if config["k_step"] in fitting else "its K step is too short to hide its loads, or too long"


def _tile_fits(problem: DistanceProblem, config: Config, device: Device) -> str | None:
    sides = [min(_tile(config, side), length) for side, length in zip("mn", problem.lengths, strict=False)]
    if 2 * math.prod(sides) <= _tile(config, "m") * _tile(config, "n"):
        return "half of the tile is idle"
    return None


def _block_is_compact(problem: DistanceProblem, config: Config, device: Device) -> str | None:
    m, n = _threads(config, "m"), _threads(config, "n")
    return None if m * n <= 128 and (_is_narrow(problem) or n <= 2 * m <= 8 * n) else "its block is large or lopsided"


def _lanes_pay(name: str, best: int, problem: DistanceProblem, config: Config, device: Device) -> str | None:
    return None if config[name] == best or _is_narrow(problem) else "its warp reads or writes more lines than it must"


def _fill(problem: DistanceProblem, config: Config, device: Device, split: int) -> float:
    """Return the number of threads per SM."""
    return _tiles(problem, config) * _block(config) * split / device.processors


def _device_is_filled(problem: DistanceProblem, config: Config, device: Device) -> str | None:
    fill, split = _fill(problem, config, device, config["split"]), config["split"]
    if split > 1 and fill > 1024:
        return "it is split further than fills the device"
    return "it leaves the device idle" if fill < 120 and _walk(problem, split) > 32 else None


def _preferences(lanes: str, best: int) -> tuple[Rule, ...]:
    """Return a family's preferences.

    `lanes` names the parameter that counts a warp's lanes along N, and `best` is its best value on an H100.
    """
    return (
        Rule(name="slices_pay", check=_slices_pay),
        Rule(name="step_pays", check=_step_pays),
        Rule(name="widest_vectors", check=_vectors_are_widest),
        Rule(name="lanes_pay", check=partial(_lanes_pay, lanes, best)),
        Rule(name="compact_block", check=_block_is_compact),
        Rule(name="tile_fits", check=_tile_fits),
        Rule(name="device_filled", check=_device_is_filled),
    )


def completed(problem: DistanceProblem, config: Config, device: Device) -> Config:
    """Complete the config with the widest vectors, and the largest split that gives an SM at most 512 threads."""
    refusals = _split_shortens_walk, _workspace_is_small
    splits = [
        split
        for split in SPLITS
        if _fill(problem, config, device, split) <= 512
        and _walk(problem, split) >= 64
        and not any(check(problem, {"split": split}, device) for check in refusals)
    ]
    widths = {f"{name}_width": _widest(name, problem, config, device) for name in _SIDES}
    return {**config, **widths, "split": max(splits, default=1)}


def default_tile(problem: DistanceProblem, n_slice: int) -> dict[str, int]:
    m, n, k = problem.lengths
    most = (8, n_slice) if _is_cheap(problem) and m * n * k >= 2**27 else (4, 4)
    slices = {
        f"{side}_slice": min(cap, power_of_two(cdiv(length, 8)))
        for side, cap, length in zip("mn", most, (m, n), strict=True)
    }
    return slices | {"k_step": min(8, power_of_two(k))}


def _staged_default(problem: DistanceProblem, device: Device) -> Config:
    m, n, _ = problem.lengths
    config = default_tile(problem, 4) | {"m_lanes": device.warp_size // 8, "n_lanes": 8}
    config["n_warps"] = min(2, power_of_two(cdiv(n, 8 * config["n_slice"])))
    config["m_warps"] = min(4 // config["n_warps"], power_of_two(cdiv(m, config["m_lanes"] * config["m_slice"])))
    return completed(problem, config, device)


def _plain_default(problem: DistanceProblem, device: Device) -> Config:
    return completed(problem, default_tile(problem, 8) | {"m_threads": 16, "n_threads": 4}, device)


# Plans


def _plan(problem: DistanceProblem, config: Config, device: Device, kernel: Any, own: Mapping[str, Any]) -> Plan:
    (m, n, k), metric, split = problem.lengths, METRICS[problem.metric], config["split"]
    step = metrics.powers_on_nvidia if metric.step is metrics.powers and device.backend == "cuda" else metric.step
    shared = {"k_length": k, "p": problem.p or 0.0, "FINISH": metric.finish, "OVERLAP": common.can_overlap(device)}
    first = Launch(
        kernel=kernel,
        grid=(_tiles(problem, config), split),
        args={
            **shared,
            **own,
            **{name: Buffer(name=name) for name in _SIDES},
            **{name.upper(): config[name] for name in ("m_slice", "n_slice", "k_step")},
            "out": Buffer(name="distances" if split == 1 else "partials"),
            "m_length": m,
            "n_length": n,
            "k_walk": _walk(problem, split),
            "strides": (*problem.a.strides, *problem.b.strides),
            "STEP": step,
            "WIDE": common.needs_wide_indices(m * n, k + _walk(problem, split), problem.a.span, problem.b.span),
        },
        options=common.launch_options(_block(config), device),
    )
    if split == 1:
        return Plan(launches=[first])
    at_once = 4 if split <= 8 else 16
    second = Launch(
        kernel=plain.combine_splits,
        grid=(cdiv(m * n, 2048 // at_once),),
        args={
            **shared,
            "partials": Buffer(name="partials"),
            "out": Buffer(name="distances"),
            "size": m * n,
            "splits": split,
            "LARGEST": metric.largest,
            "SPLITS": at_once,
            "BLOCK": 2048 // at_once,
        },
        options=common.launch_options(128, device),
    )
    return Plan(launches=[first, second], workspace={"partials": TensorSpec.dense((split, m, n), torch.float32)})


def _out_width(problem: DistanceProblem, config: Config) -> int:
    return math.gcd(problem.lengths[1], config["n_slice"], 4)


def _staged_plan(problem: DistanceProblem, config: Config, device: Device) -> Plan:
    args = {name.upper(): config[name] for name in ("m_lanes", "n_lanes", "m_warps", "n_warps")}
    args |= {name.upper(): Vectors(_axis(spec), config[f"{name}_width"]) for name, spec in problem.inputs.items()}
    return _plan(problem, config, device, staged.distances, args | {"OUT": Vectors(1, _out_width(problem, config))})


def _plain_plan(problem: DistanceProblem, config: Config, device: Device) -> Plan:
    args = {name.upper(): config[name] for name in ("m_threads", "n_threads")}
    args |= {name.upper(): Access(config[f"{name}_width"], bool(_axis(spec))) for name, spec in problem.inputs.items()}
    return _plan(problem, config, device, plain.distances, args | {"OUT_WIDTH": _out_width(problem, config)})


def _parameters(threads: Mapping[str, tuple[int, ...]], longest_step: int) -> dict[str, tuple[int, ...]]:
    return {
        "m_slice": powers_of_two(16),
        "n_slice": powers_of_two(16),
        **{f"{side}_{kind}": values for kind, values in threads.items() for side in "mn"},
        "k_step": powers_of_two(longest_step),
        "a_width": WIDTHS,
        "b_width": WIDTHS,
        "split": SPLITS,
    }


STAGED = Family(
    name="gluon",
    parameters=_parameters({"lanes": powers_of_two(32), "warps": powers_of_two(8)}, 32),
    rules=(
        Rule(name="gluon", check=_gluon_builds),
        Rule(name="lanes", check=_lanes_are_a_warp),
        *RULES,
        Rule(name="shared_memory", check=_tiles_fit_shared_memory),
    ),
    preferences=_preferences("n_lanes", 8),
    default=_staged_default,
    plan=_staged_plan,
)

PLAIN = Family(
    name="plain",
    parameters=_parameters({"threads": powers_of_two(128)}, 8),
    rules=RULES,
    preferences=_preferences("n_threads", 4),
    default=_plain_default,
    plan=_plain_plan,
)
