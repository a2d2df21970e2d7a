"""A decorated kernel as an operation, with one family whose instances are its configs."""

import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton

from tuner.core.device import INTERPRETER, Device
from tuner.core.family import Config, Rule
from tuner.core.fingerprint import fingerprint, outline, shallow_fingerprint
from tuner.core.listed import ListedFamily, listed_name
from tuner.core.operation import Operation, Target
from tuner.dispatch.selection import Selector
from tuner.errors import ArgumentError
from tuner.measure.judge import Checks
from tuner.measure.replica import HookedPlan, Setup
from tuner.runtime.devices import current_location, running_device
from tuner.runtime.triton_api import Autotuner, Heuristics, given_benchmark, is_interpreted, is_kernel, pruned_configs
from tuner.targets.kernel.call import Call, CallProblem
from tuner.targets.kernel.configs import Namer, refuse_too_many

FAMILY = "config"


class Kernel:
    """`autotuner` is Triton's own. It never runs: it holds the arguments that both decorators have, and prunes."""

    def __init__(
        self,
        autotuner: Autotuner,
        *,
        reference: Any,
        tolerance: float | None,
        verify: bool,
        trials: int | None,
        timeout: float,
    ) -> None:
        self.autotuner, self.trials, self.timeout = autotuner, trials, timeout
        self.asked = {"reference": reference, "tolerance": tolerance, "verify": verify}
        self.jit = autotuner.fn
        self.heuristics: list[tuple[str, Any]] = []
        while type(self.jit) is Heuristics:
            self.jit, self.heuristics = self.jit.fn, [*self.heuristics, *self.jit.values.items()]
        if not is_kernel(self.jit):
            found = type(self.jit).__name__
            raise ArgumentError(f"autotune: expected @triton.jit or @triton.heuristics below it, got a {found}")
        self.name = f"{self.jit.fn.__module__}.{self.jit.fn.__qualname__}".replace(".<locals>", "")
        self.tried: dict[str, None] = {}  # by this process, on any problem
        self.lock = threading.RLock()  # held while a config is chosen
        self.said: set[str] = set()
        self._namer = Namer()
        self._settings: dict[str, Config] = {}

    def place(self) -> tuple[Device, torch.device]:
        """Triton launches on the current GPU, wherever the tensors are."""
        if is_interpreted(self.jit):
            return INTERPRETER, torch.device("cpu")
        location = current_location()
        return running_device(location), location

    def call(self, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        return Call(self.jit, self.heuristics, grid, args, kwargs)

    def key_values(self, call: Call) -> dict[str, Any]:
        values = {name: call.arguments.get(name) for name in self.autotuner.keys}
        shapes = {name: tuple(value.shape) for name, value in values.items() if isinstance(value, torch.Tensor)}
        return {f"key_{name}": self._namer.plain(value) for name, value in (values | shapes).items()}

    def pruned(self, call: Call) -> list[triton.Config]:
        if len(self.autotuner.configs) == 1:
            return list(self.autotuner.configs)
        return pruned_configs(self.autotuner, call.grid, call.args, call.kwargs)

    def problem(self, call: Call, configs: list[triton.Config]) -> CallProblem:
        """From now on `target` has these configs, even those that pruning has made itself."""
        refuse_too_many(configs)
        settings = list(map(self._namer.settings, configs))
        names = [listed_name(FAMILY, each) for each in settings]
        if not self._settings.keys() >= set(names):
            everything = settings + list(map(self._namer.settings, self.autotuner.configs))
            self._settings = self._settings | {listed_name(FAMILY, each): each for each in everything}
            self.target: Target = _KernelTarget(self._operation(), self.fingerprint)
            self.selector = Selector(self.target)
        candidates = dict(zip(names, configs, strict=True))
        return self._problem(tensors=call.tensor_kinds(), call=call, candidates=candidates, **self.key_values(call))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of all that a trial's verdict rests on, but not of the configs: a longer list keeps the trials."""
        return fingerprint(self.jit, shallow_fingerprint(self.heuristics, self.asked, list(vars(self.setup).values())))

    @property
    def setup(self) -> Setup:
        """A hook of the user's takes the place of `reset_to_zero`. Copies make `restore_value` needless."""
        own = self.autotuner
        return Setup(
            pre_hook=own.pre_hook if own.user_defined_pre_hook else None,
            post_hook=own.post_hook if own.user_defined_post_hook else None,
            reset_to_zero=() if own.user_defined_pre_hook else own.reset_to_zero,
        )

    @functools.cached_property
    def checks(self) -> Checks:
        code = outline(self.jit)
        return Checks(**self.asked, multiplies="attr='dot" in code, loops="While(" in code)

    @property
    def do_bench(self) -> Any:
        return given_benchmark(self.autotuner)

    @functools.cached_property
    def _problem(self) -> type[CallProblem]:
        return CallProblem.with_key(self.autotuner.keys)

    def _operation(self) -> Operation:
        settings = self._settings
        family = ListedFamily.of(
            FAMILY,
            settings.values(),
            rules=[Rule(name="pruned", check=_is_candidate)],
            default=lambda problem, device: settings[next(iter(problem.candidates))],
            plan=_plan,
        )
        return Operation(name=self.name, problem=self._problem, reference=self.asked["reference"], families=[family])


class _KernelTarget(Target):
    def __init__(self, operation: Operation, fingerprint: str) -> None:
        self.operation, self.families = operation, {FAMILY: operation.families[0]}
        self.fingerprints = {FAMILY: fingerprint}


def _is_candidate(problem: CallProblem, config: Config, device: Device) -> str | None:
    return None if listed_name(FAMILY, config) in problem.candidates else "configs: it is not among this call's"


def _plan(problem: CallProblem, config: Config, device: Device) -> HookedPlan:
    return problem.call.plan(problem.candidates[listed_name(FAMILY, config)])
