"""Under `torch.compile`: the config is chosen while the graph is traced, and Inductor is shown no other."""

import functools
import json
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import triton

from tuner.core.problem import problem_key
from tuner.dispatch.selection import configured_database
from tuner.errors import ArgumentError
from tuner.runtime.arguments import map_leaves
from tuner.runtime.triton_api import is_interpreted, triton_autotune
from tuner.targets.kernel.call import Call
from tuner.targets.kernel.choosing import choose
from tuner.targets.kernel.kernel import Kernel

_UNKNOWN_LENGTH = 4096  # stands for one that depends on data

_latest = threading.local()


class Pins:
    """For each config that a graph uses, an attribute with a `triton.autotune` of that config alone."""

    def __init__(self, kernel: Kernel, owner: Any) -> None:
        self.kernel, self._owner = kernel, owner

    def pin(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
        """The attribute for a call with fake tensors and symbolic numbers, or None if no graph can hold it."""
        kernel = self.kernel
        if is_interpreted(kernel.jit) or any(config.pre_hook for config in kernel.autotuner.configs):
            return None
        traced = kernel.call(None, args, kwargs)
        with kernel.lock, torch.utils._python_dispatch._disable_current_modes():
            example = map_leaves(traced.given, lambda _, leaf: _example(leaf))
            call = kernel.call(None, list(example.values())[: len(args)], {name: example[name] for name in kwargs})
            config = self._owner.best_config = choose(kernel, call).config
            if len(kernel.autotuner.configs) > 1:
                _guard(kernel, traced, call, config)
        name = f"config_{id(config)}"
        if not hasattr(self, name):
            setattr(self, name, triton_autotune([config], [])(kernel.autotuner.fn))
        return name


class Traceable:
    """The kernel inside a `torch.library.triton_op`, which is traced by running it."""

    def __init__(self, pins: Pins, wrap_triton: Callable[[Any], Any]) -> None:
        self._pins, self._wrap_triton = pins, wrap_triton

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        def launch(*args: Any, **kwargs: Any) -> Any:
            if (name := self._pins.pin(args, kwargs)) is None:
                raise ArgumentError(f"wrap_triton: no graph can hold {self._pins.kernel.name}, for its configs' hooks")
            return self._wrap_triton(getattr(self._pins, name))[grid](*args, **kwargs)

        return launch


def traced_launch(pins: Pins, eager: Callable[..., Any], grid: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo traces this. `comptime` runs its function at once, with what Dynamo knows of the arguments."""
    from torch._dynamo.comptime import comptime

    comptime(_pin)
    if (name := _pinned()) is None:
        return torch.compiler.disable(eager)(grid, *args, **kwargs)
    return getattr(pins, name)[grid](*args, **kwargs)


def _pin(context: Any) -> None:
    pins, args, kwargs = (
        context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
        for name in ("pins", "args", "kwargs")
    )
    named = {key.vt.as_python_constant(): _value(each) for key, each in kwargs.items.items()}
    _latest.name = pins.value.pin(_value(args), named)


def _pinned() -> str | None:
    return _latest.name


# What `torch.compiler.assume_constant_result` does, without its import of Dynamo.
_pinned._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _value(variable: Any) -> Any:
    """A fake tensor, a symbolic number or a constant, for one of Dynamo's variables."""
    variable = variable.realize()
    if variable.is_python_constant():
        return variable.as_python_constant()
    if type(variable).__name__.startswith("TMADescriptor"):
        return SimpleNamespace(base=_value(variable.tensor), block_shape=_value(variable.block_shape))
    if isinstance(vars(variable).get("items"), list):
        return tuple(map(_value, variable.items))
    if variable.is_proxy():
        return variable.as_proxy().node.meta["example_value"]
    return vars(variable).get("value", vars(variable).get("kernel"))


def _example(value: Any) -> Any:
    """As in the call that is being traced. Reading it puts no guard on the graph."""
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return _UNKNOWN_LENGTH if value.node.hint is None else value.node.hint
    if not isinstance(value, torch.Tensor):
        return value
    shape, strides = ([_example(each) for each in part] for part in (value.shape, value.stride()))
    storage = torch.empty(0, dtype=value.dtype, device="meta")
    return storage.as_strided(shape, strides, _example(value.storage_offset()))


def _guard(kernel: Kernel, traced: Call, example: Call, config: triton.Config) -> None:
    """Lengths stay dynamic, but the graph is traced again for a key that has another winner or is pruned otherwise."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    values = {f"key_{name}": traced.arguments.get(name) for name in kernel.autotuner.keys}
    symbols = {name: value for name, value in values.items() if isinstance(value, torch.SymInt)}
    if not symbols:
        return
    if prune := kernel.autotuner.early_config_prune:
        positional = dict(zip(kernel.autotuner.arg_names, traced.args, strict=False))
        prune(kernel.autotuner.configs, positional, **traced.kwargs)
    problem = kernel.problem(example, [config])
    own, device = json.loads(problem_key(problem)), kernel.place()[0]
    for subject, winner in configured_database().winners():
        if (subject.operation, subject.device, winner.fingerprint) == (kernel.name, device.name, kernel.fingerprint):
            other = json.loads(subject.problem)
            alike = other | {name: own[name] for name in symbols} == own and other.keys() == own.keys()
            if alike and winner.instance not in problem.candidates:
                guard_or_false(functools.reduce(operator.and_, [each == other[name] for name, each in symbols.items()]))
