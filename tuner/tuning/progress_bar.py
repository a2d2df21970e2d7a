"""Shows the progress of a command's searches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tuner.storage.records import Trial
from tuner.text import printable
from tuner.tuning.display import console, duration_text
from tuner.tuning.progress import SearchProgress


class ProgressBar(SearchProgress):
    """Shows a bar for each GPU's problem on a terminal, or in a log a line at the start of each problem."""

    def __init__(self, problems: int) -> None:
        self._problems = problems
        self._console = console(stderr=True)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[best]}"),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            disable=not (self._console.is_terminal or self._console.is_jupyter),
        )

    @contextmanager
    def showing(self, number: int, label: str, trials: Sequence[Trial], total: int) -> Iterator[Callable[..., None]]:
        title = printable(f"[{number}/{self._problems}] {label}")
        row = self._bar.add_task(title, total=total, best="")

        def update(trials: Sequence[Trial]) -> None:
            best = min((trial.time_us for trial in trials if trial.time_us), default=None)
            self._bar.update(row, completed=len(trials), best=f"best {duration_text(best)}" if best else "")

        update(trials)
        self._bar.start()
        if self._bar.disable:
            self._console.print(f"{title}: {len(trials)} trials stored, up to {total - len(trials)} to go")
        try:
            yield update
        finally:
            self._bar.remove_task(row)

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
