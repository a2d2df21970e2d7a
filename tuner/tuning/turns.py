"""What a tuning in the background keeps between its turns. A turn is the part of it that one call waits for."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tuner.storage.records import Trial

if TYPE_CHECKING:
    from tuner.measure.consensus import Consensus

_TURN_SECONDS = 0.4  # after this long, a turn ends as soon as its vote or its trial does


@dataclass(frozen=True)
class Progress:
    """What a turn has found and has not stored. It holds only on a call with the same shapes and integers."""

    call: object  # describes that call's shapes, integers and constexprs
    sample: Sequence[str]
    consensus: "Consensus | None"
    findings: Any  # what `Inputs.findings` has returned in the timing worker
    is_disputed: bool  # a config has disagreed with the consensus on a later call, so the sample must vote again


@dataclass
class Turns:
    """The state of one key's tuning in the background, and the clock of its present turn."""

    compiled: dict[str, None] = field(default_factory=dict)  # the candidates whose compiles it has waited for
    recorded: list[Trial] = field(default_factory=list)
    seconds: float = 0
    progress: Progress | None = None
    has_time_limit: bool = True  # False once two calls have differed, since each short turn would then start again
    has_loaded: bool = False  # the timing worker has run the first sample
    _started: float = 0
    _limit: float | None = None

    def begin(self) -> None:
        self._started, self._limit = time.monotonic(), None if self.progress else _TURN_SECONDS

    def is_over(self, share: float = 1) -> bool:
        """Return whether the turn has had this share of its time.

        A resumed turn lasts at least twice as long as it took to get here first, so resuming is at most half of it.
        """
        elapsed = time.monotonic() - self._started
        if self._limit is None:
            self._limit = max(_TURN_SECONDS, 2 * elapsed)
        return self.has_time_limit and elapsed >= share * self._limit
