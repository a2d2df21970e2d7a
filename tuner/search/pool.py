"""One family's candidates as a matrix of small integers, so that a million of them cost a few megabytes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Pool:
    """One family's candidates, one per row.

    `points[row, column]` is the position of a candidate's value in that parameter's `values`.

    `run_time` names the parameters that a kernel takes as arguments. Candidates that differ only in those share a
    binary, and so have the same number in `binaries`.
    """

    def __init__(
        self, family: str, values: Mapping[str, Sequence[Any]], points: np.ndarray, run_time: Collection[str] = ()
    ) -> None:
        self.family, self.run_time = family, run_time
        self.values: dict[str, list[Any]] = {}  # each parameter's values in use, sorted if they are numbers
        self.points = np.empty(points.shape, dtype=np.int32, order="F")
        for column, (name, given) in enumerate(values.items()):
            used = np.flatnonzero(np.bincount(points[:, column])).tolist()
            if are_numbers([given[position] for position in used]):
                used.sort(key=given.__getitem__)
            renumbered = np.zeros(len(given), dtype=np.int32)
            renumbered[used] = range(len(used))
            self.values[name], self.points[:, column] = (
                [given[position] for position in used],
                renumbered[points[:, column]],
            )
        self._positions = [
            {str(value): position for position, value in enumerate(choices)} for choices in self.values.values()
        ]
        self.ordered = [are_numbers(choices) for choices in self.values.values()]
        self._factors = np.random.default_rng(0).integers(2**64, size=len(values), dtype=np.uint64)
        self._codes = self._encode(self.points, ())
        self._binary_codes = self._encode(self.points, run_time)
        self.binaries = np.unique(self._binary_codes, return_inverse=True)[1]

    def __len__(self) -> int:
        return len(self.points)

    def config(self, row: int) -> dict[str, Any]:
        return {
            name: choices[position]
            for (name, choices), position in zip(self.values.items(), self.points[row].tolist(), strict=True)
        }

    def find(self, config: Mapping[str, Any], *, any_run_time: bool = False) -> int | None:
        """Return this config's row, or None. With `any_run_time`, return the first row that shares its binary."""
        codes, skipped = (self._binary_codes, self.run_time) if any_run_time else (self._codes, ())
        point = [
            positions.get(str(config.get(name)), -1)
            for name, positions in zip(self.values, self._positions, strict=True)
        ]
        rows = np.flatnonzero(codes == self._encode(np.array([point], dtype=np.int32), skipped)[0])
        return int(rows[0]) if len(rows) else None

    def first_rows(self) -> np.ndarray:
        """Return, for each row, the first row that has the same config."""
        _, first, which = np.unique(self._codes, return_index=True, return_inverse=True)
        return first[which]

    def nearest_binary(self, config: Mapping[str, Any]) -> np.ndarray:
        """Return the rows of the binary whose compile-time parameters are closest to this config's."""
        distances = np.zeros(len(self))
        for column, (name, values) in enumerate(self.values.items()):
            if name not in self.run_time:
                gaps = [_gap(value, config.get(name)) for value in values]
                distances += np.array(gaps)[self.points[:, column]]
        return np.flatnonzero(self.binaries == self.binaries[distances.argmin()])

    def _encode(self, points: np.ndarray, skipped: Collection[str]) -> np.ndarray:
        """Return a 64-bit hash of each point, ignoring the `skipped` parameters."""
        codes = np.zeros(len(points), dtype=np.uint64)
        for column, name in enumerate(self.values):
            if name not in skipped:
                codes += points[:, column].astype(np.uint64) * self._factors[column]
        return codes


class Pick(NamedTuple):
    pool: Pool
    row: int

    @property
    def config(self) -> dict[str, Any]:
        return self.pool.config(self.row)

    @property
    def binary(self) -> tuple[str, int]:
        return self.pool.family, int(self.pool.binaries[self.row])


def are_numbers(values: Sequence[Any]) -> bool:
    return all(isinstance(value, int | float) and abs(value) < np.inf for value in values)


def _gap(a: Any, b: Any) -> float:
    """Return the distance between two parameter values, from 0 if they are equal to 1 if they are unrelated."""
    if are_numbers([a, b]) and a != b:
        return abs(a - b) / (abs(a) + abs(b))
    return float(str(a) != str(b))
