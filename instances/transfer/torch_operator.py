"""`transfer` as two operators: one that returns a new tensor, and one that writes into `out`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuner.instances.torch_operators import Forced, LibraryDispatcher, name_of, no_derivative
from tuner.instances.transfer.operation import OPERATION
from tuner.targets.operation.restoring import function_of, key_of

_SLOPES: dict[str, Callable[[Tensor], Tensor]] = {
    "abs": torch.sign,
    "neg": lambda x: x.new_full((), -1),
    "square": lambda x: 2 * x,
    "exp": torch.exp,
    "sigmoid": lambda x: x.sigmoid() * (-x).sigmoid(),
    "silu": lambda x: x.sigmoid() * (1 + x * (-x).sigmoid()),
    "gelu": lambda x: (1 + torch.erf(x * math.sqrt(0.5))) / 2 + x * torch.exp(-x * x / 2) / math.sqrt(2 * math.pi),
}


def _through_library(
    src: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fn: Any = None,
    instance: Forced = None,
) -> Tensor:
    name, forced = _function_name(fn), name_of(instance)
    if out is None:
        return _operator(src, out_dtype, name, forced)
    if not (torch.is_grad_enabled() and (src.requires_grad or out.requires_grad)):
        _into(src, out, out_dtype, name, forced)
        return out
    # An operator that mutates its input cannot be differentiated, so it writes to a temporary with `out`'s layout.
    return out.copy_(_Overwriting.apply(src, out, out_dtype, name, forced))


def _function_name(fn: Any) -> str | None:
    if torch.compiler.is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_name_while_tracing)
    return fn if fn is None or isinstance(fn, str) else key_of(fn)


def _name_while_tracing(context: Any) -> None:
    """Replace the traced local `fn` with its name. Dynamo lets traced code launch a kernel, but not inspect it."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.variables import ConstantVariable

    variables = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().symbolic_locals
    # Read the source before realising: afterwards, a function that Dynamo has seen before has that earlier source.
    source, variable = variables["fn"].source, variables["fn"].realize()
    function = vars(variable).get("kernel", vars(variable).get("value"))
    if callable(function):
        install_guard(source.make_guard(GuardBuilder.ID_MATCH))
        variables["fn"] = ConstantVariable.create(key_of(function))


transfer = LibraryDispatcher(OPERATION, _through_library)


@torch.library.custom_op("tuner::transfer", mutates_args=())
def _operator(src: Tensor, out_dtype: torch.dtype | None, fn: str | None, instance: str | None) -> Tensor:
    return transfer(src, out_dtype=out_dtype, fn=function_of("fn", fn), instance=instance)


@_operator.register_fake
def _(src: Tensor, out_dtype: torch.dtype | None, fn: str | None, instance: str | None) -> Tensor:
    return src.new_empty(src.shape, dtype=out_dtype or src.dtype)


@torch.library.custom_op("tuner::transfer_into", mutates_args=["out"])
def _into(src: Tensor, out: Tensor, out_dtype: torch.dtype | None, fn: str | None, instance: str | None) -> None:
    transfer(src, out=out, out_dtype=out_dtype, fn=function_of("fn", fn), instance=instance)


class _Overwriting(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, src: Tensor, out: Tensor, *options: Any) -> Tensor:
        ctx.dtype = src.dtype
        written = out.new_empty_strided(out.shape, out.stride())
        _into(src, written, *options)
        return written

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return no_derivative(dy, list(dy.shape), ctx.dtype, "transfer with out="), None, None, None, None


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    src, _, ctx.fn, _ = inputs
    ctx.dtype = src.dtype
    ctx.save_for_backward(src if ctx.fn else None)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    [src] = ctx.saved_tensors
    if ctx.fn is None:
        dx = dy
    elif ctx.fn == "relu":
        dx = dy.masked_fill(src <= 0, 0)
    elif ctx.fn in _SLOPES:
        dx = dy * _SLOPES[ctx.fn](src.to(torch.promote_types(src.dtype, torch.float32)))
    else:
        dx = no_derivative(dy, list(dy.shape), ctx.dtype, f"transfer with fn={ctx.fn.partition('@')[0]}")
    return dx.to(ctx.dtype), None, None, None


_operator.register_autograd(_backward, setup_context=_keep)
