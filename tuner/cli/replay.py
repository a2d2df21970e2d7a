"""`tuner replay`: run the search over recorded timings. It needs neither torch nor a database."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from tuner.cli.spaces import FAMILY, read_space
from tuner.errors import ArgumentError, TuningError
from tuner.search.pool import Pick
from tuner.search.replay import replay
from tuner.tuning.options import Options


def run_replay(arguments: Namespace) -> None:
    if not arguments.space:
        raise ArgumentError("replay takes a recorded space, SPACE.csv")
    options = Options(trials=arguments.trials, seed=arguments.seed, sampler=arguments.sampler)
    recording = read_space(Path(arguments.space), arguments.run_time)
    limit = options.trial_limit(on_gpu=True)
    tried = replay(recording, options.sampler, options.seed, trials=limit, stops_early=options.stops_early)
    times = {pick: time for pick, time in tried.items() if time}
    best = min(times, key=times.__getitem__, default=None)
    if arguments.json:
        print(json.dumps({"tried": list(map(_config, tried)), "best": best and _config(best)}))
    if best is None:
        raise TuningError(f"{arguments.space}: all {len(tried):,} configs that were tried are recorded as failures")
    if not arguments.json:
        optimum = np.nanmin(np.concatenate(list(recording.values())))
        size, compiles = sum(map(len, recording)), len({pick.binary for pick in tried})
        failures = len(tried) - len(times)
        print(f"tried {len(tried):,} of {size:,} configs, with {compiles:,} compiles and {failures:,} failures")
        print("best:", ",".join(f"{name}={value}" for name, value in _config(best).items()))
        print(f"{times[best]:g} ms at trial {list(tried).index(best) + 1}, {optimum / times[best]:.1%} of the optimum")


def _config(pick: Pick) -> dict[str, Any]:
    return ({FAMILY: pick.pool.family} if pick.pool.family else {}) | pick.config
