"""Computes the launch cache key of a decorated function's call."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import is_dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch

from tuner.runtime.torch_api import autocast_state, current_device, is_any_autocast_enabled, module_parameters
from tuner.runtime.triton_api.kernels import parameters_of
from tuner.targets.decorated.keys import Key
from tuner.targets.decorated.kinds import UNSET, TileClasses, argument_kind, exact, generated_describer, is_flag

# A loop over the arguments would cost too much, so each function's describer has one of these per parameter.
_TENSOR = "({0}.dtype, {0}.get_device(), not {0}.data_ptr() & 15, _t_layouts[{0}.stride()]{1})"
_KIND = f"({_TENSOR} if _t_type({{0}}) in _t_tensors else {{2}}({{0}}))"
_MOST_ITEMS = 64  # of a dict, since each call pays for them


def describer(function: Any, key: Key, configured: Collection[str], classes: TileClasses) -> Callable[..., Hashable]:
    """Generate a function from a call's arguments to its launch cache key.

    The key holds the values of `key`, the tensors' kinds, the classes of the lengths, the flags, and which of the
    `configured` parameters the call gives.
    """
    parameters, keys = parameters_of(function), () if callable(key) else key
    header, named, defaults = [], [], {}
    parts = ["_t_device()", "_t_deterministic()", "_t_any_autocast() and _t_autocast()"]
    for name, parameter in parameters.items():
        defaults[name] = UNSET if parameter.default is parameter.empty or name in configured else parameter.default
        if parameter.kind is parameter.VAR_KEYWORD:
            header.append(f"**{name}")
            parts += [
                f"*{name}",
                f"*map(_t_other, {name}.values())",
                *(f"_t_exact({name}.get({k!r}))" for k in keys if k not in parameters),
            ]
            named.append(f"**{name}")
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and not any(part.startswith("*") for part in header):
            header.append("*")
        header.append(f"*{name}" if parameter.kind is parameter.VAR_POSITIONAL else f"{name}=_t_defaults[{name!r}]")
        named.append(f"{name!r}: {name}")
        if name in configured:
            parts.append(f"{name} is _t_unset")
        else:
            parts.append(
                _KIND.format(
                    name,
                    *((f", {name}.shape", "_t_exact") if name in keys else (f", _t_classes[{name}.shape]", "_t_other")),
                )
            )
    parts += [f"_t_bucket({{{', '.join(named)}}})"] * callable(key)
    helpers = {
        "type": type,
        "tensors": {torch.Tensor, torch.nn.Parameter},
        "exact": _exact,
        "other": partial(_other, classes),
        "classes": classes,
        "any_autocast": is_any_autocast_enabled,
        "autocast": autocast_state,
        "defaults": defaults,
        "device": current_device if torch.cuda.is_available() else int,
    }
    source = f"def describe({', '.join(header)}): return ({', '.join(parts)})"
    return generated_describer(source, function.__name__, key, helpers)


def _exact(value: Any) -> Hashable:
    return value if type(value) is int else exact(tuple(value) if type(value) is list else value)


def _other(classes: TileClasses, value: Any) -> Hashable:
    """Describe an argument outside `key` by its tensors, lengths and flags, also where they are in containers."""
    if type(value) is int:
        return classes[value]
    if type(value) is float or value is UNSET:
        return UNSET
    if isinstance(value, torch.Tensor):
        return argument_kind(value), classes[value.shape]
    if isinstance(value, tuple | list):
        return tuple(_other(classes, item) for item in value)
    if isinstance(value, torch.nn.Module):
        return value.training, *(classes[weight.shape] for weight in module_parameters(value) if weight is not None)
    if is_flag(value, classes.texts):
        return value
    items = value if isinstance(value, dict) else getattr(value, "__dict__", {}) if is_dataclass(value) else {}
    return tuple(_other(classes, item) for item in islice(items.values(), _MOST_ITEMS))
