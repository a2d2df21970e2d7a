"""From a kernel's live arguments to one of its configs."""

from dataclasses import dataclass, replace

import triton

from tuner.core.family import Instance
from tuner.dispatch import policy
from tuner.dispatch.policy import Choice
from tuner.dispatch.selection import Selection, configured_database, select
from tuner.errors import ArgumentError
from tuner.forks import ProcessLock
from tuner.targets.kernel.arguments import Arguments
from tuner.targets.kernel.call import KernelCall
from tuner.targets.kernel.target import FAMILY, KernelTarget
from tuner.tuning.options import Options
from tuner.tuning.result import Tuned


@dataclass(frozen=True, kw_only=True)
class ConfigSelection(Selection):
    """What a decorated kernel's `.select()` returns."""

    config: triton.Config


@dataclass(frozen=True, kw_only=True, repr=False)
class TunedConfig(Tuned):
    """What a decorated kernel's `.tune()` returns."""

    config: triton.Config


class ConfigChooser:
    """The shared `select`, miss policy and `tune`, with their instances turned back into the user's configs."""

    def __init__(self, target: KernelTarget, options: Options) -> None:
        self.target, self._options = target, options
        self._lock = ProcessLock()  # a call's pruning may add to the target's configs

    def select(self, arguments: Arguments) -> ConfigSelection:
        with self._lock:
            if only := self._only_choice(configs := self._pruned(arguments)):
                return only
            call = KernelCall(self.target, arguments, configs, self._options)
            return self._with_config(select(call.target, call.problem, call.device, configured_database()))

    def choose(self, arguments: Arguments) -> Choice:
        with self._lock:
            if only := self._only_choice(configs := self._pruned(arguments)):
                return Choice(only)
            choice = policy.choose(KernelCall(self.target, arguments, configs, self._options))
            if choice.selection.stale and not choice.provisional:
                self.target.warn(f"a stale winner runs, until it is tuned again: {choice.selection.reason}", "stale")
            return choice._replace(selection=self._with_config(choice.selection))

    def tune(self, arguments: Arguments, trials: int | None, force: bool) -> TunedConfig:
        options = replace(self._options, trials=self._options.trials if trials is None else trials, force=force)
        with self._lock:
            call = KernelCall(self.target, arguments, self._pruned(arguments), options)
            if not call.can_be_tuned():
                raise ArgumentError("grid: expected one that launches at least one program")
            tuned = policy.tune(call, options)
            return TunedConfig(**vars(tuned), config=self.target.configs[tuned.instance.name])

    def _pruned(self, arguments: Arguments) -> list[triton.Config]:
        configs = self.target.pruned(arguments)
        arguments.refuse_conflicts(configs)
        return configs

    def _only_choice(self, configs: list[triton.Config]) -> ConfigSelection | None:
        if self.target.place()[0].backend == "cpu":
            reason = "there is no GPU, and TRITON_INTERPRET is not set"
        elif len(configs) == 1 and not self.target.has_reference:
            reason = "it is the only config"
        else:
            return None
        instance = Instance(family=FAMILY, config=configs[0].all_kwargs())
        return ConfigSelection(instance=instance, config=configs[0], source="default", stale=False, reason=reason)

    def _with_config(self, selection: Selection) -> ConfigSelection:
        return ConfigSelection(**vars(selection), config=self.target.configs[selection.instance.name])


def config_of(choice: Choice) -> triton.Config:
    assert isinstance(choice.selection, ConfigSelection)
    return choice.selection.config
