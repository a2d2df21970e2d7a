"""The search preferences that the forward and backward families share."""

from collections.abc import Callable

from tuner import Config, Device
from tuner.instances import split_k
from tuner.instances.common import cdiv, power_of_two
from tuner.instances.normalization.defaults import suited_family
from tuner.instances.normalization.problem import Normalization
from tuner.instances.normalization.rules import Check
from tuner.instances.normalization.views import WIDTHS, View, block_of, tile_length


def contends(
    name: str, default: Callable[..., Config], parameter: str, problem: Normalization, config: Config, device: Device
) -> str | None:
    """Limit a family that cannot win to one trial, that of its default.

    Each parameter has a check of its own, so that the search space can still enumerate the parameters separately.
    """
    suited = suited_family(problem, device)
    cannot_win = name in ("loops", "exchange") if suited in ("split", "exchange") else problem.rows >= device.processors
    if name != suited and cannot_win and config[parameter] != default(problem, device)[parameter]:
        return f"{suited} suits this problem better"
    return None


def _vectors_are_widest(view: View, config: Config, device: Device) -> str | None:
    axis = config.get("axis", "k")
    if "axis" in config and axis != view.fastest_axis("x"):
        return "x is faster along the other axis"
    most = config["m_slice"] if axis == "m" else WIDTHS[-1]  # along M, each element of a vector has its own sums
    return None if config["width"] == view.widest(axis, max(most, 4)) else "a wider vector is valid"


def _reads_are_long(view: View, config: Config, device: Device) -> str | None:
    axis = config.get("axis", "k")
    adjacent = min(64 // view.x.dtype.itemsize, getattr(view, axis).length)
    return "a warp reads under 64 adjacent bytes" if config[f"{axis}_cluster"] * config["width"] < adjacent else None


def block_is_usual(view: View, config: Config, device: Device) -> str | None:
    block = block_of(config)
    return None if 128 <= block <= 256 or config["m_cluster"] == 1 < block // 64 else "the block is very small or large"


def _tile_is_filled(view: View, config: Config, device: Device) -> str | None:
    idle = (tile_length(config, axis) >= 2 * getattr(view, axis).length for axis in "km")
    return "half of the tile is idle" if any(idle) else None


def _threads_have_work(view: View, config: Config, device: Device) -> str | None:
    return None if config["m_slice"] * config["k_slice"] >= 8 else "a thread has too few loads in flight"


PREFERENCES: dict[str, Check] = {
    "widest_vectors": _vectors_are_widest,
    "tile_filled": _tile_is_filled,
    "long_reads": _reads_are_long,
    "busy_threads": _threads_have_work,
}


def walks_are_plain(view: View, config: Config, device: Device) -> str | None:
    """Prefer the few tile shapes that do well in a loop along K.

    64 or 128 bytes per thread keep enough loads in flight. Along M, sums across warps are slow, so small blocks win.
    """
    size = sum(view.inputs[name].dtype.itemsize for name in ("x", "dy") if name in view.inputs)
    loaded, block, is_split = config["m_slice"] * config["k_slice"] * size, block_of(config), "split" in config
    if not (64 if is_split else 16) <= loaded <= 128:
        return "a thread has too few or too many loads in flight"
    if config.get("axis") == "m":
        line = min(128 // view.x.dtype.itemsize, power_of_two(view.m.length))
        is_plain = config["m_slice"] == config["width"] and block <= 128 and tile_length(config, "m") == line
    else:
        is_one_row = config["m_cluster"] == 1 and 256 <= block <= (256 if is_split else 1024)
        is_plain = config["m_slice"] == 1 and (block == 128 or is_one_row)
    return None if is_plain else "a plainer tile does as well"


def device_is_filled(view: View, config: Config, device: Device) -> str | None:
    split, walk, step = config["split"], view.walk(config["split"]), tile_length(config, "k")
    threads = cdiv(view.m.length, tile_length(config, "m")) * split * block_of(config) / device.processors
    if step >= 2 * walk or (split > 1 and threads > 800):
        return "it is split further than fills the device"
    return "it leaves the device idle" if threads < 400 and walk >= 2 * step and split < split_k.SPLITS[-1] else None


def eviction_helps(view: View, config: Config, device: Device) -> str | None:
    is_small = view.x.span * view.x.dtype.itemsize < 2**24 * (1 if "dy" in view.inputs else 2)
    return "L2 holds the inputs anyway" if config["evict"] and is_small else None
