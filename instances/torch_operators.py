"""What the `torch.library` operators share. Each takes tensors and plain values, and hands them to its dispatcher."""

from collections.abc import Callable, Sequence
from operator import index
from typing import Any

import torch
from torch import Tensor

from tuner.core.family import Instance
from tuner.core.operation import Operation
from tuner.targets.operation.dispatcher import Dispatcher

Forced = Instance | str | None


class LibraryDispatcher(Dispatcher):
    """A dispatcher that calls `through_library` under torch.compile and autograd, and nowhere else.

    `through_library` has the operation's signature, and calls its `torch.library` operator.
    """

    def __init__(self, operation: Operation, through_library: Callable[..., Any]) -> None:
        super().__init__(operation)
        self._through_library = through_library


def name_of(instance: Forced) -> str | None:
    if not isinstance(instance, Instance):
        return instance
    # Dynamo may hold an int as a symbol, which cannot be formatted until `index` makes it concrete.
    config = {name: index(value) if type(value) is int else value for name, value in instance.config.items()}
    return Instance(family=instance.family, config=config).name


def as_list(numbers: Any) -> list[int]:
    return list(numbers) if isinstance(numbers, Sequence) else [numbers]


def detach_if_view(output: Tensor) -> Tensor:
    """Detach `output` if it is a view.

    torch's implementation may return a view of a temporary, and autograd would forbid writing to that in place.
    """
    return output.detach() if output._is_view() else output


@torch.library.custom_op("tuner::no_derivative", mutates_args=())
def no_derivative(gradient: Tensor, shape: list[int], dtype: torch.dtype, name: str) -> Tensor:
    """Stand in for a missing gradient, and raise when run.

    Tracing the backward pass still succeeds, so the forward pass alone can be compiled.
    """
    raise NotImplementedError(f"{name} has no derivative")


@no_derivative.register_fake
def _(gradient: Tensor, shape: list[int], dtype: torch.dtype, name: str) -> Tensor:
    return gradient.new_empty(shape, dtype=dtype)


def refuse_backward(operator: Any, name: str) -> None:
    """Make a backward pass through `operator` raise."""

    def keep(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.layouts = [(list(value.shape), value.dtype) if isinstance(value, Tensor) else None for value in inputs]

    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(layout and no_derivative(gradients[0], *layout, name) for layout in ctx.layouts)

    operator.register_autograd(backward, setup_context=keep)
