"""The one module that touches Triton's private interfaces. They are the same from 3.6 to 3.9."""

import copy
import functools
import inspect
import re
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.autotuner import autotune as triton_autotune
from triton.runtime.cache import triton_key
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import ConstexprFunction, JITFunction, KernelInterface, create_function_from_signature

from tuner.core.device import Device
from tuner.core.plan import Launch
from tuner.core.tensors import TensorSpec
from tuner.forks import ProcessLock
from tuner.runtime.arguments import with_tensors

__all__ = ["Autotuner", "Heuristics", "KernelInterface", "OutOfResources", "triton_autotune"]


class CannotRun(Exception):
    """An earlier run of a config has raised one of the errors below."""


# The errors by which Triton's own autotuner passes a config over.
UNFIT = (OutOfResources, CompileTimeAssertionFailure, PTXASError, CannotRun)

_PRINTING = re.compile("DUMP|DEBUG|TIMING|DIAGNOSTICS|REPRODUCER|LINE_INFO|_LOC$")

# The interpreter patches `triton.language` and keeps the current program's index in a global.
_interpreter_lock = ProcessLock()
# Triton unloads a kernel that is no longer referenced, even if a CUDA graph still launches it.
_loaded: dict[tuple[Any, int], Any] = {}
_watchers: dict[int, list[Callable[..., None]]] = {}  # by thread
_watchers_lock = ProcessLock()
_unwatched: dict[Any, Callable[..., Any]] = {}


def interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


def warm_up() -> None:
    """Hash Triton's own files now (a second or two), so that forked processes need not."""
    triton_key()


def compiler_settings() -> dict[str, str]:
    """The environment variables that are set and change what Triton compiles, but not those that only print."""
    return {name: value for name, value in get_cache_invalidating_env_vars().items() if not _PRINTING.search(name)}


def error_summary(error: BaseException) -> str:
    # Triton wraps an error once for each device function that it passes through.
    seen = {id(error)}
    while error.__cause__ is not None and id(error.__cause__) not in seen:
        seen.add(id(error := error.__cause__))
    try:
        text = str(getattr(error, "error_message", None) or error)
    except Exception:
        text = "(its text cannot be shown)"
    return f"{type(error).__name__}: {' '.join(text.split())[:400]}"


def is_kernel(value: Any) -> bool:
    return isinstance(value, JITFunction) or is_interpreted(value)


def is_interpreted(kernel: Any) -> bool:
    return type(kernel).__name__ == "InterpretedFunction"


def decorator_of(value: Any) -> Callable[[Any], Any] | None:
    """What makes a kernel, a device function or a compile-time function again from its `fn`. None for other values."""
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
    """Those of a kernel's `fn`. An interpreted kernel keeps no list of them."""
    return inspect.signature(function).parameters


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in parameters_of(function).values())


def named_arguments(function: Callable[..., Any], args: Sequence[Any]) -> dict[str, Any]:
    """Positional arguments by name. A `*args` parameter gets a tuple of the rest."""
    named: dict[str, Any] = {}
    for at, (name, each) in enumerate(parameters_of(function).items()):
        if each.kind is each.VAR_POSITIONAL:
            return named | {name: tuple(args[at:])}
        if at < len(args) and each.kind < each.KEYWORD_ONLY:
            named[name] = args[at]
    return named


def positional_arguments(function: Callable[..., Any], values: Sequence[Any]) -> list[Any]:
    """From the values of `named_arguments`, back to a call's."""
    pairs = zip(parameters_of(function).values(), values, strict=False)
    return [each for own, value in pairs for each in (value if own.kind is own.VAR_POSITIONAL else [value])]


@functools.lru_cache(maxsize=1024)
def constant_names(function: Callable[..., Any]) -> tuple[str, ...]:
    """The parameters that Triton takes for compile-time constants."""
    return tuple(name for name, each in parameters_of(function).items() if "constexpr" in str(each.annotation))


def own_options(kernel: Any) -> dict[str, Any]:
    """The options under which a `Binary` is the very one that `kernel[grid]` would compile."""
    debug = getattr(kernel, "debug", None) or triton.knobs.runtime.debug
    mode = triton.knobs.compilation.instrumentation_mode
    return {"enable_fp_fusion": None, "debug": debug, "instrumentation_mode": mode}


def given_benchmark(autotuner: Autotuner) -> Callable[..., Any] | None:
    """The user's `do_bench`, or the one that Triton makes of `warmup`, `rep` and `use_cuda_graph`."""
    return autotuner._do_bench


def benchmark_options(autotuner: Autotuner) -> tuple[Any, ...]:
    return autotuner.num_warmups, autotuner.num_reps, autotuner.use_cuda_graph


def pruned_configs(autotuner: Autotuner, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    own = copy.copy(autotuner)  # it keeps a call's arguments on itself
    own.nargs = dict(zip(own.arg_names, args, strict=False))
    if isinstance(share := own.configs_top_k, float) and share <= 1:
        own.configs_top_k = max(int(len(own.configs) * share), 1)
    return list(own.prune_configs({**kwargs, "grid": grid, "warmup": False}))


def tritons_key(autotuner: Autotuner, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """That of its `cache`."""
    names = autotuner.arg_names
    named = dict(zip(names, args, strict=False)) | {name: each for name, each in kwargs.items() if name in names}
    dtypes = (str(each.dtype) for each in named.values() if hasattr(each, "dtype"))
    return *(named[name] for name in autotuner.keys if name in named), *dtypes


def has_own_benchmark(autotuner: Autotuner) -> bool:
    return type(autotuner)._bench is not Autotuner._bench or type(autotuner).do_bench is not Autotuner.do_bench


def own_hooks(autotuner: Autotuner) -> list[Any]:
    """The `pre_hook` and `post_hook` that its user or its subclass gave. None where it only resets and restores."""
    resets = autotuner.reset_to_zero or autotuner.restore_value
    hooks = [
        (autotuner.pre_hook, autotuner.user_defined_pre_hook),
        (autotuner.post_hook, autotuner.user_defined_post_hook),
    ]
    return [
        hook if given or not (resets or getattr(hook, "__module__", None) == Autotuner.__module__) else None
        for hook, given in hooks
    ]


def launch_watchers(kernel: JITFunction) -> Callable[[], Any]:
    """A function whose result is true while a hook expects to hear of each launch, or another binary is called for."""
    runtime, compilation, before = triton.knobs.runtime, triton.knobs.compilation, kernel.pre_run_hooks
    debug, own_debug, mode = runtime.debug, kernel.debug, compilation.instrumentation_mode
    stages = runtime.add_stages_inspection_hook
    return lambda: (
        before
        or getattr(runtime.launch_enter_hook, "calls", runtime.launch_enter_hook)
        or getattr(runtime.launch_exit_hook, "calls", runtime.launch_exit_hook)
        or runtime.debug != debug
        or kernel.debug != own_debug
        or compilation.instrumentation_mode != mode
        or runtime.add_stages_inspection_hook is not stages
    )


def direct_launch(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """A function that takes a grid's three lengths, a stream, these arguments, and then the kernel's own.

    For a kernel with no scratch memory, `run` only rearranges its arguments, in a way that each
    version has of its own. So one call records that order, and later calls skip `run`.
    """
    run, fixed = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
    needs = ("global_scratch_size", "profile_scratch_size", "gsan_enabled")
    if type(run).__name__ != "CudaLauncher" or any(getattr(run, name, 0) for name in needs):
        return run, fixed
    probe, own = copy.copy(run), object()
    seen: list[Any] = []
    probe.launch = lambda *arguments: seen.extend(arguments[4:])
    probe(1, 1, 1, 0, *fixed, own)
    *between, last = seen
    if last is own:
        return run.launch, tuple(between)
    return lambda x, y, z, stream, *arguments: run.launch(x, y, z, stream, *between, arguments), ()


def through_triton(kernel: Any, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if not is_interpreted(kernel):
        return kernel.run(*args, grid=grid, warmup=False, **kwargs)
    with _corrected_interpreter():
        return kernel.run(*args, grid=grid, warmup=False, **kwargs)


def preload(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Compile and load what a launch with these arguments runs. Only their tensors' dtypes and addresses are read."""
    if not is_interpreted(kernel):
        direct_launch(kernel.run(*args, grid=None, warmup=True, **kwargs))


def interpret(launch: Launch, tensors: Mapping[str, Any]) -> None:
    with _corrected_interpreter():
        launch.kernel[launch.grid](**with_tensors(launch.args, tensors))


class _MemoryAccess(BaseException):
    """Ends a run that must touch no memory."""


def check_static_asserts(launch: Launch, specs: Mapping[str, TensorSpec]) -> None:
    """The interpreter's nearest to a compile: it runs one program up to its first access to memory."""
    from unittest.mock import Mock, patch

    from triton.runtime.interpreter import interpreter_builder

    accesses = ("create_masked_load", "create_masked_store", "create_atomic_cas", "create_atomic_rmw")
    stops = dict.fromkeys(accesses, Mock(side_effect=_MemoryAccess))
    tensors = {name: torch.empty(0, dtype=spec.dtype) for name, spec in specs.items()}
    try:
        with _corrected_interpreter(), patch.multiple(interpreter_builder, **stops):
            launch.kernel[(1,)](**with_tensors(launch.args, tensors))
    except _MemoryAccess:
        pass
    except Exception as error:  # any other is left to the real launch
        if is_unfit(error):
            raise CompileTimeAssertionFailure(None, None, error_summary(error).partition(": ")[2]) from error


def is_unfit(error: BaseException) -> bool:
    """Whether it is one of `UNFIT`, or what the interpreter makes of a `static_assert`."""
    cause = error
    while cause.__cause__:
        cause = cause.__cause__
    frames = traceback.extract_tb(cause.__traceback__)
    return isinstance(error, UNFIT) or (bool(frames) and "static_assert" in frames[-1].name)


@contextmanager
def watching_launches(watch: Callable[[Any, Sequence[Any], dict[str, Any]], None]) -> Iterator[None]:
    """`watch` gets the kernel and the arguments before each launch that this thread makes through Triton."""
    from triton.runtime.interpreter import InterpretedFunction

    def watched(run: Callable[..., Any]) -> Callable[..., Any]:
        def watched_run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            if (own := _watchers.get(threading.get_ident())) and not warmup:
                for each in own:
                    each(kernel, args, kwargs)
            with _corrected_interpreter() if own and is_interpreted(kernel) else nullcontext():
                return run(kernel, *args, grid=grid, warmup=warmup, **kwargs)

        return watched_run

    thread = threading.get_ident()
    with _watchers_lock:
        if not _watchers:
            for kind in (JITFunction, InterpretedFunction):
                _unwatched[kind], kind.run = kind.run, watched(kind.run)
        _watchers.setdefault(thread, []).append(watch)
    try:
        yield
    finally:
        with _watchers_lock:
            _watchers[thread].pop()
            if not _watchers[thread]:
                del _watchers[thread]
            for kind, run in () if _watchers else _unwatched.items():
                kind.run = run


@contextmanager
def _corrected_interpreter() -> Iterator[None]:
    """For one launch."""
    from unittest.mock import patch

    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    with _interpreter_lock:
        options, cast, dot = builder.options, builder.cast_impl, builder.create_dot
        patch_tensor, patch_language = interpreter._patch_lang_tensor, interpreter._patch_lang
    patched: set[int] = set()

    def cast_as_a_gpu_does(source: Any, target: Any) -> Any:
        # The interpreter truncates fp32 to bf16, where a GPU rounds, and garbles other dtypes.
        if target.scalar != tl.bfloat16 or source.dtype.scalar == tl.bfloat16:
            return cast(source, target)
        bits = torch.tensor(source.data.copy()).bfloat16().view(torch.uint16).numpy()
        return interpreter.TensorHandle(bits, tl.bfloat16)

    def dot_of_values(a: Any, b: Any, *rest: Any) -> Any:
        # The interpreter multiplies the bits of bf16 operands as integers.
        return dot(*(cast(each, tl.float32) if each.dtype.scalar == tl.bfloat16 else each for each in (a, b)), *rest)

    def maximum_of_numbers(a: Any, b: Any) -> Any:
        # A GPU's maximum skips NaN, and the interpreter's returns it.
        return builder.binary_op(a, b, np.fmax)

    def allow_run_time_loops(tensor: Any, scope: Any) -> None:
        # Triton 3.6 takes int() of a one-element array, which numpy 2.4 refuses.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def patch_once(function: Any) -> Any:
        # The interpreter patches the whole language again for each call of a device function, which is half its time.
        if id(function.__globals__) not in patched:
            patched.add(id(function.__globals__))
            return patch_language(function)

    # Outside debug mode the overflow checks report nothing, yet they are most of the interpreter's time.
    options = replace(options, sanitize_overflow=options.debug)
    corrected: dict[str, Any] = {
        "cast_impl": cast_as_a_gpu_does,
        "create_dot": dot_of_values,
        "create_maxnumf": maximum_of_numbers,
    }
    with (
        _interpreter_lock,
        patch.multiple(builder, options=options, **corrected),
        patch.multiple(interpreter, _patch_lang_tensor=allow_run_time_loops, _patch_lang=patch_once),
        np.errstate(all="ignore"),
    ):
        yield


@dataclass(frozen=True)
class _Pointer:
    """What Triton asks of a tensor when it specialises a kernel."""

    spec: TensorSpec

    @property
    def dtype(self) -> Any:
        return self.spec.dtype

    def data_ptr(self) -> int:
        return self.spec.alignment

    def ptr_range(self) -> int:
        return self.spec.span * self.spec.dtype.itemsize


class IrOperation(NamedTuple):
    """Values are known by their ids."""

    name: str
    operands: list[int]
    results: list[int]
    carried: list[list[int]]  # for each of its blocks: the arguments, then the operands of the last operation


class Binary:
    """A launch, specialised as Triton would for tensors like `specs`. Launches with one `key` share a binary."""

    def __init__(self, launch: Launch, specs: Mapping[str, TensorSpec], device: Device) -> None:
        self._kernel = launch.kernel
        self._target = GPUTarget(device.backend, device.arch, device.warp_size)
        # Triton's own default for fused multiply-adds changes between versions.
        self._options = {"enable_fp_fusion": True, **launch.options}
        arguments = with_tensors(launch.args, {name: _Pointer(spec) for name, spec in specs.items()})
        positional, parameters = [], self._kernel.signature.parameters
        if any(each.kind is each.VAR_POSITIONAL for each in parameters.values()):
            *before, rest = (arguments.pop(name) for name, each in parameters.items() if each.kind < each.KEYWORD_ONLY)
            positional = [*before, *rest]
        self._bound, self._specialisation, _ = _binder(self._kernel, self._target)(*positional, **arguments)
        # Two functions can print alike, so those passed as arguments stand in the key as themselves.
        functions = (self._kernel, *filter(is_kernel, launch.args.values()))
        self.key = (functions, repr(self._specialisation), repr(sorted(self._options.items())))

    @property
    def name(self) -> str:
        """Like `key`, but the same in every process."""
        functions, *rest = self.key
        return repr([*(each.cache_key for each in functions), *rest])

    def compile(self) -> Any:
        """Compile, or fetch from Triton's cache on disk. No GPU is needed."""
        options, signature, constants, attributes = self._kernel._pack_args(
            make_backend(self._target), dict(self._options), self._bound, self._specialisation, self._options
        )
        source = _source_type(self._kernel)(self._kernel, signature, constants, attributes)
        return triton.compile(source, target=self._target, options=vars(options))

    def ttir(self) -> tuple[list[int], list[IrOperation]] | None:
        """The kernel's pointer and descriptor arguments in order, and all operations. None if it has no TTIR."""
        compiled, context = self.compile(), ir.context()
        if "ttir" not in compiled.asm:
            return None
        ir.load_dialects(context)
        make_backend(self._target).load_dialects(context)
        with tempfile.NamedTemporaryFile("w", suffix=".ttir") as file:
            file.write(compiled.asm["ttir"])
            file.flush()
            module = ir.parse_mlir_module(file.name, context)
        operations: list[IrOperation] = []
        blocks: dict[int, dict[int, list[list[int]]]] = {}  # by region

        def visit(each: Any) -> None:  # it comes to an operation after those inside it
            operands = [each.get_operand(at).id() for at in range(each.get_num_operands())]
            results = [each.get_result(at).id() for at in range(each.get_num_results())]
            inside = (blocks.get(each.get_region(at).id(), {}) for at in range(each.get_num_regions()))
            carried = [values for region in inside for pair in region.values() for values in pair]
            operations.append(IrOperation(each.get_name(), operands, results, carried))
            if block := each.get_block():
                arguments = [block.get_argument(at).id() for at in range(block.get_num_arguments())]
                blocks.setdefault(block.get_parent().id(), {})[block.id()] = [arguments, operands]

        module.walk(visit)
        entry = module.get_function(module.get_entry_func_name())
        arguments = map(entry.args, range(entry.get_num_args()))
        pointers = [each.id() for each in arguments if str(each.get_type()).startswith(("!tt.ptr", "!tt.tensordesc"))]
        return pointers, [each for each in operations if each.name not in ("tt.func", "builtin.module")]

    def resources(self, index: int) -> tuple[int, int, int]:
        """Its registers, spills and bytes of shared memory, on the current GPU, whose index is given."""
        compiled = self._loaded(index)
        return compiled.n_regs, compiled.n_spills, compiled.metadata.shared

    def load(self, index: int, grid: tuple[int, ...]) -> tuple[Callable[..., None], list[Any], dict[str, int]]:
        """Load onto the current GPU, whose index is given.

        Returns a function, its arguments, and the positions among them that the caller fills in: one
        for each kernel parameter, by name, and the stream's under "".
        """
        run, fixed = direct_launch(self._loaded(index))
        head = [*(*grid, 1, 1)[:3], None, *fixed]
        positions = {"": 3} | {name: len(head) + at for at, name in enumerate(self._bound)}
        return run, [*head, *self._bound.values()], positions

    def _loaded(self, index: int) -> Any:
        if (self.key, index) not in _loaded:
            compiled = self.compile()
            direct_launch(compiled)  # Triton raises only at the first load of a binary that is too large
            _loaded.setdefault((self.key, index), compiled)
        return _loaded[self.key, index]


def _source_type(kernel: JITFunction) -> type[ASTSource]:
    if not is_gluon(kernel):
        return ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource

    return GluonASTSource


@functools.cache
def _binder(kernel: JITFunction, target: GPUTarget) -> Callable[..., Any]:
    return create_function_from_signature(kernel.signature, kernel.params, make_backend(target))
