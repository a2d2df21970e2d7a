"""Supports `torch.compile`: the config is chosen while the graph is traced, and Inductor sees no other."""

import functools
import json
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch.compiler import is_dynamo_compiling
from triton.tools.tensor_descriptor import TensorDescriptor

from tuner import settings
from tuner.dispatch.selection import configured_database
from tuner.errors import ArgumentError
from tuner.history.loading import stored_keys, translated
from tuner.runtime.arguments import map_leaves
from tuner.runtime.torch_api import constant_in_graphs, is_eager, outside_modes
from tuner.targets.decorated.arguments import Arguments
from tuner.targets.decorated.choosing import ConfigChooser
from tuner.targets.decorated.keys import PREFIX, key_values, stored_lengths
from tuner.targets.decorated.target import DecoratedTarget

_UNKNOWN_LENGTH = 4096  # stands in for a length that depends on data

_latest = threading.local()


class TracedConfigs:
    """Holds one attribute for each config that a graph uses, with what represents the config in that graph."""

    def __init__(self, chooser: ConfigChooser, owner: Any) -> None:
        self.target, self._chooser, self._owner = chooser.target, chooser, owner
        self.overrides = ""  # Dynamo guards on this text, so a graph is traced again when it changes

    def note_overrides(self) -> None:
        """Note the pinned config and exact mode, either of which overrides the config that a graph has."""
        pinned = self._chooser.pinned
        self.overrides = f"{pinned.instance.name if pinned else ''}{'exact' * settings.is_exact()}"

    def attribute_for(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
        """Choose a config for a traced call, and return its attribute's name, or None if no graph can hold it.

        The call has fake tensors and symbolic numbers.
        """
        target = self.target
        configs = [pinned.config] if (pinned := self._chooser.pinned) else target.autotuner.configs
        if any(config.pre_hook for config in configs) or target.traced(configs[0]) is None:
            return None
        if settings.record():
            target.warn("its calls under torch.compile are not recorded, so record a run without it")
        # torch has rules of its own for a keyword that a config gives too, and applies them to the chosen config.
        configured = set().union(*map(target.arguments(None, (), {}).values, configs))
        kwargs = {name: value for name, value in kwargs.items() if name not in configured}
        traced = target.arguments(None, args, kwargs)
        with outside_modes():
            example = map_leaves({"": tuple(args), **kwargs}, lambda _, leaf: _example(leaf))
            positional = tuple(map(_as_descriptor, example.pop("")))
            call = target.arguments(None, positional, {name: _as_descriptor(value) for name, value in example.items()})
            if settings.is_exact() and not pinned:  # a graph may run on any lengths, for which no bits were compared
                selection = self._chooser.first_valid(call)
            else:
                selection = pinned or self._chooser.choose(call, variant=self._chooser.variant(call)).selection
            config = self._owner.best_config = selection.config
            if len(configs) > 1:
                _guard(target, traced, call, config)
        name = f"config_{id(config)}"
        if not hasattr(self, name):
            setattr(self, name, target.traced(config))
        return name


class Traceable:
    """A kernel after `torch.library.wrap_triton`, as in a `triton_op`, which is traced by running it."""

    def __init__(self, configs: TracedConfigs, kernel: Any) -> None:
        self._configs, self._kernel = configs, kernel

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return self._kernel[grid] if is_dynamo_compiling() or is_eager() else functools.partial(self._traced, grid)

    def run(self, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        return self._kernel.run(*args, grid=grid, warmup=True, **kwargs) if warmup else self[grid](*args, **kwargs)

    def _traced(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (name := self._configs.attribute_for(args, kwargs)) is None:
            raise ArgumentError(f"wrap_triton: no graph can hold {self._configs.target.name}, for its configs' hooks")
        return torch.library.wrap_triton(getattr(self._configs, name))[grid](*args, **kwargs)


def traced_launch(configs: TracedConfigs, eager: Callable[..., Any], grid: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Launch a kernel under Dynamo, which traces this function.

    `comptime` runs `_choose` at trace time, with what Dynamo knows of the arguments.
    """
    from torch._dynamo.comptime import comptime

    overrides = configs.overrides  # noqa: F841 (`_choose` reads it, so that Dynamo guards on it)
    comptime(_choose)
    if (name := _chosen()) is None:
        return torch.compiler.disable(eager)(grid, *args, **kwargs)
    return getattr(configs, name)[grid](*args, **kwargs)


def traced_call(configs: TracedConfigs, eager: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a tuned function under Dynamo, which traces it with the values of the config chosen at trace time."""
    from torch._dynamo.comptime import comptime

    overrides = configs.overrides  # noqa: F841 (`_choose` reads it, so that Dynamo guards on it)
    comptime(_choose)
    if (name := _chosen()) is None:
        return torch.compiler.disable(eager)(*args, **kwargs)
    return function(*args, **kwargs, **getattr(configs, name))


def _choose(context: Any) -> None:
    configs, args, kwargs, _ = (
        context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
        for name in ("configs", "args", "kwargs", "overrides")
    )
    named = {key.vt.as_python_constant(): _value(variable) for key, variable in kwargs.items.items()}
    _latest.name = configs.value.attribute_for(_value(args), named)


@constant_in_graphs
def _chosen() -> str | None:
    return _latest.name


def _value(variable: Any) -> Any:
    """Return the fake tensor, symbolic number or constant behind one of Dynamo's variables."""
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
    """Return the concrete number or meta tensor that a symbolic value has in the traced call, adding no guard."""
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return _UNKNOWN_LENGTH if value.node.hint is None else value.node.hint
    if not isinstance(value, torch.Tensor):
        return value
    shape, strides = ([_example(number) for number in part] for part in (value.shape, value.stride()))
    storage = torch.empty(0, dtype=value.dtype, device="meta")
    return storage.as_strided(shape, strides, _example(value.storage_offset()))


def _as_descriptor(value: Any) -> Any:
    """Build the real `TensorDescriptor` for a placeholder.

    It needs concrete lengths, since Triton checks them and would put guards on symbolic ones.
    """
    if isinstance(value, SimpleNamespace):
        return TensorDescriptor.from_tensor(value.base, list(value.block_shape))
    return value


def _guard(target: DecoratedTarget, traced: Arguments, example: Arguments, config: triton.Config) -> None:
    """Guard the graph, so that it is retraced for a key with another winner or other pruning. Lengths stay dynamic."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    values = key_values(target.keyed_by, traced.arguments)
    lengths = {PREFIX + name: value if isinstance(value, tuple) else [value] for name, value in values.items()}
    symbols = {name: dims for name, dims in lengths.items() if any(isinstance(dim, torch.SymInt) for dim in dims)}
    if not symbols:
        return
    if prune := target.autotuner.early_config_prune:
        positional = dict(zip(target.autotuner.arg_names, traced.args, strict=False))
        prune(target.autotuner.configs, positional, **traced.kwargs)
    if torch.compiler.is_exporting():  # an exported graph is never traced again, so a guard would only refuse lengths
        return
    if settings.is_exact() or settings.is_disabled():  # no winner runs
        return
    problem, device = target.problem(example, target.candidates([config])), target.place()[0]
    database = configured_database()
    keys = list(map(json.loads, stored_keys(database, target, problem, target.key(problem))))
    chosen = target.default(problem, device)
    for key, stored_winner in database.winners_of(target.name):
        winner = translated(stored_winner, target)
        if key.device == device.name and target.existing(winner.instance) != chosen:
            other = json.loads(key.problem)
            alike = any(
                other | {name: fields[name] for name in symbols} == fields and other.keys() == fields.keys()
                for fields in keys
            )
            if alike and target.change(winner.fingerprint, problem, chosen, device.name, any_launches=True) != "source":
                pairs = [(dims, stored_lengths(other[name]) or [other[name]]) for name, dims in symbols.items()]
                if all(len(dims) == len(stored) for dims, stored in pairs):
                    equal = [a == b for dims, stored in pairs for a, b in zip(dims, stored, strict=True)]
                    guard_or_false(functools.reduce(operator.and_, equal))
