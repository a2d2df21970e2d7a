"""Running trials: the workers compile all candidates at once, and verify and time them in order."""

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

from tuner.core.family import Instance
from tuner.runtime.executable import Resources
from tuner.tuning.task import Compiled, Task, ready
from tuner.workers.worker import Failure

_TIMING_QUEUE = 2  # enough that the GPU does not wait while a trial is stored

Timing = Future[tuple[float, bool, Resources]] | Failure


def run_trials(task: Task, instances: Sequence[Instance], deadline: float = math.inf) -> list[float | None]:
    """Each one's time, or None for a failure. Each is stored as it finishes. The list ends early at the deadline."""
    return list(_times(task, instances, deadline)) if instances else []


def _times(task: Task, instances: Sequence[Instance], deadline: float) -> Iterator[float | None]:
    set_up = task.set_up()
    compiling = [task.compile(instance) for instance in instances]
    timing: deque[tuple[Instance, Timing]] = deque()
    for instance, compiled in zip(instances, compiling, strict=True):
        is_ready = isinstance(compiled, Failure) or compiled.is_ready
        while timing and (len(timing) > _TIMING_QUEUE or not is_ready or time.monotonic() > deadline):
            yield _store(task, *timing.popleft())
        limit = deadline if task.best_us else math.inf
        if time.monotonic() > limit:
            break
        try:
            timing.append((instance, _submit(task, compiled, limit)))
        except TimeoutError:
            break
    while timing:
        yield _store(task, *timing.popleft())
    set_up.result()


def _submit(task: Task, compiled: Compiled | Failure, deadline: float) -> Timing:
    try:
        return task.timer.trial(ready(compiled, deadline).plan, task.timeout)
    except Failure as failure:
        return failure


def _store(task: Task, instance: Instance, timing: Timing) -> float | None:
    try:
        if isinstance(timing, Failure):
            raise timing
        time_us, slow, task.resources[instance] = timing.result()
    except Failure as failure:
        return task.record("search", instance, failure).time_us
    return task.record("search", instance, time_us, slow=slow).time_us
