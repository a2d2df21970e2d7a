"""The backward families and their plans."""

import math
from dataclasses import replace
from functools import partial

import torch

from tuner import Buffer, Config, Device, Plan, Rule, TensorSpec
from tuner.instances import split_k
from tuner.instances.common import cdiv
from tuner.instances.norm_bwd_gamma_beta import operation as gamma_beta
from tuner.instances.normalization import defaults, families, rules
from tuner.instances.normalization.backward_problem import BackwardProblem
from tuner.instances.normalization.views import WIDTHS, Tiling, View, block_of, tile_length, view_of
from tuner.kernels.normalization import backward as kernels
from tuner.kernels.normalization.merging import SUMMED_CHANNELS, merge_sums

_RESIDENT = 512  # threads that an SM holds at 128 registers each
_MOST_HELD = 2**14  # elements of a tile; each takes two of an SM's 65,536 registers, and each column three more


def _rows_each(view: View, split: int) -> int:
    return max(cdiv(view.m.length, split), 1)


def _rows_plan(problem: BackwardProblem, config: Config, device: Device) -> Plan:
    view, split, sums = view_of(problem), config["split"], list(problem.summed)
    row = cdiv(view.k.length, WIDTHS[-1]) * WIDTHS[-1]
    row_args = {"row": row, "SUMS": len(sums), "AHEAD": config["prefetch"], "PIPELINED": config["stages"] == 2}
    tiling, arguments = Tiling(problem, view, config, device), row_args | {"partials": Buffer(name="partials")}
    launches = [tiling.launch_on((split,), block_of(config), kernels.row_gradients, arguments)]
    if sums:
        widths = dict.fromkeys(sums, math.gcd(view.k.length, 4))
        launches.append(gamma_beta.adding_splits(widths, view.k.length, row, split, device))
    partials = TensorSpec.dense((split, 2, row) if sums else (0,), torch.float32)
    return Plan(launches=launches, workspace={"partials": partials})


def _split_plan(problem: BackwardProblem, config: Config, device: Device) -> Plan:
    tiling = Tiling(problem, view := view_of(problem, by_channel=True), config, device)
    workspace = dict.fromkeys(("slope", "offset"), problem.statistic)
    workspace["sums"] = TensorSpec.dense((config["split"], 2, view.row), torch.float32)
    shared = {name: Buffer(name=name) for name in workspace}
    channels = problem.x.shape[1] if problem.num_groups else 0
    merging = {
        "share": 1 / max(problem.row_length, 1),
        "weight_stride": problem.weight.strides[0] if problem.weight else 0,
        "channels": channels,
        "batch": problem.x.shape[0],
        **({} if problem.num_groups else dict.fromkeys(("weight", "dgamma", "dbeta"))),
    }
    programs = cdiv(channels, SUMMED_CHANNELS.value) * bool(problem.summed)
    launches = [
        tiling.launch(kernels.partial_sums, **shared),
        tiling.merging(merge_sums, problem.rows, programs, **shared, **merging),
        tiling.launch(kernels.apply_sums, **shared),
    ]
    if problem.summed and not problem.num_groups:
        columns = _column_sums(problem, device)
        unwanted = {} if problem.bias else {"dbeta": problem.summed["dgamma"]}
        return Plan(launches=[*launches, *columns.launches], workspace={**workspace, **columns.workspace, **unwanted})
    return Plan(launches=launches, workspace=workspace)


def _column_sums(problem: BackwardProblem, device: Device) -> Plan:
    """Plan the separate pass that sums the gradients of a layer or RMS norm's parameters.

    Those parameters run along K, so the passes that sum over K cannot give them. An RMS norm's mean holds zeros.
    """
    shape, trailing = problem.x.shape, len(problem.normalized_shape)
    strides = (*TensorSpec.dense(shape[:-trailing], torch.float32).strides, *[0] * trailing)
    mean, inv_std = (replace(spec, shape=shape, strides=strides) for spec in (problem.mean, problem.inv_std))
    dims = tuple(range(len(shape) - trailing))
    columns = gamma_beta.NormProblem(
        dy=problem.dy, x=problem.x, mean=mean, inv_std=inv_std, dims=dims, out_dtype=torch.float32
    )
    return gamma_beta.plan(columns, gamma_beta.default(columns, device), device)


def _weights_follow_k(problem: BackwardProblem, config: Config, device: Device) -> str | None:
    return (
        "instance: rows keeps a sum for each column, and a group norm's are by channel" if problem.num_groups else None
    )


def _split_shortens_walk(view: View, config: Config, device: Device) -> str | None:
    split = config["split"]
    if split > 1 and _rows_each(view, split) == _rows_each(
        view, fewer := split_k.SPLITS[split_k.SPLITS.index(split) - 1]
    ):
        return f"split: {fewer} programs already have as few of the {view.m.length} rows as {split} would"
    return None


def _prefetch_exists(view: View, config: Config, device: Device) -> str | None:
    return "prefetch: it needs an NVIDIA GPU" if config["prefetch"] and device.backend != "cuda" else None


def _warps_keep_their_sums(view: View, config: Config, device: Device) -> str | None:
    """Prefer tiles in which few warps share a column.

    Triton adds columns across warps with 32-way bank conflicts, which takes up to 10 us on an H100.
    """
    if config["m_cluster"] > 1 and (config["k_cluster"] > device.warp_size or block_of(config) > 128):
        return "many warps must add up their columns"
    return None if block_of(config) >= 64 else "the block is very small"


def _slices_are_usual(view: View, config: Config, device: Device) -> str | None:
    is_usual = 16 <= config["m_slice"] * config["k_slice"] <= 32 and config["k_slice"] <= (
        16 if view.k.length > 512 else 8
    )
    return None if is_usual else "a thread holds too much or too little"


def _one_wave(view: View, config: Config, device: Device) -> str | None:
    """Prefer a grid that fills the GPU in one wave, since each program runs for the whole launch."""
    split, rows = config["split"], tile_length(config, "m")
    if split > max(cdiv(view.m.length, rows), 1):
        return "some programs have no rows"
    threads, is_short = split * block_of(config) / device.processors, _rows_each(view, split) <= 4 * rows
    if threads > max(_RESIDENT, block_of(config)) or (threads < 0.7 * _RESIDENT and not is_short):
        return "its programs do not fill the device once"
    return None if split != 192 and (is_short or split >= 0.9 * device.processors) else "the SMs get unlike shares"


def _prefetch_helps(view: View, config: Config, device: Device) -> str | None:
    return "two steps ahead are enough" if config["prefetch"] > 2 else None


def _stages(view: View, tile: Config) -> int:
    """Return 2 if the next tile fits a thread's registers beside this one, the weights and the sums, or else 1."""
    items, size = tile["m_slice"] * tile["k_slice"], sum(view.inputs[name].dtype.itemsize for name in ("x", "dy"))
    return 2 if items * (2 + size / 4) + 3 * tile["k_slice"] <= 96 else 1


def _stages_fit(view: View, config: Config, device: Device) -> str | None:
    return "a second stage does not fit the registers" if config["stages"] > _stages(view, config) else None


def _rows_default(view: View, device: Device) -> Config:
    """Return the default config of `rows`.

    On an H100 a prefetch costs time if the tile is too large for two stages, or if its loads are not vectors.
    """
    tile = dict(defaults.row_tile(view, k_slice=8, block=64))
    tile["m_slice"] = max(16 // max(tile["k_slice"], 8), 1)
    most = min(max(_RESIDENT // block_of(tile), 1) * device.processors, view.m.length // tile_length(tile, "m"))
    split = defaults.largest_split(most, _split_shortens_walk, view, device)
    stages = _stages(view, tile)
    prefetches = device.backend == "cuda" and stages == 2 and tile["width"] > 1
    return tile | {"split": split, "prefetch": 2 * prefetches, "stages": stages}


ROWS = families.family(
    "rows",
    {"split": split_k.SPLITS, "prefetch": (0, 2, 4), "stages": (1, 2)},
    {
        "row": rules.tile_holds_a_row,
        "registers": partial(rules.tile_fits_registers, _MOST_HELD),
        "split": _split_shortens_walk,
        "prefetch": _prefetch_exists,
    },
    {
        "own_sums": _warps_keep_their_sums,
        "usual_slices": _slices_are_usual,
        "one_wave": _one_wave,
        "prefetch_helps": _prefetch_helps,
        "stages_fit": _stages_fit,
    },
    _rows_default,
    _rows_plan,
    applies=(Rule(name="layer", check=_weights_follow_k),),
    implied={"stages": 1},
)
SPLIT = families.split_family(_split_plan, {"m": 2, "k": 16})
