"""Rules for stopping a search early. They depend only on the trials, so a resumed search decides the same way."""

import math
from collections.abc import Hashable, Sequence

COLD_PATIENCE = 48  # trials without a gain
WARM_PATIENCE = 32  # trials without a gain, for a search that began with the best of a similar problem

_AT_CEILING = 0.98
_IMPOSSIBLE = 1.1  # a kernel above this share of the ceiling shows that the problem overstates its bytes
_GAIN = 0.01  # a smaller gain is within the noise of a search's timings


def at_ceiling(best: float, floor: float) -> bool:
    """Return whether the best time has reached the ceiling. `floor` is the least possible time, or 0 if unknown."""
    return _AT_CEILING <= floor / best <= _IMPOSSIBLE


def stalled(trials: Sequence[tuple[Hashable, float]], patience: int) -> bool:
    """Return whether the last `patience` trials have gained nothing.

    If fewer than `patience / 2` new binaries were tried since the last gain, twice as many trials are needed. Each
    trial is a (binary, time) pair, with an infinite time for a failure.
    """
    best, seen, since, binaries = math.inf, set(), 0, 0
    for binary, time in trials:
        since, binaries = since + 1, binaries + (binary not in seen)
        seen.add(binary)
        if time < (1 - _GAIN) * best:
            best, since, binaries = time, 0, 0
    return best < math.inf and since >= (patience if 2 * binaries >= patience else 2 * patience)
