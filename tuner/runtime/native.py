"""Building native.c as Triton builds its own modules, and describing launches to it."""

import ctypes
import struct
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tuner import settings
from tuner.forks import ProcessLock
from tuner.runtime.torch_api import PLAIN_TENSORS, current_device, current_stream, is_deterministic
from tuner.runtime.triton_api.compiler import build_c_module
from tuner.runtime.triton_api.launching import plain_launch

_MOST_PARAMETERS = 128
_SCALARS = {"i32": int, "i64": int, "u1": bool, "i1": bool, "fp32": float}

_lock = ProcessLock()
_built: list[Any] = []


class CallArgument(NamedTuple):
    """A kernel parameter whose value each call supplies at this position, always with this type."""

    position: int
    kind: type


def native_module() -> Any:
    """Return the C launcher module, or None where it cannot be built or used (as on AMD) and Python must launch."""
    if settings.is_disabled():  # building it starts a compiler
        return None
    with _lock:
        if not _built:
            try:
                launch = ctypes.cast(ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx, ctypes.c_void_p).value
                _built.append(None if torch.version.hip else connected(launch, current_device, current_stream))
            except Exception:
                _built.append(None)
        return _built[0]


def connected(launch: int | None, device: Callable[[], int], stream: Callable[[int], int]) -> Any:
    """Build the C module and connect it to torch and to `launch`, the address of `cuLaunchKernelEx`."""
    source = f"// torch {torch.__version__}\n{Path(__file__).with_suffix('.c').read_text()}"  # rebuild for a new torch
    module = build_c_module("tuner_native", source, str(Path(torch.__file__).with_name("include")))
    module.connect(launch, torch.Tensor.__dlpack_c_exchange_api__, *PLAIN_TENSORS, device, stream, is_deterministic)
    return module


def native_launch(compiled: Any, values: Mapping[str, Any], grid: Sequence[int] = ()) -> bytes | None:
    """Pack a `Launch` struct of native.c, or return None if the launch needs Triton's launcher.

    Each of the `values` is a `CallArgument` or a constant.
    """
    if (launch := plain_launch(compiled)) is None:
        return None
    passed = [parameter for name, kind in launch.types.items() for parameter in _passed(kind, values.get(name))]
    if None in passed or len(passed) > _MOST_PARAMETERS:
        return None
    head = launch.function, launch.threads, launch.shared_bytes, launch.is_dependent, *(*grid, 1, 1, 1)[:3], len(passed)
    return array("q", [*head, *(word for parameter in passed for word in parameter or ())]).tobytes()


def _passed(kind: Any, value: Any) -> Iterator[tuple[int, int] | None]:
    """Yield (position, constant) for each parameter that an argument becomes, or None if native.c cannot pass it."""
    if isinstance(kind, tuple):
        is_constant = isinstance(value, tuple) and not isinstance(value, CallArgument)
        yield from (
            (parameter for pair in zip(kind, value, strict=True) for parameter in _passed(*pair))
            if is_constant
            else [None]
        )
    elif kind != "constexpr":
        fitting = PLAIN_TENSORS if kind.startswith("*") else (_SCALARS.get(kind),)
        if isinstance(value, CallArgument):
            yield (value.position, 0) if value.kind in fitting else None
        else:
            yield (-1, _bits(value)) if type(value) in ((int,) if kind.startswith("*") else fitting) else None


def _bits(value: float) -> int:
    return struct.unpack("I", ctypes.c_float(value))[0] if type(value) is float else int(value)
