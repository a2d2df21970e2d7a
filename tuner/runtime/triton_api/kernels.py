"""Recognise Triton kernels and inspect their parameters."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import triton
from triton.runtime.jit import ConstexprFunction, JITFunction, KernelInterface

__all__ = ["KernelInterface"]


def interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


def is_kernel(value: Any) -> bool:
    return issubclass(type(value), JITFunction) or is_interpreted(value)  # `isinstance` would wake a lazy object


def is_interpreted(kernel: Any) -> bool:
    return type(kernel).__name__ == "InterpretedFunction"


def decorator_of(value: Any) -> Callable[[Any], Any] | None:
    """Return the decorator that rebuilds a jit or constexpr function from its `fn`, or None for any other value."""
    if isinstance(value, ConstexprFunction):
        return triton.constexpr_function
    if not is_kernel(value):
        return None
    given = {**vars(value), "repr": value._repr} if isinstance(value, JITFunction) else value.kwargs
    names = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline", "repr")
    decorator: Any = type(value) if is_gluon(value) else triton.jit
    return functools.partial(decorator, **{name: given[name] for name in names})


def is_gluon(kernel: Any) -> bool:
    return isinstance(kernel, JITFunction) and kernel.is_gluon()


@functools.lru_cache(maxsize=1024)
def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of a function, such as a kernel's `fn`. An interpreted kernel keeps no list of them."""
    return inspect.signature(function).parameters


def defaults_of(function: Callable[..., Any]) -> dict[str, Any]:
    return {name: param.default for name, param in parameters_of(function).items() if param.default is not param.empty}


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(param.kind is param.VAR_KEYWORD for param in parameters_of(function).values())


def named_arguments(function: Callable[..., Any], args: Sequence[Any]) -> dict[str, Any]:
    """Map positional arguments to their parameters' names. A `*args` parameter gets a tuple of the rest."""
    named: dict[str, Any] = {}
    for at, (name, param) in enumerate(parameters_of(function).items()):
        if param.kind is param.VAR_POSITIONAL:
            return named | {name: tuple(args[at:])}
        if at < len(args) and param.kind < param.KEYWORD_ONLY:
            named[name] = args[at]
    return named


def positional_arguments(function: Callable[..., Any], values: Sequence[Any]) -> list[Any]:
    """Turn the values of `named_arguments` back into positional arguments, unpacking the `*args` tuple."""
    pairs = zip(parameters_of(function).values(), values, strict=False)
    return [arg for param, value in pairs for arg in (value if param.kind is param.VAR_POSITIONAL else [value])]


@functools.lru_cache(maxsize=1024)
def constant_names(function: Callable[..., Any]) -> tuple[str, ...]:
    """Return the names of the parameters that Triton treats as compile-time constants."""
    return tuple(name for name, param in parameters_of(function).items() if "constexpr" in str(param.annotation))


def default_options(kernel: Any) -> dict[str, Any]:
    """Return the options that make a `Binary` identical to the one that `kernel[grid]` would compile."""
    debug = getattr(kernel, "debug", None) or triton.knobs.runtime.debug
    mode = triton.knobs.compilation.instrumentation_mode
    return {"enable_fp_fusion": None, "debug": debug, "instrumentation_mode": mode}
