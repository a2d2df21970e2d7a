"""Launches a compiled kernel directly, for calls that Triton would specialise alike."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
import triton

from tuner.dispatch.cache import remember
from tuner.runtime.arguments import is_tensor_wrapper, leaves
from tuner.runtime.torch_api import current_device, current_stream
from tuner.runtime.triton_api.kernels import constant_names, defaults_of, is_interpreted, parameters_of
from tuner.runtime.triton_api.launching import direct_launch, direct_launch_guard, through_triton
from tuner.targets.decorated.arguments import Heuristics
from tuner.targets.decorated.keys import Key
from tuner.targets.decorated.kinds import UNSET, TileClasses, argument_kind, exact, generated_describer

# An entry launches a call. It takes the grid, args and kwargs, then the describer's values and arguments by name.
Entry = Callable[[Any, Sequence[Any], dict[str, Any], list[Any], dict[str, Any]], Any]
Describer = Callable[..., tuple[Hashable, list[Any], dict[str, Any]]]
# Gets a call whose heuristics have new results. Returns the entry of another config if that must run, and whether the
# answer holds for later calls with those results.
Reroute = Callable[[Any, Sequence[Any], dict[str, Any]], tuple[Entry | None, bool]]
Register = Callable[..., bool]  # `NativeHits.register`, with `config` and `heuristics` already bound


# A loop over the arguments would cost more than the launch, so each kernel's describer has one step per parameter.
_STEP = """
    if (_t_type := _t_type_of({name})) is _t_int and -0x40000000 < {name} < 0x40000000:
        _t_value{at}, _t_kind{at} = {name}, _t_classes[{name}]
    elif _t_type is _t_tensor or _t_type is _t_parameter:
        _t_value{at} = {name}.data_ptr()
        _t_kind{at} = (
            {name}.dtype, not _t_value{at} & 15, {name}.get_device(),
            _t_layouts[{name}.stride()], _t_classes[{name}.shape],
        )
    elif _t_type is _t_float or {name} is None:
        _t_value{at}, _t_kind{at} = {name}, _t_type
    else:
        _t_value{at}, _t_kind{at} = {name}, (_t_kind({name}), _t_classes.of({name}))"""
# Compiling those steps takes as long as hundreds of calls, so at first the parameters share one copy of the step.
_SHARED_STEP = """
    _t_value{at}, _t_kind{at} = _t_step({name})"""
_STEP_FUNCTION = f"""
def _t_step(value):{_STEP.format(name="value", at=0)}
    return _t_value0, _t_kind0"""
_CALLS_WITH_SHARED_STEP = 64
_EXACT_STEP = """
    _t_value{at} = {name}
    _t_kind{at} = {name} if _t_type_of({name}) is _t_int else _t_exact({name})"""
_CONSTANT_STEP = """
    _t_value{at} = _t_kind{at} = {name}"""
_DESCRIBER = """
def describe({parameters}**_t_options):{start}{steps}
    return (_t_device(), _t_deterministic(), {kinds}{bucket}*_t_options.items()), [{values}], {{{named}}}"""


def describer(jit: Any, key: Key, classes: TileClasses) -> Describer:
    """Generate a function from a call's arguments to its cache key, its launch values and its arguments by name.

    The key holds all that decides the binary, the tensors' layouts, the classes of the lengths, and the values of the
    decorator's `key`. After its first calls, the function replaces its own code with a faster form.
    """
    calls = itertools.count(1)

    def count_call() -> None:
        if next(calls) == _CALLS_WITH_SHARED_STEP:
            describe.__code__ = generated_describer(_source(jit, key, _STEP), name, key, helpers).__code__

    helpers: dict[str, Any] = {"tensor": torch.Tensor, "parameter": torch.nn.Parameter, "int": int, "type_of": type}
    device = current_device if torch.cuda.is_available() and not is_interpreted(jit) else int
    helpers |= {"kind": argument_kind, "exact": exact, "device": device, "defaults": defaults_of(jit.fn)}
    helpers |= {"classes": classes, "float": float, "count_call": count_call}
    source, name = _STEP_FUNCTION + _source(jit, key, _SHARED_STEP, "\n    _t_count_call()"), jit.fn.__name__
    describe = generated_describer(source, name, key, helpers)
    return describe


def _source(jit: Any, key: Key, step: str, start: str = "") -> str:
    """Return a describer's source, with this `step` for each parameter that is neither a constexpr nor in the key."""
    parameters, constants = parameters_of(jit.fn), constant_names(jit.fn)
    keys = () if callable(key) else key
    steps = [_CONSTANT_STEP if name in constants else _EXACT_STEP if name in keys else step for name in parameters]
    defaults = defaults_of(jit.fn)
    given = (
        f"{name!r}: " + f"_t_defaults[{name!r}] if {name} is _t_unset else " * (name in defaults) + name
        for name in parameters
    )
    return _DESCRIBER.format(
        parameters="".join(
            f"*{name}, " if parameter.kind is parameter.VAR_POSITIONAL else f"{name}=_t_unset, "
            for name, parameter in parameters.items()
        ),
        start=start,
        steps="".join(
            text.format(name=name, at=at) for at, (name, text) in enumerate(zip(parameters, steps, strict=True))
        ),
        kinds="".join(f"_t_kind{at}, " for at in range(len(parameters))),
        bucket=f"_t_bucket({{{', '.join(given)}}}), " if callable(key) else "",
        values=", ".join(f"_t_value{at}" for at in range(len(parameters))),
        named=", ".join(f"{name!r}: {name}" for name in parameters),
    )


def entry_for(
    jit: Any, compiled: Any, added: Mapping[str, Any], named: Mapping[str, Any], register: Register | None
) -> Entry:
    """Build the cache entry for calls like the one that just launched `compiled`, with `added` as extra keywords."""

    def slow(grid: Any, args: Sequence[Any], kwargs: dict[str, Any], *_: Any) -> Any:
        return through_triton(jit, grid, args, {**kwargs, **added})

    # AMD's binaries also depend on the sizes of the storages.
    if not hasattr(compiled, "function") or torch.version.hip:
        return slow
    # A tensor on the CPU or on another GPU is Triton's to refuse, unless this GPU can reach it.
    if any(leaf.get_device() != current_device() for leaf in leaves(named).values() if isinstance(leaf, torch.Tensor)):
        return slow
    parameters, constants = parameters_of(jit.fn), constant_names(jit.fn)
    unset = [name for name in parameters if named[name] is UNSET or name in added]
    supplied = {name: added.get(name, parameters[name].default) for name in unset}
    # The launcher reads no constant, so any value may hold its place.
    filled = [(at, supplied[name]) for at, name in enumerate(parameters) if name in supplied and name not in constants]
    (run, fixed), index, watched = direct_launch(compiled), current_device(), direct_launch_guard(jit)

    def direct(grid: Any, args: Sequence[Any], kwargs: dict[str, Any], values: list[Any], named: dict[str, Any]) -> Any:
        nonlocal register
        if watched():
            return slow(grid, args, kwargs)
        for at, value in filled:
            values[at] = value
        if type(grid) is not tuple and callable(grid):
            named.update(supplied)
            grid = grid(named)
        rank = len(grid)
        run(grid[0], grid[1] if rank > 1 else 1, grid[2] if rank > 2 else 1, current_stream(index), *fixed, *values)
        if register and not register(compiled, added, supplied, grid, args, kwargs):
            register = None
        return compiled

    return direct


def hooked_entry(
    jit: Any,
    config: triton.Config,
    heuristics: Heuristics,
    given: Mapping[str, Any],
    named: Mapping[str, Any],
    register: Register | None,
    reroute: Reroute,
) -> Entry:
    """Build the cache entry for a config with a hook, or for a kernel with heuristics below the decorator.

    Hooks and heuristics run on every call, and may change the binary.
    """
    added, hook = config.all_kwargs(), config.pre_hook
    known = {name: value for name, value in given.items() if name not in named} | added
    absent = {name: UNSET for name, value in named.items() if value is UNSET and name not in added}
    wrappers = [
        name for name, value in named.items() if hook and (is_tensor_wrapper(value) or isinstance(value, tuple))
    ]
    variables = {name: at for at, name in enumerate(named) if name not in constant_names(jit.fn)}
    runtime_heuristics = [(name, variables[name]) for name, _ in heuristics if name in variables]
    entries: dict[Hashable, Entry] = {}
    rerouted: dict[Hashable, Entry] = {}

    def entry(grid: Any, args: Sequence[Any], kwargs: dict[str, Any], values: list[Any], named: dict[str, Any]) -> Any:
        for name in absent:
            del named[name]
        named.update(known, grid=grid, warmup=False)
        if hook:
            hook({**named})
        results = {}
        for name, heuristic in heuristics:
            named[name] = results[name] = heuristic(named)
        kinds = results
        if runtime_heuristics or wrappers:
            kinds = results | {name: argument_kind(named[name]) for name in wrappers}
            for name, at in runtime_heuristics:
                values[at], kinds[name] = results[name], argument_kind(results[name])
        if direct := entries.get(key := (*kinds.values(),)):
            return direct(grid, args, kwargs | results if runtime_heuristics else kwargs, values, named)
        other, lasts = (
            (rerouted[key], True) if key in rerouted else reroute(grid, args, kwargs) if entries else (None, True)
        )
        if other:
            return (remember(rerouted, key, other) if lasts else other)(grid, args, kwargs, values, named)
        compiled = through_triton(jit, grid, args, {**kwargs, **added, **results})
        if not lasts:
            return compiled
        constant = {name: value for name, value in results.items() if name not in variables}
        remember(
            entries,
            key,
            entry_for(
                jit, compiled, added | constant, absent | named, None if hook or runtime_heuristics else register
            ),
        )
        return compiled

    return entry
