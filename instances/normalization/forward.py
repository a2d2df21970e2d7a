"""The forward families and their plans."""

from functools import partial

import torch

from tuner import Buffer, Config, Device, Plan, TensorSpec
from tuner.instances import split_k
from tuner.instances.common import cdiv, power_of_two
from tuner.instances.normalization import defaults, families, pieces, preferences, rules
from tuner.instances.normalization.forward_problems import ForwardProblem
from tuner.instances.normalization.views import Tiling, View, block_of, tile_length, view_of
from tuner.kernels.normalization import exchange
from tuner.kernels.normalization import forward as kernels
from tuner.kernels.normalization.merging import merge_moments

_POLLS = 128  # polls after which a program of `exchange` stops waiting: about 0.1 ms


def _rows_plan(problem: ForwardProblem, config: Config, device: Device) -> Plan:
    tiling = Tiling(problem, view_of(problem), config, device)
    return Plan(launches=[tiling.launch(kernels.normalize_rows, eps=problem.eps)])


def _loops_plan(problem: ForwardProblem, config: Config, device: Device) -> Plan:
    tiling = Tiling(problem, view_of(problem), config, device)
    return Plan(launches=[tiling.launch(kernels.normalize_in_loops, eps=problem.eps)])


def _split_plan(problem: ForwardProblem, config: Config, device: Device) -> Plan:
    tiling = Tiling(problem, view_of(problem, by_channel=True), config, device)
    moments = Buffer(name="moments")
    return Plan(
        launches=[
            tiling.launch(kernels.partial_moments, moments=moments),
            tiling.merging(merge_moments, problem.rows, 0, moments=moments, eps=problem.eps),
            tiling.launch(kernels.apply_statistics),
        ],
        workspace={"moments": TensorSpec.dense((config["split"], 2, tiling.view.row), torch.float32)},
    )


def _exchange_plan(problem: ForwardProblem, config: Config, device: Device) -> Plan:
    tiling = Tiling(problem, view := view_of(problem, by_channel=True), config, device)
    slots, count, block = Buffer(name="slots"), pieces.slot_count(view, config), block_of(config)
    grid = (cdiv(count, exchange.CLEARED_SLOTS.value),)
    clearing = tiling.launch_on(grid, 128, exchange.clear_slots, {"slots": slots, "count": count})
    groups, tiles = map(power_of_two, pieces.overlaps(view, config))
    args = {"slots": slots, "eps": problem.eps, "splits": config["split"], "lag": config["lag"], "GROUP": view.group}
    args["PEERS"] = exchange.Peers(groups, tiles, max(power_of_two(config["split"]), block // (groups * tiles)))
    args["POLLS"] = _POLLS if device.is_gpu else 1  # the interpreter runs one program at a time
    grid = (pieces.piece_count(view, config) + config["lag"],)
    main = tiling.launch_on(grid, block, exchange.normalize_by_exchange, args, pieces.register_limit(config))
    return Plan(launches=[clearing, main], workspace={"slots": TensorSpec.dense((count,), torch.int64)})


def _rows_default(view: View, device: Device) -> Config:
    """Return the default config of `rows`.

    On an H100 a thread is fastest with one vector from each of several rows, since the rows share its weights.
    """
    tile = defaults.row_tile(view, k_slice=8 if view.k.length <= 4096 else 32, block=128)
    rows = view.m.length // (4 * device.processors * tile["m_cluster"])
    return {**tile, "m_slice": max(min(power_of_two(rows + 1) // 2, 32 // max(tile["k_slice"], 8)), 1)}


def _loops_default(view: View, device: Device) -> Config:
    k_cluster = min(max(power_of_two(view.k.length) // 16, 1), 512)
    return {
        "m_cluster": max(128 // k_cluster, 1),
        "k_cluster": k_cluster,
        "m_slice": 1,
        "k_slice": 16,
        "width": view.widest("k"),
    }


def _tile_is_a_part(view: View, config: Config, device: Device) -> str | None:
    if tile_length(config, "k") >= view.k.length:
        return "the tile holds a whole row"
    return "too few threads share a row" if config["k_cluster"] < 256 else None


def _few_rows_a_thread(view: View, config: Config, device: Device) -> str | None:
    items = config["m_slice"] * config["k_slice"]
    return "a thread holds too much or too little" if not 16 <= items <= 32 else None


def _piece_is_plain(view: View, config: Config, device: Device) -> str | None:
    """Prefer the few tile shapes that do well in `exchange`. Along M, a short tile adds up least across threads."""
    size, block = view.x.dtype.itemsize, block_of(config)
    loaded = config["m_slice"] * config["k_slice"] * size
    if config["axis"] == "m":
        is_short = tile_length(config, "m") in (
            min(nbytes // size, power_of_two(view.m.length)) for nbytes in (64, 128)
        )
        is_plain = is_short and config["m_slice"] == config["width"] and block == 128 and loaded == 128
    else:
        is_long = config["m_cluster"] == 1 or tile_length(config, "k") >= view.k.length
        is_plain = is_long and config["m_slice"] == 1 and block in (128, 256) and loaded in (64, 128)
    return None if is_plain else "a plainer tile does as well"


ROWS = families.family(
    "rows",
    {},
    {
        "row": rules.tile_holds_a_row,
        "registers": partial(rules.tile_fits_registers, 2**15),
        "grid": rules.grid_fits,
    },
    {"usual_block": preferences.block_is_usual, "few_rows": _few_rows_a_thread},
    _rows_default,
    _rows_plan,
)
LOOPS = families.family(
    "loops",
    {},
    {"grid": rules.grid_fits},
    {"plain_walks": preferences.walks_are_plain, "long_rows": _tile_is_a_part},
    _loops_default,
    _loops_plan,
)
SPLIT = families.split_family(_split_plan, {"m": 8, "k": 32})
EXCHANGE = families.family(
    "exchange",
    {"axis": ("m", "k"), "split": split_k.SPLITS, "lag": pieces.LAGS, "evict": (0, 1)},
    pieces.RULES,
    {"plain_piece": _piece_is_plain, "in_cache": pieces.pieces_stay_in_cache},
    pieces.exchange_default,
    _exchange_plan,
)
