"""torch's private interfaces: for kinds of tensors, for working outside the caller's modes, and for a job's store."""

import functools
import os
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tuner.startup.sitecustomize import after_import

Function = TypeVar("Function", bound=Callable[..., Any])
Autocast = tuple[tuple[str, torch.dtype], ...]

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)

# What Inductor's generated code calls. The public forms cost a microsecond or two more each. CPU builds lack some.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
empty_on_current_device: Any = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_deterministic = torch._C._get_deterministic_algorithms

_inherited: list[Any] = []  # process groups of a parent, whose connections a child must not use


def _process_group() -> Any:
    return torch.distributed.group.WORLD if torch.distributed.is_available() else None


os.register_at_fork(after_in_child=lambda: _inherited.append(_process_group()))


def job_store() -> Any:
    """Return the key-value store of this process's distributed job, or None if there is no other rank."""
    if (group := _process_group()) is None or group in _inherited or group.size() < 2:
        return None
    return torch.distributed.distributed_c10d._get_default_store()


class DispatchMode(TorchDispatchMode):
    """A `TorchDispatchMode` whose first use does not import Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def operator_tensors(operator: Any, args: Any, kwargs: Any) -> Iterator[tuple[Tensor, bool]]:
    """Yield the tensors among the arguments of a dispatched operator, each with whether the operator writes it."""
    parameters = operator._schema.arguments
    named = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | (kwargs or {})
    for parameter in parameters:
        value = named.get(parameter.name)
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, Tensor):
                yield item, bool(parameter.alias_info and parameter.alias_info.is_write)


def module_parameters(module: torch.nn.Module) -> Iterable[Tensor | None]:
    """Return a module's own parameters, several times faster than `parameters(recurse=False)` does."""
    return module._parameters.values()


def has_storage(tensor: Tensor) -> bool:
    """Return whether a tensor's values are at its address, unlike a DTensor or a fake, batched or lazy zero tensor."""
    if type(tensor) not in PLAIN_TENSORS and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    wrapped = _functorch.is_functorch_wrapped_tensor(tensor) or _functorch.is_legacy_batchedtensor(tensor)
    return not (wrapped or tensor._is_zerotensor() or torch._is_functional_tensor(tensor))


def is_transformed() -> bool:
    """Return whether forward-mode AD or a `torch.func` transform is active."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_eager() -> bool:
    """Return whether no compiler, tracer, dispatch mode or transform is active. None of them sees direct launches."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or is_transformed()
    )


def autocast_state() -> Autocast:
    """Return the device types for which this thread has autocast on, with their dtypes."""
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind))


@contextmanager
def under_autocast(state: Autocast) -> Iterator[None]:
    with ExitStack() as stack:
        for kind, dtype in state:
            stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
        yield


def constant_in_graphs(function: Function) -> Function:
    """Mark a function as `torch.compiler.assume_constant_result` does, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@functools.cache
def accept_in_wrap_triton(kind: type, wrapped: Callable[[Any], Any]) -> None:
    """Have `torch.library.wrap_triton` return `wrapped(kernel)` for kernels of a class, however it was imported."""

    def new(wrapper: type, kernel: Any = None, *_: Any, **__: Any) -> Any:
        return wrapped(kernel) if issubclass(type(kernel), kind) else object.__new__(wrapper)

    def change(module: Any) -> None:
        module.TraceableTritonKernelWrapper.__new__ = staticmethod(new)

    after_import("torch._higher_order_ops.triton_kernel_wrap", change)


def before_profiling(action: Callable[[], None]) -> None:
    """Call `action` whenever the program is about to start torch's profiler."""
    profiler: Any = torch.autograd.profiler
    prepare = profiler._prepare_profiler

    def act_and_prepare(*args: Any, **kwargs: Any) -> Any:
        action()
        return prepare(*args, **kwargs)

    profiler._prepare_profiler = act_and_prepare


def version_of(tensor: Tensor) -> object:
    """Return a value that changes when torch writes the tensor, and on every call for an inference tensor."""
    return object() if tensor.is_inference() else tensor._version


@contextmanager
def outside_modes() -> Iterator[None]:
    """Hide the enclosed code from the caller's torch modes, transforms and autograd graph."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch._C._DisableFuncTorch(), torch.no_grad():
        yield


@contextmanager
def keeping_global_state(location: torch.device) -> Iterator[None]:
    """Reseed torch for the enclosed code, then restore the caller's random state and `cudnn.benchmark`."""
    gpus, benchmark = [location.index] * (location.type == "cuda"), torch.backends.cudnn.benchmark
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(gpus):
        seed_generators(location, random.SystemRandom().getrandbits(32))
        try:
            yield
        finally:
            torch.backends.cudnn.benchmark = benchmark
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def seed_generators(location: torch.device, seed: int) -> None:
    """Seed the global random generators of Python, NumPy and torch, on the CPU and at `location`."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if location.type == "cuda":
        torch.cuda.default_generators[location.index].manual_seed(seed)
