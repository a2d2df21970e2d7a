"""Counts the launches of one process of a recorded program. They run as they would without the tuner."""

import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
import triton

from tuner.measure.clock import time_once
from tuner.program.messages import AUTOTUNED, DECORATED, HARD_CODED, KernelId, Tally
from tuner.program.sampling import Call, KeySampler, Samplers
from tuner.program.sender import Sender
from tuner.runtime.triton_api.autotuner import triton_cache_key, under_heuristics
from tuner.runtime.triton_api.interception import triton_launch
from tuner.runtime.triton_api.kernels import constant_names, is_interpreted
from tuner.targets.decorated.argument_json import main_module
from tuner.targets.hard_coded.buckets import Described, LaunchDescriber, grid_buckets
from tuner.targets.hard_coded.target import kernel_name

_ATTRIBUTE = "_tuner_describer"  # of a kernel that has been launched
_MOST_DURATIONS = 64
_LAUNCHERS = tuple(os.path.dirname(file) + os.sep for file in (triton.__file__, os.path.dirname(__file__)))


@dataclass
class _Slot:
    """What the launches with one site, one binary and one stored key share."""

    tally: Tally
    sampler: KeySampler | None
    code: Any  # the site's, kept so that its id stays unique


class _ThreadState(threading.local):
    autotuned: tuple[Any, Sequence[Any], dict[str, Any]] | None = None  # Triton's autotuner, with its call
    is_benchmarking = False


class Observer:
    def __init__(self, folder: str) -> None:
        self._folder, self._thread, self._lock = folder, _ThreadState(), threading.RLock()
        self._slots: dict[Hashable, _Slot] = {}
        self._connected: tuple[Sender, Samplers] | None = None
        os.register_at_fork(after_in_child=self._start_afresh)

    def start(self) -> None:
        """Start timing the GPU. This is called when the process starts CUDA."""
        self._connection()[0].time_the_gpu()

    def _connection(self) -> tuple[Sender, Samplers]:
        with self._lock:
            if self._connected is None:
                sender = Sender(self._folder, functools.partial(_tallies, self._slots))
                self._connected = sender, Samplers(sender)
            return self._connected

    def _start_afresh(self) -> None:
        if self._connected:
            self._connected[0].leave_to_parent()
        self._slots, self._connected, self._lock = {}, None, threading.RLock()

    # Triton's autotuner

    def autotuned(self, run: Callable[..., Any], autotuner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        outer, self._thread.autotuned = self._thread.autotuned, (autotuner, args, kwargs)
        try:
            compiled = run(autotuner, *args, **kwargs)
        finally:
            self._thread.autotuned = outer
        self._connection()[1].define(autotuner)  # only now does it hold no tensors
        return compiled

    def benchmark(self, bench: Callable[..., Any], autotuner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Time a config for Triton's autotuner. That is no part of the program's steady work, so it is not counted."""
        self._thread.is_benchmarking = True
        try:
            with self._connection()[0].not_counting():
                return bench(autotuner, *args, **kwargs)
        finally:
            self._thread.is_benchmarking = False

    # Every launch

    def launch(self, kernel: Any, grid: Any, args: Sequence[Any], kwargs: dict[str, Any], is_tuned: bool) -> Any:
        run, slot = functools.partial(triton_launch, kernel, grid, args, kwargs), None
        if not self._thread.is_benchmarking:
            with suppress(Exception):  # the call has a mistake, which Triton reports
                call = self._call(kernel, grid, args, kwargs, is_tuned)
                slot = self._slot(call)
        if slot is None:
            return run()
        tally, sender = slot.tally, self._connection()[0]
        is_new, is_on_gpu = not (tally.calls or tally.captured), not is_interpreted(kernel)
        is_captured = is_on_gpu and torch.cuda.is_current_stream_capturing()
        # With no CUPTI, calls 2, 3, 5, 9 and so on are timed. The first one waits for its compile.
        if not is_on_gpu or not (sender.times_the_gpu or is_captured or is_new or tally.calls & (tally.calls - 1)):
            run = functools.partial(_timed, run, tally, is_on_gpu)
        compiled = slot.sampler.launch(run, call, tally, is_new, is_captured) if slot.sampler else run()
        tally.calls += not is_captured
        tally.captured += is_captured
        if is_new:
            tally.symbol = getattr(compiled, "name", "")
            sender.send(tally)
        return compiled

    def _call(self, kernel: Any, grid: Any, args: Sequence[Any], kwargs: dict[str, Any], is_tuned: bool) -> Call:
        if _ATTRIBUTE not in kernel.__dict__:
            setattr(kernel, _ATTRIBUTE, LaunchDescriber(kernel))
        described: Described = kernel.__dict__[_ATTRIBUTE](grid, args, kwargs)
        if (outer := self._thread.autotuned) and under_heuristics(outer[0].fn) is kernel and not is_tuned:
            given = {name: value for name, value in outer[2].items() if name not in ("grid", "warmup")}
            return Call(AUTOTUNED, kernel, outer[0], grid, outer[1], given, described)
        return Call(DECORATED if is_tuned else HARD_CODED, kernel, kernel, grid, args, kwargs, described)

    def _slot(self, call: Call) -> _Slot:
        frame, grid = _launching_frame(), grid_buckets(call.described.grid)
        outer = triton_cache_key(call.owner, call.args, call.kwargs) if call.kind == AUTOTUNED else call.kind
        place = call.kernel.__dict__[_ATTRIBUTE], id(frame.f_code), frame.f_lasti
        try:
            identity: Hashable = place, outer, call.described.key
            slot = self._slots.get(identity)
        except TypeError:  # an argument has no hash
            slot = self._slots.get(identity := (place, call.kind, grid))
        if slot is None:
            site = f"{os.path.abspath(frame.f_code.co_filename)}:{frame.f_lineno}"
            tally = Tally(_kernel_id(call), site, grid)
            with self._lock:
                sampler = self._connection()[1].sampler(call, tally)
                slot = self._slots.setdefault(identity, _Slot(tally, sampler, frame.f_code))
        return slot


def _kernel_id(call: Call) -> KernelId:
    function = call.kernel.fn
    return KernelId(kernel_name(call.kernel), call.kind, main_module(function.__module__), constant_names(function))


def _tallies(slots: dict[Hashable, _Slot]) -> list[Tally]:
    """Return copies of the tallies, which other threads may go on changing while these are sent."""
    tallies = (slot.tally for slot in list(slots.values()))
    return [replace(tally, sizes=dict(tally.sizes), durations=list(tally.durations)) for tally in tallies]


def _launching_frame() -> FrameType:
    """Return the innermost frame that is neither Triton's nor the tuner's."""
    frame = sys._getframe(3)
    while frame.f_back and frame.f_code.co_filename.startswith(_LAUNCHERS):
        frame = frame.f_back
    return frame


def _timed(run: Callable[[], Any], tally: Tally, is_on_gpu: bool) -> Any:
    """Launch, and note how long that takes. On the interpreter, the first calls are enough."""
    if not is_on_gpu:
        start, compiled = time.perf_counter(), run()
        if len(tally.durations) < _MOST_DURATIONS:
            tally.durations.append(1e6 * (time.perf_counter() - start))
        return compiled
    results: list[Any] = []
    tally.durations.append(time_once(lambda: results.append(run())))
    return results[0]
