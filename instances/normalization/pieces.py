"""The rules, preferences and default of the `exchange` family.

It cuts a problem into pieces, each of which is one M tile and one split of K.
"""

import math
from functools import lru_cache

from tuner import Config, Device
from tuner.instances import split_k
from tuner.instances.common import cdiv, power_of_two
from tuner.instances.normalization.rules import Check, split_shortens_walk
from tuner.instances.normalization.views import View, block_of, tile_length

LAGS = (0, 256, 384, 512, 768, 1024)
_SM_REGISTERS = 65536
_MOST_SLOTS = 8  # the most slots that one thread polls
_CACHED_STEPS = 3  # the loop steps per program of a wave that an H100's L1 and L2 still hold for the second pass


def overlaps(view: View, config: Config) -> tuple[int, int]:
    """Return the most groups that one M tile overlaps, and the most tiles that one group overlaps."""
    length = tile_length(config, "m")
    reach = length + view.group - math.gcd(length, view.group)
    return cdiv(reach, view.group), cdiv(reach, length)


def piece_count(view: View, config: Config) -> int:
    return cdiv(view.m.length, tile_length(config, "m")) * int(config["split"])


def slot_count(view: View, config: Config) -> int:
    return piece_count(view, config) * power_of_two(overlaps(view, config)[0])


def register_limit(config: Config) -> int:
    """Return the register limit per thread, which fixes how many programs an SM runs at once."""
    is_light = config["axis"] == "k" and config["m_slice"] * config["k_slice"] <= 32
    return 64 if is_light or block_of(config) > 512 else 128


def _wave(config: Config, device: Device) -> int:
    """Return how many programs the device runs at once."""
    return _SM_REGISTERS // (register_limit(config) * block_of(config)) * device.processors


def _pieces_of_a_group(view: View, config: Config) -> int:
    return overlaps(view, config)[1] * int(config["split"])


def _steps(view: View, config: Config) -> float:
    return view.walk(config["split"]) / tile_length(config, "k")


def _slots_fit(view: View, config: Config, device: Device) -> str | None:
    slots = math.prod(map(power_of_two, (*overlaps(view, config), config["split"])))
    if slots > (most := _MOST_SLOTS * block_of(config)):
        return f"split: a program would poll {slots} partial results, and its block holds {most}"
    return None


def _group_runs_at_once(view: View, config: Config, device: Device) -> str | None:
    """Require that all programs of a group fit on the device at once.

    Otherwise they would stop waiting and do each other's work, which is correct but slow.
    """
    if device.is_gpu and (pieces := _pieces_of_a_group(view, config)) > (wave := _wave(config, device)):
        return f"split: a group has {pieces} programs, and the device runs {wave} at once"
    return None


def _lag_is_within_grid(view: View, config: Config, device: Device) -> str | None:
    if config["lag"] and config["lag"] >= (pieces := piece_count(view, config)):
        return f"lag: it must be under the {pieces} programs that find moments"
    return None


def _slots_have_32_bit_indices(view: View, config: Config, device: Device) -> str | None:
    slots = slot_count(view, config)
    return f"split: it needs {slots} partial results, and there may be 2^29" if slots > 2**29 else None


RULES: dict[str, Check] = {
    "split": split_shortens_walk,
    "slots": _slots_fit,
    "indices": _slots_have_32_bit_indices,
    "wave": _group_runs_at_once,
    "lag": _lag_is_within_grid,
}


def pieces_stay_in_cache(view: View, config: Config, device: Device) -> str | None:
    """Prefer configs whose second read of x finds it in cache.

    A single wave needs no lag. Several waves need one loop step per program, and a lag of one group plus about half a
    wave.
    """
    pieces, wave, steps = piece_count(view, config), _wave(config, device), _steps(view, config)
    if steps <= 0.5 and config["split"] > 1:
        return "half of the tile is idle"
    if pieces > wave:
        slack = (config["lag"] - _pieces_of_a_group(view, config)) / wave
        return None if steps <= 1 and 0.2 <= slack <= 0.9 else "its programs would wait, or find less in L2"
    if steps > 1 and not 0.45 * wave <= pieces <= _CACHED_STEPS * wave / steps:
        return "it leaves the device idle, or its walks outgrow the caches"
    return "one wave needs no lag" if config["lag"] else None


@lru_cache(maxsize=64)
def exchange_default(view: View, device: Device) -> Config:
    """Return the config with the fullest single wave that stays in cache, or else one with several waves and a lag."""
    axis, size = view.fastest_axis("x"), view.x.dtype.itemsize
    width = view.widest(axis)
    if axis == "m":
        m_cluster, m_slice = min(64 // (size * width), power_of_two(cdiv(view.m.length, width))), width
        k_slice = 128 // (size * width)
    else:
        m_slice, k_slice = 1, 64 // size
        m_cluster = 128 // min(128, power_of_two(cdiv(view.k.length, k_slice)))
    tile = {"m_cluster": m_cluster, "k_cluster": 128 // m_cluster, "m_slice": m_slice, "k_slice": k_slice}
    unsplit = tile | {"width": width, "axis": axis, "split": 1, "lag": 0, "evict": 1}
    wave = _wave(unsplit, device)

    def badness(config: Config) -> tuple[bool, bool, int, float]:
        distance = abs(config["lag"] - _pieces_of_a_group(view, config) - wave / 2) if config["lag"] else 0
        is_unsuited = bool(pieces_stay_in_cache(view, config, device))
        return (
            is_unsuited,
            piece_count(view, config) > wave,
            cdiv(view.walk(config["split"]), tile_length(config, "k")),
            distance,
        )

    configs = (unsplit | {"split": split, "lag": lag} for split in split_k.SPLITS for lag in LAGS)
    valid = (config for config in configs if not any(check(view, config, device) for check in RULES.values()))
    return min(valid, key=badness, default=unsplit)


def exchange_suits(view: View, device: Device) -> bool:
    """Return whether the default config of `exchange` is valid and worth running on this problem.

    On an H100, a problem that is read along M and is too large for one wave runs no faster than with `split`.
    """
    default = exchange_default(view, device)
    if default["lag"] and default["axis"] == "m":
        return False
    return not any(check(view, default, device) for check in (*RULES.values(), pieces_stay_in_cache))
