"""A fitted predictor: plain arrays, their form in the database, and the forest's evaluation."""

import io
import json
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tuner.prediction.similarity import Atlas
from tuner.registry.family import Instance

DEPTH = 16


@dataclass(frozen=True)
class Forest:
    """The nodes of all trees. A leaf's children are itself, so every walk may take `DEPTH` steps."""

    roots: np.ndarray
    column: np.ndarray
    threshold: np.ndarray
    children: np.ndarray  # of node n: at 2n the one for values up to the threshold, at 2n + 1 the other
    value: np.ndarray

    def __post_init__(self) -> None:
        for name in ("roots", "column", "children"):  # or each step would convert its indices
            object.__setattr__(self, name, getattr(self, name).astype(np.intp))

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        flat, starts = inputs.ravel(), np.arange(len(inputs)) * inputs.shape[1]
        nodes = np.repeat(self.roots[:, None], len(inputs), axis=1)
        for _ in range(DEPTH):
            above = flat.take(self.column.take(nodes) + starts) > self.threshold.take(nodes)
            nodes = self.children.take(2 * nodes + above)
        return self.value.take(nodes).mean(0, dtype=np.float64)


@dataclass(frozen=True)
class Predictor:
    """For one operation and device. A loss, which the forest gives, is the logarithm of a time over the best."""

    atlas: Atlas  # the problems that it was fitted to, and for each of them:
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
    def loads(cls, data: bytes) -> Self:
        buffer = io.BytesIO(data)
        text, rows, losses, *forest = (np.load(buffer, allow_pickle=False) for _ in range(8))
        about = json.loads(text.tobytes())
        return cls(**about | {"atlas": Atlas(about["atlas"], rows), "losses": losses, "forest": Forest(*forest)})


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
