"""What a run tells of its searches. A quiet run shows nothing, and so does not import rich."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tuner.storage.records import Trial


class SearchProgress:
    @contextmanager
    def showing(self, number: int, label: str, trials: Sequence[Trial], total: int) -> Iterator[Callable[..., None]]:
        """Note that a problem is being searched. Yields a function to call with its trials so far."""
        yield lambda trials: None

    def close(self) -> None:
        """End the display."""
