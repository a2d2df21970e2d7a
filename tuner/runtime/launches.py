"""Convert a kernel's call to a `Launch`, and call a function with its arguments given by name."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tuner.core.plan import Buffer, Launch
from tuner.core.tensors import TensorSpec
from tuner.runtime.arguments import leaves, map_leaves
from tuner.runtime.triton_api.kernels import default_options, named_arguments, parameters_of, positional_arguments

OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


def launch_of(kernel: Any, grid: tuple[int, ...], named: Mapping[str, Any]) -> Launch:
    """Build a `Launch` from `named`, which holds both the kernel's arguments and Triton's options."""
    parameters = parameters_of(kernel.fn)
    options = {name: value for name, value in named.items() if name not in parameters or name in OPTIONS}
    args = {name: named.get(name, parameter.default) for name, parameter in parameters.items()}
    return Launch(kernel=kernel, grid=grid, args=args, options=default_options(kernel) | options)


def watched_launch(
    kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Launch, dict[str, TensorSpec], dict[str, torch.Tensor]]:
    """Return a kernel call as a `Launch` with a dummy grid, along with its specs and its tensors by name."""
    named = named_arguments(kernel.fn, args) | dict(kwargs)
    tensors = {name: value for name, value in leaves(named).items() if isinstance(value, torch.Tensor)}
    portable = map_leaves(named, lambda name, leaf: Buffer(name=name) if name in tensors else leaf)
    return launch_of(kernel, (1,), portable), {name: TensorSpec.of(tensor) for name, tensor in tensors.items()}, tensors


def call_by_name(function: Callable[..., Any], named: Mapping[str, Any]) -> Any:
    parameters = parameters_of(function).values()
    has_rest = any(param.kind is param.VAR_POSITIONAL for param in parameters)
    positional = [
        param.name
        for param in parameters
        if param.kind <= (param.VAR_POSITIONAL if has_rest else param.POSITIONAL_ONLY)
    ]
    args = positional_arguments(function, [named[name] for name in positional])
    return function(*args, **{name: value for name, value in named.items() if name not in positional})
