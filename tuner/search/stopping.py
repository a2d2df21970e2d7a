"""When more trials are unlikely to pay. It follows from the trials alone, so a resumed search agrees."""

import math
from collections.abc import Hashable, Sequence

COLD_PATIENCE = 48  # trials without a gain
WARM_PATIENCE = 32  # the same, for a search that began with the best of a similar problem

_AT_CEILING = 0.98
_IMPOSSIBLE = 1.1  # of the ceiling: a kernel this fast shows that the problem overstates its bytes
_GAIN = 0.01  # less is within the noise of a search's timings


def at_ceiling(best: float, floor: float) -> bool:
    """`floor` is the least possible time, or 0 if that is unknown."""
    return _AT_CEILING <= floor / best <= _IMPOSSIBLE


def stalled(trials: Sequence[tuple[Hashable, float]], patience: int) -> bool:
    """Whether `patience` trials, with new binaries for half, have gained nothing; or else twice as many trials.

    Each trial is its binary and its time, infinite for a failure.
    """
    best, seen, since, binaries = math.inf, set(), 0, 0
    for binary, time in trials:
        since, binaries = since + 1, binaries + (binary not in seen)
        seen.add(binary)
        if time < (1 - _GAIN) * best:
            best, since, binaries = time, 0, 0
    return best < math.inf and since >= (patience if 2 * binaries >= patience else 2 * patience)
