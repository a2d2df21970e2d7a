"""The result of tuning one problem, and its summary."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tuner.core.device import INTERPRETER
from tuner.core.family import Instance
from tuner.core.names import as_source
from tuner.errors import TuningError
from tuner.storage.records import ProblemKey, Trial, Values, Winner

_NOISY = 0.25  # a spread above this share of a time makes the time unreliable


class Comparison(NamedTuple):
    """A winner beside the incumbent, with their total times on the calls that both were timed on."""

    before_us: float
    after_us: float
    same_bits: bool | None


@dataclass(frozen=True, kw_only=True)
class Tuned:
    """The result of `.tune()`: the winner, its time and the trials."""

    instance: Instance
    trials: Sequence[Trial]  # those of the search and its finals, including what earlier runs stored
    new_trials: int  # how many instances this run's search tried
    seconds: float
    _key: ProblemKey
    _winner: Winner
    _recorded: Sequence[Trial]  # the trials that this run stored
    _default: Instance | None  # None unless it was timed beside the winner
    _comparison: Comparison | None = None
    _passed_over: Sequence[str] = ()  # why candidates that were faster than the incumbent did not replace it

    @property
    def time_us(self) -> float:
        return self._winner.time_us

    @property
    def config(self) -> Any:
        """The winner's config. For decorated code it is the user's own `triton.Config`."""
        return self.instance.user_config

    def summary(self) -> dict[str, Any]:
        """Return the result as a dict, in the form of an item of `tuner tune --json`."""
        failed = [trial for trial in self.trials if trial.reason]
        configs = describe_configs(self._winner, self.instance.values, self._default.values if self._default else None)
        return (
            summarise(self._key, self._winner)
            | configs
            | {
                "trials": sum(trial.stage == "search" for trial in self.trials),
                "new_trials": self.new_trials,
                "seconds": self.seconds,
                "failures": [
                    {"instance": trial.instance, "status": trial.status, "reason": trial.reason} for trial in failed
                ],
            }
        )

    def __repr__(self) -> str:
        return f"<Tuned {self.instance.name}, {self.time_us:.2f} us>"


Summary = dict[str, Any] | TuningError


def summary_of(outcome: Tuned | TuningError) -> Summary:
    return outcome if isinstance(outcome, TuningError) else outcome.summary()


def summarise(key: ProblemKey, winner: Winner) -> dict[str, Any]:
    rate = key.min_bytes / winner.time_us * 1e6
    return {
        "operation": key.operation,
        "problem": key.label,
        "device": key.device,
        "toolchain": key.toolchain,
        "interpreted": key.device == INTERPRETER.name,
        "instance": winner.instance,
        "time_us": winner.time_us,
        "spread_us": winner.spread_us,
        "noisy": winner.spread_us > _NOISY * winner.time_us,
        "gb_per_s": rate / 1e9,
        "gflop_per_s": key.flops / winner.time_us / 1e3,
        "share_of_ceiling": winner.ceiling_bytes_per_s and rate / winner.ceiling_bytes_per_s,
        "speedup_over_default": winner.default_us and winner.default_us / winner.time_us,
        "speedup_over_torch": winner.torch_us and winner.torch_us / winner.time_us,
    }


def describe_configs(winner: Winner, config: Values, default: Values | None) -> dict[str, Any]:
    """Return the fields of a summary that give the winner's values and the default's."""
    source = as_source(winner.instance, config, winner.default_instance)
    return {"config": config, "source": source, "default_instance": winner.default_instance, "default_config": default}
