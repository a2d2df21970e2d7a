"""Runs a decorated function in the timing worker: what it returns, what it launches, and its clock."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch

from tuner.core.case import Checks
from tuner.core.device import Device
from tuner.core.plan import FunctionPlan
from tuner.core.snapshot import Snapshot
from tuner.measure.clock import Call, FunctionGraphs
from tuner.measure.copies import InputCopies
from tuner.measure.execution import Execution, Form, Launcher, Returned
from tuner.measure.large import ReadOnly, WriteToOriginal
from tuner.measure.watching import ProgramWrites, ReadBack
from tuner.runtime.arguments import leaves, map_leaves, with_tensors
from tuner.runtime.launches import call_by_name, watched_launch
from tuner.runtime.stores import writes_through_addresses, written_tensors
from tuner.runtime.torch_api import DispatchMode, under_autocast
from tuner.runtime.triton_api.binary import Binary
from tuner.runtime.triton_api.launching import watching_launches
from tuner.runtime.triton_api.shared_memory import TooLarge
from tuner.text import quoted

RETURN = "return"  # the start of the names of what is returned
_WATCHED_RUNS = 2
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")

Known = Mapping[str, TooLarge | None]  # the binaries whose compiles have ended, by name


class FunctionInputs(InputCopies):
    """The copies of a function's call. The function is timed as a graph's replay, once `use_graphs` has succeeded."""

    _execution: "FunctionExecution"

    def __init__(
        self, function: Callable[..., Any], snapshot: Snapshot, checks: Checks, device: Device, location: torch.device
    ) -> None:
        super().__init__(snapshot, checks, device, location, partial(FunctionExecution, function))
        self._graphs: FunctionGraphs | None = None

    def missing_binary(self, plan: FunctionPlan, known: Known) -> Binary | None:
        """Return the first binary that a config launches and that is not among the known ones."""
        with self._execution.memory.protected():
            return self._execution.missing_binary(plan, known)

    def use_graphs(self, sample: Sequence[FunctionPlan]) -> bool:
        """Time the function in CUDA graphs from now on, if all of these configs can be captured."""
        self._graphs = FunctionGraphs()
        if not all(self._replay_of(self.timed_calls(plan)[0]) for plan in sample):
            self._graphs = None
        return bool(self._graphs)

    def comparable_calls(self, plans: Sequence[Any]) -> list[list[Call]]:
        calls = super().comparable_calls(plans)
        replays = [self._replay_of(call) for [call] in calls]
        return [[replay] for replay in replays if replay] if all(replays) else calls

    def _replay_of(self, call: Call) -> Call | None:
        if not self._graphs:
            return None
        self._execution.memory.reset()
        return self._graphs.replay_of(call)


class FunctionExecution(Execution):
    def __init__(
        self, function: Callable[..., Any], snapshot: Snapshot, checks: Checks, device: Device, location: torch.device
    ) -> None:
        super().__init__(snapshot, checks, device, location)
        self._function = function
        self._has_host_tensors = any(map(_is_on_host, leaves(snapshot.arguments).values()))
        self._known_writes: set[str] = set()  # the configs whose written large tensors have been copied
        self._watched_runs: Counter[str] = Counter()  # by config
        self._is_finding_binary = False

    def missing_binary(self, plan: FunctionPlan, known: Known) -> Binary | None:
        def run() -> None:
            call = self.bind(plan)
            self.memory.reset()
            call()

        self._is_finding_binary = True
        try:
            return first_missing_binary(run, known, self._device)
        finally:
            self._is_finding_binary = False
            self.memory.forget_writes()

    def _launcher(self, plan: FunctionPlan) -> tuple[dict[str, Any], Launcher]:
        named = with_tensors({**self._snapshot.arguments, **plan.values}, self.memory.tensors)
        return named, partial(self._call, plan.name, named)

    def _call(self, config: str, named: Mapping[str, Any], is_inspected: bool) -> None:
        """Call the function. A config's first untimed runs show which of the program's own tensors it writes."""
        is_watched = self._watched_runs[config] < _WATCHED_RUNS and (is_inspected or self._is_finding_binary)
        with ExitStack() as stack:
            if is_watched:
                stack.enter_context(self._watching_program(config))
            if is_inspected:
                stack.enter_context(FilledAllocations())
            if self.checks.autocast:
                stack.enter_context(under_autocast(self.checks.autocast))
            if not self._device.is_gpu:
                stack.enter_context(watching_launches(lambda *_: None))  # which also corrects the interpreter
            copied = map_leaves(named, _copy_if_on_host) if self._has_host_tensors else named
            result = call_by_name(self._function, copied)
        self._watched_runs[config] += is_watched
        if is_inspected:
            is_compared = self._has_host_tensors and not self.checks.reference
            changed = _changed_on_host(named, copied) if is_compared else {}
            self.returned = _taken_apart({RETURN: result, **changed}, self._location)

    def _watching_program(self, config: str) -> AbstractContextManager[None]:
        memory = self.memory
        return ProgramWrites(memory.borrowed, config, memory.tensors.values(), self._device).watching_function()

    def read_back(self, plan: FunctionPlan) -> set[str]:
        call, accesses = self.bind(plan), ReadBack(self.memory.tensors, self._device)
        self.memory.reset()
        with accesses.watching_function():
            call()
        return accesses.names

    def _copy_written(self, plan: FunctionPlan) -> None:
        """What a function writes shows only as it runs, so it is stopped before each first write to a large tensor."""
        while plan.name not in self._known_writes:
            try:
                self._run_until_write(plan)
                self._known_writes.add(plan.name)
            except WriteToOriginal as write:
                self.memory.copy_region(write.region)
            finally:
                self.memory.forget_writes()
                self.memory.reset()

    def _run_until_write(self, plan: FunctionPlan) -> None:
        read_only = ReadOnly(self.memory.regions.values())

        def watch(*call: Any) -> None:
            launch, specs, tensors = watched_launch(*call)
            read_only.check(tensors[name] for name in written_tensors(launch, specs, self._device))
            if writes_through_addresses(launch, specs, self._device):
                read_only.check(self.memory.tensors.values())

        self.memory.reset()
        watching = nullcontext() if self._is_finding_binary else self._watching_program(plan.name)
        with read_only, watching_launches(watch), watching:
            self._bind(plan)()

    def _split_reference(self, results: Any) -> tuple[Mapping[str, Any], Returned | None]:
        is_by_name = isinstance(results, Mapping) and results
        if not (is_by_name and (RETURN in results or results.keys() <= self.memory.tensors.keys())):
            results = {RETURN: results}
        returned = _taken_apart({RETURN: results[RETURN]}, self._location) if RETURN in results else None
        return {name: tensor for name, tensor in results.items() if name != RETURN}, returned


def _taken_apart(results: Mapping[str, Any], location: torch.device) -> Returned:
    returned = Returned()
    for name, leaf in leaves(results).items():
        if type(leaf) in (int, float, bool):
            leaf = torch.tensor(leaf, dtype=torch.float32 if type(leaf) is float else torch.int64)
        if isinstance(leaf, torch.Tensor):
            returned.forms[name], leaf = Form(f"of shape {tuple(leaf.shape)}", leaf.dtype), leaf.detach().to_dense()
            returned.tensors[name] = (torch.view_as_real(leaf.resolve_conj()) if leaf.is_complex() else leaf).to(
                location
            )
        else:
            returned.forms[name] = Form(
                f"a {type(leaf).__name__}" if " at 0x" in repr(leaf) else quoted(repr(leaf)[:200])
            )
    return returned


def _is_on_host(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.is_cpu


def _copy_if_on_host(_: str, leaf: Any) -> Any:
    """Copy a CPU tensor for one run, since it is no part of a GPU's snapshot."""
    return leaf.clone() if _is_on_host(leaf) else leaf


def _changed_on_host(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    originals, tensors = leaves(before), {name: leaf for name, leaf in leaves(after).items() if _is_on_host(leaf)}
    return {name: tensor for name, tensor in tensors.items() if not tensor.allclose(originals[name], 0, 0, True)}


class FilledAllocations(DispatchMode):
    """Memory from `torch.empty` often holds the last config's result. Here it holds NaN, or for integers 0."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function.namespace == "aten" and function.overloadpacket.__name__ in _ALLOCATIONS:
            memory = torch.empty(0, dtype=torch.uint8, device=result.device).set_(result.untyped_storage())
            memory.fill_(0xFF * result.is_floating_point())
        return result


class _Missing(BaseException):
    """Ends a function before a launch that has not been compiled. No `except Exception` in the function stops that."""


def first_missing_binary(run: Callable[[], Any], known: Known, device: Device) -> Binary | None:
    """Run a function up to its first launch with an unknown binary, so that no step sees a skipped kernel's output."""

    def watch(*call: Any) -> None:
        binary = Binary(*watched_launch(*call)[:2], device)
        if (name := binary.name) not in known:
            raise _Missing(binary)
        if too_large := known[name]:
            raise too_large.error()

    try:
        with watching_launches(watch):
            run()
    except _Missing as missing:
        return missing.args[0]
    return None
