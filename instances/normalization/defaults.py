"""The default families and configs of the normalisations."""

from functools import lru_cache

from tuner import Config, Device
from tuner.instances import split_k
from tuner.instances.common import cdiv, power_of_two
from tuner.instances.normalization.pieces import exchange_suits
from tuner.instances.normalization.problem import Normalization
from tuner.instances.normalization.rules import MOST_ITEMS, Check, split_shortens_walk
from tuner.instances.normalization.views import View, tile_length, view_of


@lru_cache(maxsize=64)
def suited_family(problem: Normalization, device: Device) -> str:
    """Return the name of the family that is fastest for this problem on an H100.

    A single launch wins where a program's reads are long and the rows fill the device.
    """
    view = view_of(problem)
    is_backward, is_full = "dy" in view.inputs, problem.rows >= 0.9 * device.processors
    adjacent = view.k.lengths[-1] * view.x.dtype.itemsize if view.k.strides["x"][-1] <= 1 else 0
    is_read_well = adjacent >= 128 or (adjacent and len(view.k.lengths) == 1) or problem.rows * view.k.length <= 2**18
    if is_backward:
        return "rows" if is_read_well and not problem.num_groups and view.k.length <= 8192 else "split"
    if is_read_well and view.k.length <= 16384:
        return "rows"
    has_loops = is_read_well and is_full
    is_cached = view.k.length * view.x.dtype.itemsize <= 2**17  # L2 holds the rows of all programs of `loops`
    if not (has_loops and is_cached) and exchange_suits(view_of(problem, by_channel=True), device):
        return "exchange"
    return "loops" if has_loops else "split"


def row_tile(view: View, k_slice: int, block: int) -> Config:
    """Return a tile that holds a whole row if any tile can, with about this `k_slice` and at least `block` threads."""
    length = power_of_two(view.k.length)
    k_cluster = min(max(length // k_slice, min(4, length)), 512)
    k_slice = min(length // k_cluster, MOST_ITEMS)
    sizes = {"m_cluster": max(block // k_cluster, 1), "k_cluster": k_cluster, "m_slice": 1, "k_slice": k_slice}
    return sizes | {"width": view.widest("k", k_slice)}


def split_default(k_slices: dict[str, int], view: View, device: Device) -> Config:
    axis = view.fastest_axis("x")
    block = 64 if axis == "m" else 128
    width, k_slice = view.widest(axis), k_slices[axis]
    if axis == "m":
        m_cluster, m_slice = min(64 // width, 32, power_of_two(cdiv(view.m.length, width))), width
    else:
        m_cluster, m_slice = block // min(block, power_of_two(cdiv(view.k.length, k_slice))), 1
    config = {"m_cluster": m_cluster, "k_cluster": block // m_cluster, "m_slice": m_slice, "k_slice": k_slice}
    m_tiles = max(cdiv(view.m.length, tile_length(config, "m")), 1)
    most = min(512 * device.processors // (block * m_tiles), view.k.length // tile_length(config, "k"))
    return config | {
        "axis": axis,
        "width": width,
        "evict": 0,
        "split": largest_split(most, split_shortens_walk, view, device),
    }


def largest_split(most: int, check: Check, view: View, device: Device) -> int:
    valid = (split for split in split_k.SPLITS if split <= most and not check(view, {"split": split}, device))
    return max(valid, default=1)
