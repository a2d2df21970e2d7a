"""What the scripts beside this one share: the device, and timing given instances side by side."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace

from tuner.errors import TuningError
from tuner.runtime.devices import default_location, tuning_device
from tuner.storage.database import Database
from tuner.tuning.options import Options
from tuner.tuning.result import Tuned
from tuner.tuning.run import tune
from tuner.tuning.task import Request
from tuner.workers.executor import local_executor

LOCATION = default_location()
DEVICE = tuning_device(LOCATION)


def tune_here(requests: Sequence[Request], database: Database, **options: object) -> list[Tuned | TuningError]:
    return tune(requests, local_executor, [LOCATION], database, Options(seed=0, **options), quiet=True)


def final_times(entries: Sequence[tuple[Request, Sequence[str]]]) -> list[list[float | None]]:
    """For each problem, the times of up to four named instances in one final. None for one that fails."""
    with tempfile.TemporaryDirectory() as folder:
        requests = [replace(request, recheck=list(dict.fromkeys(names))) for request, names in entries]
        outcomes = tune_here(requests, Database(f"{folder}/final.db"))
    times = ({trial.instance: trial.time_us for trial in getattr(each, "trials", ())} for each in outcomes)
    return [[own.get(name) for name in names] for own, (_, names) in zip(times, entries, strict=True)]
