"""Run the search over a recorded space, where a trial looks up its time instead of measuring it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tuner.search.pool import Pick, Pool
from tuner.search.rounds import Search
from tuner.search.stopping import COLD_PATIENCE

CORES = 8

# The times of each family's candidates, with NaN for a failure.
Recording = Mapping[Pool, np.ndarray]


def replay(
    recording: Recording, sampler: Any, seed: int | None, *, trials: float, stops_early: bool, cores: int = CORES
) -> dict[Pick, float | None]:
    """Run a search on a recording, and return the candidates tried, in order, with their times (None if failed)."""
    tried: dict[Pick, float | None] = {}

    def look_up(picks: list[Pick], _: int) -> dict[Pick, float | None]:
        for pick in picks:
            time = float(recording[pick.pool][pick.row])
            tried[pick] = None if math.isnan(time) else time
        return {pick: tried[pick] for pick in picks}

    patience = COLD_PATIENCE if stops_early else None
    Search(list(recording), sampler, seed, trials=trials, patience=patience, cores=cores).run(look_up)
    return tried
