"""A helper that is a copy of the caller, made before CUDA starts. It spares a first tuning the import of torch.

It does nothing until a tuning needs it. Where a fork is not safe, a tuning starts a new Python instead.
"""

import ctypes
import gc
import importlib
import os
import resource
import select
import signal
import site
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

from tuner import settings
from tuner.processes import Process
from tuner.workers.helper import TIMING_JOBS, Helper, has_helper, may_have_gpu, use_helper

_UNUSED_SECONDS = 600  # an unused helper then exits, since the caller's writes gradually duplicate their shared pages
_MOST_KIB = 2 * 2**20  # of the caller's memory, all of which the copy would keep alive
_MOST_ALLOCATED, _MOST_OBJECTS = 256 * 2**20, 3_000_000  # torch and Triton take less than half of each
_SYSTEM = ("/usr/lib/", "/usr/lib64/", "/usr/share/", "/etc/")  # where locales and the like are mapped from
_KEPT = ("tuner", "torch", "triton", "numpy")

_has_tried = False


def start_early() -> None:
    """Start the slow set-up of a first tuning, so that it overlaps with the program's own loading.

    It imports neither torch nor Triton, since a script may set their environment variables first.
    """
    fork_helper()  # before any thread
    if may_have_gpu() and {"torch", "triton"} <= sys.modules.keys():
        from tuner.runtime.preparing import prepare_compiles

        prepare_compiles()


def fork_helper() -> None:
    """Fork the helper from this process if that is safe. Only the first call after torch's import tries."""
    global _has_tried
    torch, interpret = sys.modules.get("torch"), os.environ.get("TRITON_INTERPRET") == "1"
    if _has_tried or torch is None or _is_being_imported(torch):
        return
    _has_tried = True
    if has_helper() or not (interpret or may_have_gpu()) or not settings.may_tune() or not _is_plain(torch):
        return
    caller_end, helper_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with helper_end, suppress(OSError):
        child, reader = _fork_twice(partial(_wait_and_serve, helper_end.fileno(), os.getpid(), interpret))
        # BLAS ends its threads for a fork. Any other, such as CUDA's or OpenMP's, leaves the copy unusable.
        is_usable, helper = len(os.listdir("/proc/self/task")) == 1, _Grandchild(child, reader)
        if is_usable:
            return use_helper(_CopiedHelper(helper, caller_end), interpret)
    caller_end.close()  # which ends the copy


def _fork_twice(run: Callable[[], NoReturn]) -> tuple[int, int]:
    """Run a function in a child's child. Returns the child, which ends at once, and a pipe with the other's id."""
    reader, writer = os.pipe()
    with open(writer, "wb", buffering=0) as pipe, _silenced():
        if not (child := os.fork()):
            try:
                pipe.write(b"%d" % (os.fork() or run()))
            finally:
                os._exit(0)
    return child, reader


class _Grandchild(Process):
    """The copy. A thread collects the child between the two, so that the import does not wait for the second fork."""

    def __init__(self, child: int, reader: int) -> None:
        self._collecting = threading.Thread(target=self._collect, args=(child, reader), name="tuner-fork", daemon=True)
        self._collecting.start()

    def _collect(self, child: int, reader: int) -> None:
        with suppress(ChildProcessError):  # the program ignores SIGCHLD
            os.waitpid(child, 0)
        with open(reader, "rb") as pipe:
            super().__init__(int(pipe.read1() or 0))  # no process has the id 0

    def is_alive(self) -> bool:
        self._collecting.join()
        return super().is_alive()


@contextmanager
def _silenced() -> Iterator[None]:
    """Hide what libraries say of a fork, as tokenizers does in the child. The program has asked for none."""
    with open(os.dup(2), "wb") as stderr, open(os.devnull, "wb") as nothing, warnings.catch_warnings(action="ignore"):
        os.dup2(nothing.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)


def _is_plain(torch: Any) -> bool:
    """Return whether this process is small and single-threaded, with torch in the state that a new Python gives it."""
    return (
        threading.current_thread() is threading.main_thread()
        and threading.active_count() == 1
        and resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < _MOST_KIB
        and not _holds_data()
        and not torch.cuda.is_initialized()
        and torch.get_default_dtype() is torch.float32
        and torch.is_grad_enabled()
        and not (torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack())
        and not (torch._C._is_any_autocast_enabled() or torch.are_deterministic_algorithms_enabled())
        and torch.backends.cuda.matmul.fp32_precision in ("none", "ieee")
    )


class _Allocated(ctypes.Structure):
    """What glibc's `mallinfo` returns."""

    _fields_ = tuple((name, ctypes.c_uint) for name in ["a", "b", "c", "d", "mapped", "e", "f", "in_heap", "g", "h"])


def _holds_data() -> bool:
    """Return whether the program has loaded data or mapped a file. A copy would keep both, and a lock on the file."""
    (mallinfo := ctypes.CDLL(None).mallinfo).restype = _Allocated
    allocated = mallinfo()
    if allocated.mapped + allocated.in_heap > _MOST_ALLOCATED or sys.getallocatedblocks() > _MOST_OBJECTS:
        return True
    with open("/proc/self/maps", errors="replace") as maps:
        mappings = [(fields[5], fields[1]) for line in maps if len(fields := line.split(maxsplit=5)) > 5]
    code = {file for file, access in mappings if "x" in access or ".so" in os.path.basename(file)}
    return any(file.startswith("/") and not file.startswith(_SYSTEM) and file not in code for file, _ in mappings)


class _CopiedHelper(Helper):
    is_copy = True

    def __init__(self, process: Process, connection: socket.socket) -> None:
        super().__init__(process, connection)
        self._usable_until: float | None = time.monotonic() + _UNUSED_SECONDS - 10  # None once it has been started

    def start(self) -> bool:
        if self._usable_until is not None and time.monotonic() < self._usable_until:
            with suppress(OSError):
                self._socket.send(b"start")
                self._usable_until = None
        return super().start() and self._usable_until is None


def _wait_and_serve(descriptor: int, caller: int, interpret: bool) -> NoReturn:
    try:
        _detach(descriptor)
        watched = Process(caller)
        for _ in range(_UNUSED_SECONDS):
            if not watched.is_alive():
                break
            poller = select.poll()
            poller.register(descriptor, select.POLLIN)
            if poller.poll(1000):
                if os.read(descriptor, 64):
                    _forget_the_program(interpret)
                    importlib.import_module("tuner.workers.server").serve(descriptor, caller, TIMING_JOBS)
                break
    finally:
        os._exit(0)


def _detach(kept: int) -> None:
    """Drop the caller's pipes, sockets, locks, handlers and finalizers in the fork, except the descriptor `kept`."""
    gc.freeze()
    os.setsid()
    sys.settrace(None)
    sys.setprofile(None)
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)) or number == signal.SIGCHLD:
            signal.signal(number, signal.SIG_DFL)
    devnull = os.open(os.devnull, os.O_RDWR)
    for descriptor in {0, 1, 2, *map(int, os.listdir("/proc/self/fd"))} - {kept, devnull}:
        os.dup2(devnull, descriptor, inheritable=descriptor < 3)


def _forget_the_program(interpret: bool) -> None:
    """Drop the program's modules and settings. Workers import them anew, as they may be half imported or edited."""
    _forgotten.append((dict(sys.modules), sys.stdout, sys.stderr))
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    os.environ.update(TRITON_INTERPRET=str(int(interpret)), TUNER_ON_MISS="predict")
    settings.forget_overrides()
    warnings.resetwarnings()
    importlib._bootstrap._module_locks.clear()  # type: ignore[attr-defined]
    installed = (os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages())
    packages = set()
    for name, module in list(sys.modules.items()):
        package, file = name.partition(".")[0], _attribute(module, "__file__")
        if package in _KEPT:
            if name != "tuner" and _is_being_imported(module):
                del sys.modules[name]
        elif _is_being_imported(module) or (isinstance(file, str) and not file.startswith(installed)):
            packages.add(package)
    for name in [name for name in sys.modules if name.partition(".")[0] in packages - sys.stdlib_module_names]:
        del sys.modules[name]
    sys.modules["__main__"] = ModuleType("__main__")


_forgotten: list[object] = []


def _is_being_imported(module: object) -> bool:
    return getattr(_attribute(module, "__spec__"), "_initializing", False)


def _attribute(module: object, name: str) -> Any:
    """Read a module's attribute without triggering a lazy import."""
    return object.__getattribute__(module, "__dict__").get(name) if issubclass(type(module), ModuleType) else None
