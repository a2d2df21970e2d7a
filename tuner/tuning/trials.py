"""Runs trials: the workers compile all candidates at once, and verify and time each when it is ready."""

import math
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future

from tuner.core.family import Instance
from tuner.runtime.executable import Resources
from tuner.storage.records import Trial
from tuner.tuning.pausing import pause_for_compiles, pause_if_late
from tuner.tuning.task import Compiled, Task, first_compiled, ready, wait_for_a_binary
from tuner.workers.worker import Failure

_TIMING_QUEUE = 2  # enough that the GPU does not wait while a trial is stored

Timing = Future[tuple[float, bool, Resources]] | Failure


class Trials:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._compiling: dict[Instance, Compiled | Failure] = {}

    def run(self, instances: Sequence[Instance], deadline: float = math.inf, left: int = 0) -> dict[Instance, Trial]:
        """Run trials of these instances, store each as it ends, and return those that ended.

        Up to `left` instances may still be compiling on return, and the next call goes on with them. Once any trial
        has a time, none starts after the deadline.
        """
        task, ended = self._task, {}
        if not instances and not self._compiling:
            return {}
        set_up = task.set_up()
        self._compiling |= {instance: task.compile(instance) for instance in instances}
        pause_for_compiles(task, self._compiling)
        queued = 0 if task.turns else _TIMING_QUEUE  # a turn must be able to end after any trial
        timing: deque[tuple[Instance, Timing]] = deque()
        while self._compiling or timing:
            seconds = deadline - time.monotonic() if task.best_us else math.inf
            instance = first_compiled(self._compiling)
            if instance is not None and seconds > 0 and len(timing) <= queued:
                timing.append((instance, self._submit(self._compiling.pop(instance))))
            elif timing:
                ended[timing[0][0]] = self._store(*timing[0])
                timing.popleft()
                pause_if_late(task)
            elif seconds <= 0 or len(self._compiling) <= left:
                break
            else:
                wait_for_a_binary(self._compiling.values(), min(seconds, 1))
        set_up.result()
        return ended

    def _submit(self, compiled: Compiled | Failure) -> Timing:
        try:
            return self._task.timer.trial(ready(compiled).plan, self._task.timeout)
        except Failure as failure:
            return failure

    def _store(self, instance: Instance, timing: Timing) -> Trial:
        task = self._task
        try:
            if isinstance(timing, Failure):
                raise timing
            time_us, slow, task.resources[instance] = timing.result()
        except Failure as failure:
            return task.record("search", instance, failure)
        return task.record("search", instance, time_us, slow=slow)


def run_trials(task: Task, instances: Sequence[Instance]) -> dict[Instance, Trial]:
    return Trials(task).run(instances)
