"""Saves some calls of each key from across a recorded process's run, and sends them with their kernels."""

import json
import math
import os
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from tuner.core.code import digest
from tuner.program.messages import AUTOTUNED, DECORATED, HARD_CODED, Definition, KernelId, Sample, Tally
from tuner.program.sender import Sender
from tuner.program.values import SeenValues
from tuner.runtime.devices import gpu_id, toolchain
from tuner.runtime.torch_api import outside_modes
from tuner.runtime.triton_api.autotuner import has_own_benchmark, without_calls
from tuner.runtime.triton_api.compiler import compiler_settings
from tuner.runtime.triton_api.errors import error_summary
from tuner.runtime.triton_api.kernels import constant_names
from tuner.targets.decorated.addresses import foreign_memory
from tuner.targets.decorated.argument_json import CannotSave
from tuner.targets.decorated.saved_calls import saved_call
from tuner.targets.hard_coded.buckets import Described, LaunchDescriber
from tuner.targets.hard_coded.target import HardCodedTarget
from tuner.targets.kernel.target import KernelTarget
from tuner.workers.transport import dumps_by_value

_MOST_SIZES = 16  # the first calls of a key with this many different sizes are all sampled
_GROWTH = 1.1  # of a key's number of calls, from one later look to the next
_FREE_SECONDS, _TIME_SHARE = 3.0, 0.1  # later looks may take this long, and this share of the process's time


class Call(NamedTuple):
    """A launch. For an autotuned kernel, `owner` is the autotuner, and the arguments are those that it was given."""

    kind: str
    kernel: Any
    owner: Any
    grid: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    described: Described


class Samplers:
    """The targets of a process's kernels, and a sampler for each of their keys."""

    def __init__(self, sender: Sender) -> None:
        self.sender, self._started, self.spent = sender, time.monotonic(), 0.0
        self._targets: dict[int, Any] = {}  # by the id of their owner, which they keep alive
        self._undefined: dict[int, list[Tally]] = {}  # the tallies of the owners that have not been sent yet
        self._failures: dict[int, str] = {}
        self._samplers: dict[tuple[KernelId, str], KeySampler] = {}

    @property
    def has_time(self) -> bool:
        return self.spent < _FREE_SECONDS + _TIME_SHARE * (time.monotonic() - self._started)

    @outside_modes()
    def sampler(self, call: Call, tally: Tally) -> "KeySampler | None":
        """Give a new tally its key, or the reason why it cannot be tuned, and return the key's sampler."""
        if not self.sender.orders.takes_samples:
            return None
        try:
            return self._sampler(call, tally)
        except CannotSave as error:
            tally.reason = str(error)
        except Exception as error:
            tally.reason = f"it cannot be recorded: {error_summary(error)}"
        return None

    def _sampler(self, call: Call, tally: Tally) -> "KeySampler":
        if call.kind == DECORATED:
            raise CannotSave("the program tunes it itself, with tuner.autotune or tuner.ops")
        if call.kind == AUTOTUNED and has_own_benchmark(call.owner):
            raise CannotSave(f"{type(call.owner).__name__} times its configs in a way of its own")
        if (owner := id(call.owner)) not in self._targets:
            is_plain = call.kind == HARD_CODED
            target = HardCodedTarget(call.owner) if is_plain else KernelTarget(call.owner, key=call.owner.keys)
            self._targets[owner], self._undefined[owner] = target, []
        target = self._targets[owner]
        tally.kernel = tally.kernel._replace(name=target.name, version=target.version)
        arguments = target.arguments(call.grid, call.args, call.kwargs)
        tally.key = target.key(target.problem(arguments, {}))
        self._undefined.get(owner, []).append(tally)
        if call.kind == HARD_CODED:
            if reason := target.hazard(arguments):
                raise CannotSave(reason)
            self.define(call.owner)
        elif len(target.pruned(arguments)) == 1:
            raise CannotSave("its author's list has only one config for these calls")
        if owner in self._failures:
            raise CannotSave(self._failures[owner])
        return self._samplers.setdefault((tally.kernel, tally.key), KeySampler(self, target))

    def define(self, owner: Any) -> None:
        """Send a kernel or an autotuner to the command, once."""
        if not (tallies := self._undefined.pop(id(owner), None)):
            return
        target, kernel = self._targets[id(owner)], tallies[0].kernel
        device, location = target.place()
        try:
            sent = without_calls(owner) if kernel.kind == AUTOTUNED else owner
            pickled = dumps_by_value(sent, target.host_state.reads)
        except Exception as error:
            self._failures[id(owner)] = f"it cannot be sent to another process: {error_summary(error)}"
            for tally in tallies:
                tally.reason = self._failures[id(owner)]
            return
        settings = {name: value for name, value in os.environ.items() if name.startswith("TRITON_")}
        settings |= {name: os.environ[name] for name in compiler_settings().keys() & os.environ.keys()}
        path, gpu = list(map(os.path.abspath, sys.path)), gpu_id(location) if device.is_gpu else None
        self.sender.send(Definition(kernel, pickled, path, settings, toolchain(device), gpu))


class KeySampler:
    """Looks at a key's calls: each new size at first, all while they have a warm-up's values, and then ever fewer."""

    def __init__(self, samplers: Samplers, target: Any) -> None:
        self._samplers, self._target = samplers, target
        self._calls, self._next_look, self._has_real_call, self._has_integers = 0, 1.0, False, True
        self._sizes: dict[Hashable, str] = {}
        self._sent: set[str] = set()
        orders, constants = samplers.sender.orders, constant_names(target.function)
        varied = (vary for vary in orders.varied if vary.names(target.name) and isinstance(target, HardCodedTarget))
        self._varied = {vary.name: list(vary.values) for vary in varied if vary.name in constants}

    def launch(self, run: Callable[[], Any], call: Call, tally: Tally, is_new: bool, is_captured: bool) -> Any:
        """Launch, and save the call if it is due."""
        if tally.reason or not self._is_due(call, tally, is_new, is_captured):
            return run()
        started = time.monotonic()
        before = self._guarded(tally, self._before, call, tally, is_captured)
        self._samplers.spent += time.monotonic() - started
        compiled = run()
        if before:
            self._guarded(tally, self._after, *before)
        return compiled

    def _is_due(self, call: Call, tally: Tally, is_new: bool, is_captured: bool) -> bool:
        sizes = LaunchDescriber.sizes(call.described)
        is_unseen = sizes not in self._sizes
        if is_unseen and not is_captured and len(self._sizes) < _MOST_SIZES:
            self._sizes[sizes], is_new = digest(repr(sizes)), True
        if self._varied and (name := self._sizes.get(sizes)):
            tally.sizes[name] = tally.sizes.get(name, 0) + 1
        if is_captured:
            return is_new
        self._calls += 1
        may_differ = self._calls >= self._next_look and (is_unseen or self._has_integers)
        if is_due := is_new or not tally.calls or ((may_differ or not self._has_real_call) and self._samplers.has_time):
            self._next_look = self._calls * _GROWTH
        return is_due

    @outside_modes()
    def _guarded(self, tally: Tally, step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return step(*arguments)
        except CannotSave as error:
            tally.reason = str(error)
        except Exception as error:  # the GPU's memory may be full, and then the earlier samples still hold
            tally.reason = None if self._has_real_call else f"it cannot be recorded: {error_summary(error)}"
        return None

    def _before(self, call: Call, tally: Tally, is_captured: bool) -> tuple[Sample, SeenValues | None] | None:
        """Save a call before it runs, unless one like it has been sent."""
        target, seen = self._target, None
        arguments = target.arguments(call.grid, call.args, call.kwargs)
        if not is_captured:
            with self._samplers.sender.not_counting():
                if cause := foreign_memory(arguments.arguments):
                    raise CannotSave(f"it reaches memory outside its tensors, since {cause}")
                seen = SeenValues(target, arguments)
            self._has_integers = seen.has_integers
        sizes, specialisation = digest(repr(LaunchDescriber.sizes(call.described))), digest(repr(call.described.key))
        if (identity := digest(repr((sizes, specialisation, seen and seen.digest)))) in self._sent:
            return None
        self._sent.add(identity)
        named: dict[str, Any] = {}
        fields = self._fields(call, arguments, named)
        if seen:
            seen.add_ranges(fields)
        sample = Sample(
            kernel=tally.kernel,
            key=tally.key,
            identity=identity,
            call=json.dumps(fields),
            values=seen.data() if seen else None,
            named=dumps_by_value(named, ()) if named else None,
            specialisation=specialisation,
            sizes=sizes,
            work=(math.prod(map(int, call.described.grid)), seen.integer_means if seen else 0),
            is_captured=is_captured,
        )
        return sample, seen

    def _fields(self, call: Call, arguments: Any, named: dict[str, Any]) -> dict[str, Any]:
        target = self._target
        if call.kind == AUTOTUNED:
            configs = [*target.pruned(arguments), *call.owner.configs]
            notes: dict[str, Any] = {"incumbent": next(iter(target.candidates([call.owner.best_config])))}
        else:
            arguments.varied = self._varied
            configs, notes = target.grid_configs(arguments), {"varied": self._varied} if self._varied else {}
        try:
            return saved_call(arguments, configs, target.plain, named) | notes
        except CannotSave as error:
            raise CannotSave(f"it cannot be recorded, because of its argument {error}") from None

    def _after(self, sample: Sample, seen: SeenValues | None) -> None:
        if seen:
            started = time.monotonic()
            with self._samplers.sender.not_counting():
                sample.constant_integers, sample.uniform_floats = seen.dummy_inputs()
            self._has_real_call |= not (sample.constant_integers or sample.uniform_floats)
            self._samplers.spent += time.monotonic() - started
        self._samplers.sender.send(sample)
