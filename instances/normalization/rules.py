"""The rules that the forward and backward families share."""

from collections.abc import Callable

from tuner import Config, Device
from tuner.instances import common, split_k
from tuner.instances.common import cdiv
from tuner.instances.normalization.views import View, block_of, tile_length

_MOST_THREADS = 1024
MOST_ITEMS = 64  # elements per thread; more would not fit its registers

Check = Callable[[View, Config, Device], str | None]


def _block_fits(view: View, config: Config, device: Device) -> str | None:
    if not device.warp_size <= (block := block_of(config)) <= _MOST_THREADS:
        return f"k_cluster: m_cluster x k_cluster is {block} threads, and a block has {device.warp_size} to 1024"
    return None


def _slices_fit(view: View, config: Config, device: Device) -> str | None:
    if (items := config["m_slice"] * config["k_slice"]) > MOST_ITEMS:
        return f"k_slice: m_slice x k_slice is {items} elements, and a thread holds at most {MOST_ITEMS}"
    return None


def _slice_holds_vectors(view: View, config: Config, device: Device) -> str | None:
    width, name = config["width"], f"{config.get('axis', 'k')}_slice"
    return f"width: {width} needs {name} to be a multiple of it, got {config[name]}" if config[name] % width else None


def _layout_holds_vectors(view: View, config: Config, device: Device) -> str | None:
    return view.vector_refusal("x", config.get("axis", "k"), config["width"])


def grid_fits(view: View, config: Config, device: Device) -> str | None:
    # Read the tile's parameters only for a huge M, so that otherwise the search space can enumerate clusters and slices
    # separately.
    return (
        common.grid_refusal("m_cluster", cdiv(view.m.length, tile_length(config, "m")))
        if view.m.length >= 2**31
        else None
    )


def tile_holds_a_row(view: View, config: Config, device: Device) -> str | None:
    if (length := tile_length(config, "k")) < view.k.length:
        return f"k_slice: k_cluster x k_slice is {length} elements, and a row has {view.k.length}"
    return None


def tile_fits_registers(most: int, view: View, config: Config, device: Device) -> str | None:
    if (held := tile_length(config, "m") * tile_length(config, "k")) > most:
        return f"k_slice: the tile has {held} elements, and an SM's registers hold {most} beside the rest"
    return None


def split_shortens_walk(view: View, config: Config, device: Device) -> str | None:
    return common.split_refusal(config["split"], split_k.SPLITS, view.walk, view.k.length)


TILE_RULES: dict[str, Check] = {
    "block": _block_fits,
    "slices": _slices_fit,
    "width_slice": _slice_holds_vectors,
    "width_layout": _layout_holds_vectors,
}
