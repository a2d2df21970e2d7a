"""One call of a user's kernel: its key, and what each config would launch."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import triton

from tuner.core.plan import Buffer, Launch
from tuner.core.problem import Problem
from tuner.core.tensors import WIDEST_ACCESS, TensorSpec, dtype_name
from tuner.errors import ArgumentError
from tuner.measure.replica import HookedPlan
from tuner.runtime.arguments import is_holder, leaves, map_leaves
from tuner.runtime.triton_api import own_options, parameters_of
from tuner.targets.kernel.configs import OPTIONS

Heuristics = Sequence[tuple[str, Callable[[dict[str, Any]], Any]]]


def layout(strides: tuple[int, ...]) -> str:
    """The order of the dims in memory, and whether the innermost has gaps. No length has a say in it."""
    dims = [dim for dim, stride in enumerate(strides) if stride]
    order = sorted(dims, key=lambda dim: -strides[dim])
    text = "" if order == dims else f" order {','.join(map(str, order))}"
    return text + " strided" * (min(filter(None, strides), default=1) > 1)


class Call:
    """`grid` is None while the call is traced. The tensors are then on the meta device."""

    def __init__(
        self, jit: Any, heuristics: Heuristics, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._jit, self._heuristics, self.grid, self.args, self.kwargs = jit, heuristics, grid, args, kwargs
        self._parameters = parameters_of(jit.fn)
        self.given = dict(zip(self._parameters, args, strict=False), **kwargs)
        self.arguments = self._bound(self.given)
        self.tensors = {name: each for name, each in leaves(self.arguments).items() if isinstance(each, torch.Tensor)}

    def release(self) -> None:
        """Let go of the caller's tensors, which a cycle among a search's objects would keep until it is collected."""
        vars(self).clear()

    def tensor_kinds(self) -> tuple[str, ...]:
        """What the tensors add to the key: each one's dtype, layout and alignment."""
        kinds = []
        for name, tensor in self.tensors.items():
            holder = self.arguments[name] if is_holder(self.arguments.get(name)) else tensor
            dtype = getattr(holder, "dtype", tensor.dtype)
            aligned = " unaligned" * bool(tensor.data_ptr() % WIDEST_ACCESS)
            kinds.append(f"{name} {dtype_name(dtype)}{layout(tensor.stride())}{aligned}")
        return tuple(kinds)

    def portable(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """With a `Buffer` for each of the call's tensors."""
        return map_leaves(arguments, lambda name, leaf: Buffer(name=name) if name in self.tensors else leaf)

    def plan(self, config: triton.Config) -> HookedPlan:
        """Heuristics and the grid see the caller's arguments, as in Triton. They only read them."""
        named = map_leaves(self.given, lambda _, leaf: leaf) | config.all_kwargs()
        if config.pre_hook and any(map(is_holder, named.values())):
            named = self._after_hook(config.pre_hook, named)
        for name, heuristic in self._heuristics:
            named[name] = heuristic(named | {"grid": self.grid, "warmup": False})
        arguments = self._bound(named)
        if missing := [name for name in self._parameters if name not in arguments]:
            raise TypeError(f"{self._jit.fn.__name__}() needs a value for {', '.join(missing)}")
        grid = self.grid(dict(arguments)) if callable(self.grid) else self.grid or (1,)
        options = {name: each for name, each in named.items() if name not in arguments or name in OPTIONS}
        launch = Launch(
            kernel=self._jit,
            grid=tuple(map(operator.index, grid)),
            args=self.portable(arguments),
            options=own_options(self._jit) | options,
        )
        return HookedPlan(launches=[launch], hook=config.pre_hook)

    def refuse_conflicts(self, configs: Sequence[triton.Config]) -> None:
        if conflicts := {name for config in configs for name in config.all_kwargs()} & self.given.keys():
            raise ArgumentError(f"{', '.join(sorted(conflicts))}: given by the call, and by the configs too")

    def _after_hook(self, hook: Callable[..., Any], named: dict[str, Any]) -> dict[str, Any]:
        """A hook may set a descriptor's block, which decides the binary. It gets tensors that hold no memory."""
        hollow = map_leaves(named, lambda name, leaf: _hollow(leaf) if name in self.tensors else leaf)
        hook(dict(hollow))
        return map_leaves(hollow, lambda name, leaf: self.tensors.get(name, leaf))

    def _bound(self, named: Mapping[str, Any]) -> dict[str, Any]:
        values = {name: named.get(name, each.default) for name, each in self._parameters.items()}
        return {name: value for name, value in values.items() if value is not inspect.Parameter.empty}


def _hollow(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


@dataclass(frozen=True, kw_only=True)
class CallProblem(Problem):
    """Each kernel has a subclass, with a field `key_NAME` for each name in its key."""

    tensors: tuple[str, ...]
    call: Call = field(compare=False)
    candidates: Mapping[str, triton.Config] = field(compare=False)  # those that pruning has left, by name

    @staticmethod
    def with_key(names: Sequence[str]) -> type["CallProblem"]:
        fields = [(f"key_{name}", Any, None) for name in dict.fromkeys(names)]
        return dataclasses.make_dataclass("CallProblem", fields, bases=(CallProblem,), frozen=True, kw_only=True)

    @functools.cached_property
    def inputs(self) -> dict[str, TensorSpec]:
        """Their lengths are no part of the key, but they tell which other calls are like this one."""
        specs = {name: TensorSpec.of(tensor) for name, tensor in self.call.tensors.items()}
        return specs or {"none": TensorSpec.dense((0,), torch.uint8)}

    @property
    def outputs(self) -> dict[str, TensorSpec]:
        return {}

    @property
    def flops(self) -> int:
        return 0

    @property
    def label(self) -> str:
        keys = [f"{name[4:]}={value}" for name, value in vars(self).items() if name.startswith("key_")]
        words = [word for kind in self.tensors for word in kind.split(" ", 1)[1:]]
        return " ".join([*keys, "/".join(dict.fromkeys(words))]).strip()
