"""The callable that users get for an operation."""

import inspect
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from tuner import settings
from tuner.core.family import Instance
from tuner.core.operation import Operation
from tuner.core.space import ValidInstances
from tuner.core.target import TORCH
from tuner.dispatch.cache import LaunchCache, forget_choices
from tuner.dispatch.call import tune_call
from tuner.dispatch.policy import Choice, choose
from tuner.dispatch.recording import recorder
from tuner.dispatch.records import Record
from tuner.dispatch.selection import Selection, pinned, select
from tuner.errors import ArgumentError, NotTunedError
from tuner.runtime.executable import Run, Tensors, bind
from tuner.runtime.native import native_module
from tuner.runtime.torch_api import PLAIN_TENSORS, has_storage, is_deterministic
from tuner.targets.operation.call import OperationCall, parse_call
from tuner.targets.operation.destinations import guard_destinations
from tuner.targets.operation.on_torch import run_on_torch, without_autocast
from tuner.targets.operation.target import OperationTarget
from tuner.tuning.options import SAMPLERS, TIMEOUT_SECONDS, Options
from tuner.tuning.result import Tuned

_LOW_ADDRESS = 2**32  # a tensor with no storage reports its offset as its address; real ones are rarely this low
_requires_grad = operator.attrgetter("requires_grad")

all_dispatchers: list["Dispatcher"] = []  # in this process, in order


class Dispatcher:
    """Runs an operation with the best instance known for each call.

    It takes the arguments of the problem's `from_call`, and `instance=` to force an instance.
    """

    # The same call through `torch.library`, which torch can trace and differentiate. It comes back here to launch.
    _through_library: Callable[..., Any] | None = None
    _target_type = OperationTarget

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self._settings = operation.settings
        self._target = self._target_type(operation)
        self._cache: LaunchCache[Run] = LaunchCache(operation.name)
        self._launches = self._cache.launches
        self._native_key: Callable[..., Hashable] = lambda *_: None  # until it has run on a GPU
        self._pinned: Instance | None = None
        all_dispatchers.append(self)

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
            # Dynamo cannot follow a launch by address, so the call runs between two graphs.
            return torch.compiler.disable(self.__call__)(*args, instance=instance, **kwargs)
        tensors: list[Tensor] = []
        try:
            global_settings = self._settings and self._settings()
            key = self._native_key(args, kwargs, instance, global_settings, tensors) or _key(
                args, kwargs, instance, global_settings, tensors
            )
            run = self._launches.get(key)
        except (TypeError, RuntimeError):  # unhashable, not a strided tensor, or one with no storage
            if self._through_library and torch.compiler.is_compiling():  # `torch.export`, whose tensors have no address
                return self._through_library(*args, instance=instance, **kwargs)
            key = run = None
            tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
            if not all(map(has_storage, tensors)):
                results = run_on_torch(self._target, args, kwargs, instance)
                return results[0] if len(results) == 1 else tuple(results)
        if run is None:
            run, choice = self._miss(call := parse_call(self._target, args, kwargs), instance)
            if key and call.device.is_gpu and native_module():
                self._native_key = native_module().call_key
                key = self._native_key(args, kwargs, instance, global_settings, []) or key
            self._cache.keep(key, run, choice)
        if any(map(_requires_grad, tensors)) and torch.is_grad_enabled():
            if self._through_library and kwargs.get("out") is None:
                return self._through_library(*args, instance=instance, **kwargs)
            name = self.operation.name + (" with out=" if self._through_library else "")
            outputs = _NoGradient.apply(name, run, *tensors)
        else:
            outputs = run(tensors)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def supported(self, *args: Any, **kwargs: Any) -> Sequence[Instance]:
        """Return the instances that are valid for these arguments. Nothing is compiled or launched."""
        call = parse_call(self._target, args, kwargs)
        return ValidInstances(self._target, call.problem, call.device)

    def select(self, *args: Any, **kwargs: Any) -> Selection:
        """Look these arguments up in the database again, and return the selection that the next such call runs."""
        call = parse_call(self._target, args, kwargs)
        self._launches.clear()  # any number of launches may have this problem
        self._cache.choices.pop((call.key, settings.is_exact()), None)
        return pinned(self._pinned) if self._pinned else select(self._target, call.problem, call.device)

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
        from tuner.tuning.display import console, print_winners  # a process which only dispatches needs no rich

        if self._pinned:
            raise ArgumentError(f"{self.operation.name} cannot be tuned while an instance is pinned")
        options = Options(trials=trials, seconds=seconds, seed=seed, sampler=sampler, force=force, timeout=timeout)
        try:
            tuned = tune_call(parse_call(self._target, args, kwargs), options, quiet=quiet)
        finally:
            forget_choices(self._target.name)
        if not quiet:
            print_winners(console(stderr=True), [tuned.summary()])
        return tuned

    @contextmanager
    def pin(self, instance: Instance | str) -> Iterator[None]:
        """Run this instance in every call inside the block, on any thread, as if the call had `instance=`."""
        outer, self._pinned = self._pinned, self._target.resolve(instance)
        self._launches.clear()
        try:
            yield
        finally:
            self._pinned = outer
            self._launches.clear()

    def __repr__(self) -> str:
        return f"<Dispatcher {self.operation.name}>"

    def _choice(self, call: OperationCall) -> Choice:
        return self._cache.choice((call.key, settings.is_exact()), call.location, lambda: choose(call))

    def _miss(self, call: OperationCall, forced: Instance | str | None) -> tuple[Run, Choice | None]:
        target, problem, device, choice = self._target, call.problem, call.device, None
        forced = self._pinned if forced is None else forced
        path = None if self._pinned else settings.record()
        count = path and recorder.counter(path, Record(target.name, target.key(problem)))
        if forced is None:
            try:
                choice = self._choice(call)
            except NotTunedError:
                if count:
                    count()
                raise
            instance = choice.selection.instance
        elif refusal := target.refusal(problem, instance := target.resolve(forced), device):
            raise ArgumentError(refusal)
        run: Run = bind(problem, target.plan(problem, instance, device), device, call.location, call.given)
        if instance == TORCH:
            run = without_autocast(run, call.location.type)
        if call.given:
            run = guard_destinations(run, problem, call.given)
        if call.order != tuple(range(len(call.order))):
            run = _reordered(run, call.order)
        if count:
            run = _counted(run, count)
        return run, choice


def _key(
    args: tuple[Any, ...], kwargs: dict[str, Any], instance: Any, global_settings: Any, tensors: list[Tensor]
) -> Hashable:
    """Return a call's launch cache key, with all that can change the problem, and append its tensors to `tensors`."""
    key = [instance, global_settings, is_deterministic(), *kwargs]
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            tensors.append(value)
            address = value.data_ptr() if type(value) in PLAIN_TENSORS or has_storage(value) else 0
            if address < _LOW_ADDRESS and not has_storage(value):
                raise TypeError
            key.append((value.shape, value.stride(), value.dtype, value.device, address & 15, value.is_neg()))
        else:
            key.append(tuple(value) if type(value) is list else value)
    return tuple(key)


def _reordered(run: Run, order: tuple[int, ...]) -> Run:
    return lambda tensors: run([tensors[at] for at in order])


def _counted(run: Run, count: Callable[[], None]) -> Run:
    def counting(tensors: Tensors) -> Tensors:
        count()
        return run(tensors)

    return counting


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
