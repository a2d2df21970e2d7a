"""The live arguments of one call of a user's kernel or function, and what a config makes of them."""

import inspect
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton

from tuner.core.plan import Buffer
from tuner.core.tensors import WIDEST_ACCESS, dtype_name, is_small_index, layout
from tuner.errors import ConflictError
from tuner.runtime.arguments import is_tensor_wrapper, leaves, map_leaves
from tuner.runtime.torch_api import Autocast
from tuner.runtime.triton_api.kernels import named_arguments, parameters_of

Heuristics = Sequence[tuple[str, Callable[[dict[str, Any]], Any]]]

_DIRECT = re.compile(r"\w+(\[\d+\])*")


class Arguments:
    """The arguments of one call. While the call is traced, `grid` is None and the tensors are on the meta device."""

    autocast: Autocast = ()  # it changes what a function does, and nothing of a kernel

    def __init__(
        self, function: Any, heuristics: Heuristics, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self.function, self._heuristics, self.grid, self.args, self.kwargs = function, heuristics, grid, args, kwargs
        self._parameters = parameters_of(function)
        self.given = named_arguments(function, args) | dict(kwargs)
        self.arguments = self.bound(self.given)
        self.tensors = {name: leaf for name, leaf in leaves(self.arguments).items() if self._is_copied(leaf)}

    def _is_copied(self, leaf: Any) -> bool:
        return isinstance(leaf, torch.Tensor)

    def values(self, config: triton.Config) -> dict[str, Any]:
        """Return the keyword arguments that a config adds to the call."""
        return config.all_kwargs()

    @property
    def is_on_host(self) -> bool:
        """Whether no GPU has a part in the call."""
        return False

    def tensor_kinds(self) -> tuple[str, ...]:
        """Return the tensors' dtypes, layouts and alignments for the key, skipping tensors in objects and dicts."""
        kinds = []
        for name, tensor in self.tensors.items():
            if not _DIRECT.fullmatch(name):
                continue
            wrapper = self.arguments[name] if is_tensor_wrapper(self.arguments.get(name)) else tensor
            dtype = getattr(wrapper, "dtype", tensor.dtype)
            aligned = " unaligned" * bool(tensor.data_ptr() % WIDEST_ACCESS and not is_small_index(tensor))
            kinds.append(f"{name} {dtype_name(dtype)}{layout(tensor.stride())}{aligned}")
        return tuple(kinds)

    def portable(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return `arguments` with a `Buffer` in place of each of the call's tensors."""
        return map_leaves(arguments, lambda name, leaf: Buffer(name=name) if name in self.tensors else leaf)

    def named(self, config: triton.Config, view: Callable[[dict[str, Any]], Any] = dict) -> dict[str, Any]:
        """Return all arguments of a config's launch, by name.

        As in Triton, heuristics read the caller's arguments. They get them wrapped in `view`.
        """
        named = self.given | self.values(config)
        if config.pre_hook and any(map(is_tensor_wrapper, named.values())):
            named = self._after_hook(config.pre_hook, named)
        for name, heuristic in self._heuristics:
            named[name] = heuristic(view(named | {"grid": self.grid, "warmup": False}))
        return named

    def launch(self, config: triton.Config) -> tuple[tuple[int, ...], dict[str, Any]]:
        """Return a config's grid, and the arguments and options that it and the heuristics add or change."""
        named = self.named(config)
        arguments = self.bound(named)
        if missing := [name for name in self._parameters if name not in arguments]:
            raise TypeError(f"{self.function.__name__}() needs a value for {', '.join(missing)}")
        grid = self.grid(arguments) if callable(self.grid) else self.grid or (1,)
        changed = {
            name: value
            for name, value in named.items()
            if name not in self.arguments or value is not self.arguments[name]
        }
        return tuple(map(operator.index, grid)), self.portable(changed)

    def refuse_conflicts(self, configs: Sequence[triton.Config]) -> None:
        if conflicts := {name for config in configs for name in self.values(config)} & self.given.keys():
            raise ConflictError(f"{', '.join(sorted(conflicts))}: given by the call, and by the configs too")

    def _after_hook(self, hook: Callable[..., Any], named: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments after a hook has run on meta tensors.

        A hook may set a descriptor's block shape, which decides the binary.
        """
        empty = map_leaves(named, lambda name, leaf: _on_meta(leaf) if name in self.tensors else leaf)
        hook(dict(empty))
        return map_leaves(empty, lambda name, leaf: self.tensors.get(name, leaf))

    def bound(self, named: Mapping[str, Any]) -> dict[str, Any]:
        """Return the value of each parameter, from `named` or its default. Leave out those that have neither."""
        values = {name: named.get(name, parameter.default) for name, parameter in self._parameters.items()}
        return {name: value for name, value in values.items() if value is not inspect.Parameter.empty}


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
