"""Receives what the processes of a recorded program send, and keeps a few samples of each key."""

import selectors
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from tuner.dispatch.records import write_values
from tuner.program.messages import Definition, KernelId, Orders, Sample, Tally, Totals, listening_socket

_MOST_KEPT = 16  # samples of a key with real values, and as many with a warm-up's


class Kept(NamedTuple):
    """A sample whose values have been moved to a file."""

    sample: Sample
    file: Path | None


@dataclass
class ProcessRecord:
    totals: Totals = Totals((), None, (), None)  # noqa: RUF009
    new: list[Tally] = field(default_factory=list)  # the tallies that began after those totals


class Collector:
    """Listens in a private folder until it is closed. `samples` has each key's in the order in which they came."""

    def __init__(self, folder: Path, orders: Orders) -> None:
        self._workload, self._orders, self._listener = folder / "calls", orders, listening_socket(str(folder))
        self.processes: list[ProcessRecord] = []
        self.definitions: dict[KernelId, list[Definition]] = {}
        self.samples: dict[tuple[KernelId, str], list[Kept]] = {}
        self.error: OSError | None = None  # why the values of some samples could not be written
        self._selector, self._is_closed = selectors.DefaultSelector(), False
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._all_ended = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="tuner-collect", daemon=True)
        self._thread.start()

    def close(self, seconds: float) -> int:
        """Wait this long for the processes to end, and stop listening. Returns how many are still running."""
        self._all_ended.clear()
        self._all_ended.wait(seconds)
        self._is_closed = True
        self._thread.join(seconds)
        running = len(self._selector.get_map()) - 1
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()  # type: ignore[union-attr]
        return running

    def _serve(self) -> None:
        while not self._is_closed:
            events = self._selector.select(0.05)
            if not events and len(self._selector.get_map()) == 1:
                self._all_ended.set()
            for key, _ in events:
                self._accept() if isinstance(key.fileobj, socket.socket) else self._receive(key.fileobj, key.data)

    def _accept(self) -> None:
        connection = Connection(self._listener.accept()[0].detach())
        self.processes.append(process := ProcessRecord())
        self._selector.register(connection, selectors.EVENT_READ, process)
        with suppress(OSError):
            connection.send(self._orders)

    def _receive(self, connection: Any, process: ProcessRecord) -> None:
        try:
            message = connection.recv()
        except (OSError, EOFError):  # the process has ended, perhaps in the middle of a message
            self._selector.unregister(connection)
            return connection.close()
        match message:
            case Totals():
                process.totals, process.new = message, []
            case Tally():
                process.new.append(message)
            case Definition():
                self.definitions.setdefault(message.kernel, []).append(message)
            case Sample():
                try:
                    self._keep(message)
                except OSError as error:
                    self.error = error

    def _keep(self, sample: Sample) -> None:
        kept = self.samples.setdefault((sample.kernel, sample.key), [])
        if any(other.sample.identity == sample.identity for other in kept):
            return
        file = self._workload.parent / write_values(sample.values, self._workload) if sample.values else None
        sample.values = None
        kept.append(Kept(sample, file))
        alike = [other for other in kept if is_real(other.sample) == is_real(sample)]
        if len(alike) > _MOST_KEPT:
            chosen = spread_out(alike, _MOST_KEPT * 3 // 4)
            dropped = [other for other in alike if other not in chosen]
            kept[:] = [other for other in kept if other not in dropped]
            used = {other.file for samples in self.samples.values() for other in samples}
            for unused in {other.file for other in dropped if other.file} - used:
                unused.unlink()


def is_real(sample: Sample) -> bool:
    return not (sample.is_captured or sample.constant_integers or sample.uniform_floats)


def spread_out(kept: Sequence[Kept], count: int) -> list[Kept]:
    """Choose samples that differ: those with the least and the most work, other binaries, and some from all the run."""
    positions = range(len(kept))
    amounts = zip(*(other.sample.work for other in kept), strict=True)
    extremes = [amount.index(pick(amount)) for amount in amounts for pick in (max, min)]
    binaries = {kept[at].sample.specialisation: at for at in positions}.values()
    evenly = (step * (len(kept) - 1) // (count - 1) for step in reversed(range(count)))
    return [kept[at] for at in sorted(list(dict.fromkeys([*extremes, *binaries, *evenly]))[:count])]
