"""An operation as a function."""

import inspect
import operator
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from tuner import settings
from tuner.core.device import Device
from tuner.core.family import Instance
from tuner.core.operation import TORCH, Operation, Target
from tuner.core.problem import problem_key
from tuner.core.space import ValidInstances
from tuner.dispatch.recording import recorder
from tuner.dispatch.selection import Selection, Selector, configured_database
from tuner.errors import ArgumentError, NotTunedError, TuningError
from tuner.runtime.devices import running_device
from tuner.runtime.executable import Run, Tensors, bind
from tuner.settings import CACHED_CALLS
from tuner.targets.operation.call import Call, parse_call
from tuner.targets.operation.destinations import guard_destinations
from tuner.tuning.options import SAMPLERS, TIMEOUT_SECONDS, Options
from tuner.tuning.result import Tuned

MEASURED = ("tuned", "shipped")  # the sources that are no miss

_requires_grad = operator.attrgetter("requires_grad")

made: list["Dispatcher"] = []  # in this process, in order


class Dispatcher:
    """Runs an operation with the best instance known for each call.

    It takes the arguments of the problem's `from_call`, and `instance=` to force an instance.
    """

    # The same call through `torch.library`, which torch can trace and differentiate. It comes back here to launch.
    _through_library: Callable[..., Any] | None = None

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self._settings = operation.settings
        self._target = Target(operation)
        self._selector = Selector(self._target)
        self._cache: dict[Hashable, Run] = {}
        self._warmed: dict[tuple[str, Device], Selection] = {}
        # One for all of an operation's dispatchers, since tuning under it makes them all forget.
        self._miss_lock: Any = next((e._miss_lock for e in made if e.operation is operation), threading.RLock())
        settings.on_configure(self._forget)
        made.append(self)

        signature = inspect.signature(operation.problem.from_call)
        forced = inspect.Parameter("instance", inspect.Parameter.KEYWORD_ONLY, default=None)
        self.__signature__ = inspect.Signature([*signature.parameters.values(), forced])
        self.__name__, self.__doc__ = operation.name, operation.problem.from_call.__doc__

    def __call__(self, *args: Any, instance: Instance | str | None = None, **kwargs: Any) -> Any:
        if forward_ad._current_level >= 0:
            _refuse_tangents(self.operation.name, *args, *kwargs.values())
        if is_dynamo_compiling():
            if self._through_library:
                return self._through_library(*args, instance=instance, **kwargs)
            # It cannot follow a launch by address, so the call runs between two graphs.
            return torch.compiler.disable(self.__call__)(*args, instance=instance, **kwargs)
        tensors: list[Tensor] = []
        try:
            key = _key(args, kwargs, instance, tensors, self._settings)
            run = self._cache.get(key)
        except (TypeError, RuntimeError):  # unhashable, or not a strided tensor: the checks will say which
            if self._through_library and torch.compiler.is_compiling():  # `torch.export`, whose tensors have no address
                return self._through_library(*args, instance=instance, **kwargs)
            key = run = None
            tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if run is None:
            run = self._miss(key, parse_call(self.operation, args, kwargs), instance)
        if any(map(_requires_grad, tensors)) and torch.is_grad_enabled():
            if self._through_library and kwargs.get("out") is None:
                return self._through_library(*args, instance=instance, **kwargs)
            name = self.operation.name + (" with out=" if self._through_library else "")
            outputs = _NoGradient.apply(name, run, *tensors)
        else:
            outputs = run(tensors)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def supported(self, *args: Any, **kwargs: Any) -> Sequence[Instance]:
        """The instances that are valid for these arguments. Nothing is compiled or launched."""
        call = parse_call(self.operation, args, kwargs)
        return ValidInstances(self._target, call.problem, running_device(call.location))

    def select(self, *args: Any, **kwargs: Any) -> Selection:
        """What the database now says for these arguments, and so what the next such call runs."""
        call = parse_call(self.operation, args, kwargs)
        with self._miss_lock:
            self._cache.pop(_key(args, kwargs, None, [], self._settings), None)
            self._warmed.pop(_place(call), None)
            return self._select(call)

    def tune(
        self,
        *args: Any,
        trials: int | None = None,
        seconds: float | None = None,
        seed: int | None = None,
        sampler: Any = SAMPLERS[0],
        force: bool = False,
        timeout: float = TIMEOUT_SECONDS,
        quiet: bool = False,
        **kwargs: Any,
    ) -> Tuned:
        """Search for the fastest instance, store it, and use it from now on.

        Only the arguments' layouts count: tuning makes its own inputs. The options are those of
        `tuner tune`; `sampler` may also be an Optuna sampler, and `quiet` hides the bar and the table.
        """
        options = Options(trials=trials, seconds=seconds, seed=seed, sampler=sampler, force=force, timeout=timeout)
        return self._tune(parse_call(self.operation, args, kwargs), options, quiet)

    def __repr__(self) -> str:
        return f"<Dispatcher {self.operation.name}>"

    def _forget(self) -> None:
        with self._miss_lock:
            self._cache.clear()
            self._warmed.clear()

    def _select(self, call: Call) -> Selection:
        return self._selector.select(call.problem, running_device(call.location), configured_database())

    def _tune(self, call: Call, options: Options, quiet: bool) -> Tuned:
        # Imported here, so that a process which only dispatches never loads Optuna.
        from tuner.tuning.display import console, print_winners
        from tuner.tuning.run import Request, tune

        request = Request(self._target, call.problem)
        try:
            [outcome] = tune([request], [call.location], configured_database(), options, quiet=quiet)
        finally:
            for each in made:
                if each.operation is self.operation:
                    each._forget()
        if isinstance(outcome, TuningError):
            raise outcome
        if not quiet:
            print_winners(console(stderr=True), [outcome.summary()])
        return outcome

    def _miss(self, key: Hashable, call: Call, forced: Instance | str | None) -> Run:
        problem, device = call.problem, running_device(call.location)
        with self._miss_lock:
            if forced is None:
                run = self._bind_choice(call, self._choose(call))
            else:
                instance = self._target.resolve(forced)
                if refusal := self._target.refusal(problem, instance, device):
                    raise ArgumentError(refusal)
                run = self._bind(call, instance)
            if call.given:
                run = guard_destinations(run, problem, call.given)
            if call.order != tuple(range(len(call.order))):
                run = _reordered(run, call.order)
            if path := settings.record():
                run = recorder.counted(run, path, self.operation.name, problem_key(problem))
            if key is not None:
                if len(self._cache) >= CACHED_CALLS:
                    del self._cache[next(iter(self._cache))]
                self._cache[key] = run
            return run

    def _choose(self, call: Call) -> Selection:
        if self._warmed and (warmed := self._warmed.get(_place(call))):
            return warmed
        policy, selection = settings.on_miss(), self._select(call)
        if selection.source in MEASURED or running_device(call.location).backend == "cpu":
            return selection
        if policy == "error":
            raise NotTunedError(f"{self.operation.name} is not tuned for {call.problem.label}: {selection.reason}")
        if policy == "tune" and not (call.location.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            self._tune(call, Options(), quiet=True)
            return self._select(call)
        return selection

    def _warm(self, call: Call, selection: Selection) -> None:
        """Load the selection's binaries, and keep to it, though another process may change the predictions."""
        with self._miss_lock:
            self._bind_choice(call, selection)
            self._warmed[_place(call)] = selection

    def _bind(self, call: Call, instance: Instance) -> Run:
        problem, device = call.problem, running_device(call.location)
        run = bind(problem, self._target.plan(problem, instance, device), device, call.location, call.given)
        return _without_autocast(run, call.location.type) if instance == TORCH else run

    def _bind_choice(self, call: Call, selection: Selection) -> Run:
        try:
            return self._bind(call, selection.instance)
        except Exception as error:
            # No rule can tell how much shared memory a binary will need, and a guess must not fail a call.
            default = self._target.default(call.problem, running_device(call.location))
            if selection.source not in ("predicted", "shipped") or selection.instance == default:
                raise
            warnings.warn(
                f"{selection.instance} was {selection.source} but cannot run, so the default does: {error}",
                stacklevel=4,
            )
            return self._bind(call, default)


def _key(args: tuple[Any, ...], kwargs: dict[str, Any], instance: Any, tensors: list[Tensor], read: Any) -> Hashable:
    """All that can change the problem. `read` gives the global settings. The tensors are collected in the same pass."""
    key = [instance, read and read(), *kwargs]
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            tensors.append(value)
            key.append((value.shape, value.stride(), value.dtype, value.device, value.data_ptr() & 15, value.is_neg()))
        else:
            key.append(tuple(value) if type(value) is list else value)
    return tuple(key)


def _place(call: Call) -> tuple[str, Device]:
    return problem_key(call.problem), running_device(call.location)


def _reordered(run: Run, order: tuple[int, ...]) -> Run:
    return lambda tensors: run([tensors[at] for at in order])


def _without_autocast(run: Run, device_type: str) -> Run:
    """Autocast would change the dtypes in torch's implementation, and in no other instance."""

    def plain(tensors: Tensors) -> Tensors:
        if not torch.is_autocast_enabled(device_type):
            return run(tensors)
        with torch.autocast(device_type, enabled=False):
            return run(tensors)

    return plain


def _refuse_tangents(name: str, *values: Any) -> None:
    for value in values:
        if isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None:
            raise NotImplementedError(f"{name} has no forward-mode derivative")


class _NoGradient(torch.autograd.Function):
    """Makes a backward pass through an operation fail, where it would silently lose its gradients."""

    @staticmethod
    def forward(context: Any, name: str, run: Run, *tensors: Tensor) -> Tensors:
        context.operation = name
        outputs = tuple(run(tensors))
        context.mark_dirty(*(output for output in outputs if any(output is tensor for tensor in tensors)))
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError(f"{context.operation} has no derivative")
