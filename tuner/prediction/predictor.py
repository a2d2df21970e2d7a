"""A fitted predictor: plain arrays, their form in the database, and what its forest is given."""

import io
import json
import math
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tuner.core.family import Instance
from tuner.prediction.forest import Forest
from tuner.prediction.similarity import NeighbourIndex

MOST_NAMES = 10_000  # in any one list

_LAUNCHED = 6  # columns of `forest_inputs`


@dataclass(frozen=True)
class Predictor:
    """For one operation and device. A loss, which the forest gives, is the logarithm of a time over the best."""

    atlas: NeighbourIndex  # the problems that it was fitted to, and for each of them:
    labels: Sequence[str]
    winners: Sequence[str]
    served_by: Sequence[int | None]  # the choice whose binary is among its fastest
    losses: np.ndarray  # of its default's binary, and then of each choice's
    choices: Sequence[str]  # an instance of each of the few winners' binaries that serve them all
    faulty: Sequence[str]
    run_time: Mapping[str, Mapping[str, float]]
    parameters: Sequence[str]
    forest: Forest

    def dumps(self) -> bytes:
        about = {**vars(self), "atlas": self.atlas.names, "losses": None, "forest": None}
        buffer = io.BytesIO()
        text = np.frombuffer(json.dumps(about).encode(), dtype=np.uint8)
        for array in (text, self.atlas.rows, self.losses, *vars(self.forest).values()):
            np.save(buffer, array.astype(np.int32) if array.dtype == np.intp else array, allow_pickle=False)
        return buffer.getvalue()

    @classmethod
    def loads(cls, data: bytes) -> Self | None:
        """None unless ranking can rely on all of it. The bytes may be anyone's."""
        with suppress(Exception):  # NumPy's reader alone has half a dozen ways to refuse
            buffer = io.BytesIO(data)
            text, *arrays = (np.lib.format.read_array(buffer, allow_pickle=False) for _ in range(8))
            if all(each.dtype in (np.int32, np.float32) and np.isfinite(each).all() for each in arrays):
                about, (rows, losses, *forest) = json.loads(text.tobytes()), arrays
                about |= {"atlas": NeighbourIndex(about["atlas"], rows), "losses": losses, "forest": Forest(*forest)}
                if (predictor := cls(**about))._is_sound():
                    return predictor
        return None

    def _is_sound(self) -> bool:
        problems, features = self.atlas.rows.shape
        lists = self.atlas.names, self.labels, self.winners, self.choices, self.faulty, self.parameters
        return (
            all(type(each) is list and len(each) <= MOST_NAMES for each in (*lists, self.served_by))
            and all(type(name) is str and len(name) <= MOST_NAMES for each in lists for name in each)
            and len(self.labels) == len(self.winners) == len(self.served_by) == problems > 0
            and len(self.atlas.names) == features
            and self.losses.shape == (problems, 1 + len(self.choices))
            and all(each is None or (type(each) is int and 0 <= each < len(self.choices)) for each in self.served_by)
            and all(math.isfinite(power) for powers in self.run_time.values() for power in powers.values())
            and self.forest.is_sound(features + 2 * (1 + len(self.parameters)) + _LAUNCHED)
        )


def encode_value(value: Any) -> float:
    if isinstance(value, int | float) and abs(value) < 2**64:
        return math.log2(value) if value > 0 else value - 1
    return zlib.crc32(str(value).encode()) / 2**32


def encode(instance: Instance, parameters: Sequence[str]) -> list[float]:
    """Its family, then each parameter, which is -1 where the family lacks it."""
    return [encode_value(instance.family), *(encode_value(instance.config.get(name, 0)) for name in parameters)]


def forest_inputs(
    place: np.ndarray,
    flops: float,
    min_bytes: int,
    processors: int,
    default: Sequence[float],
    configs: np.ndarray,
    grids: np.ndarray,
) -> np.ndarray:
    """A row for each instance of one problem, from its encoded config and its (programs, warps)."""
    programs, warps = grids.T
    waves, share = programs / processors, np.log2(programs)
    work = [math.log2(amount + 1) - share for amount in (flops, min_bytes)]
    launched = [np.log2(waves), np.log2(waves * warps), waves / np.ceil(waves), *work, work[1] - np.log2(warps)]
    # The default follows the problem, so a config's offset from it often carries over where its value does not.
    offsets = (configs - default) * (configs[:, :1] == default[0])
    problem = np.broadcast_to(place, (len(configs), len(place)))
    return np.column_stack([problem, configs, offsets, *launched]).astype(np.float32)
