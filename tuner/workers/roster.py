"""The workers of a run or a standing crew. They start when needed and end with it, so the next sees edited code."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tuner.errors import TuningError
from tuner.workers.helper import helper
from tuner.workers.worker import LocalWorker, Worker

TIMING_THREAD = "tuner-time"


class Roster:
    """Each worker has a thread that waits for it, so that the run deals only in futures."""

    def __init__(self, *, local: bool = False) -> None:
        self.closed, self.local = False, local
        self._workers: list[Worker | LocalWorker] = []
        self._threads: list[ThreadPoolExecutor] = []
        self._lock = threading.Lock()

    def threads(self, count: int, name: str) -> ThreadPoolExecutor:
        self._threads.append(ThreadPoolExecutor(count, name))
        return self._threads[-1]

    def start_worker(self, *, interpret: bool) -> Worker | LocalWorker:
        worker = LocalWorker() if self.local else Worker(helper(interpret))
        with self._lock:
            if not self.closed:
                self._workers = [*(each for each in self._workers if not each.stopped), worker]
                return worker
        worker.stop()
        raise TuningError("the run has ended")

    def close(self) -> None:
        with self._lock:
            self.closed = True
        for threads in self._threads:
            threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.stop()
        for threads in self._threads:
            threads.shutdown()
