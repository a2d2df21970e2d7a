"""Which device a tensor is on, and which software runs it."""

import ctypes
import functools

import torch
import triton

from tuner.core.device import CPU, INTERPRETER, Device
from tuner.errors import ArgumentError
from tuner.runtime.triton_api.compiler import compiler_settings
from tuner.runtime.triton_api.kernels import interpreting


def running_device(location: torch.device) -> Device:
    """Return the device that runs a call on tensors at `location` in this process."""
    if location.type not in ("cuda", "cpu"):
        raise ArgumentError(f"expected tensors on a GPU or the CPU, got {location}")
    if interpreting():
        return INTERPRETER
    return _gpu(location.index) if location.type == "cuda" else CPU


def tuning_device(location: torch.device) -> Device:
    """Return the device that tunes for tensors at `location`. Workers can interpret even if this process cannot."""
    device = running_device(location)
    return INTERPRETER if device is CPU else device


def default_location() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def current_location() -> torch.device:
    """Return the torch device on which Triton would launch now."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def gpu_id(location: torch.device) -> str:
    """Return a GPU's UUID, which is the same in every process, whichever GPUs are visible to it."""
    return str(torch.cuda.get_device_properties(location).uuid)


def is_capturing(location: torch.device) -> bool:
    """Return whether launches are being captured into a CUDA graph."""
    return location.type == "cuda" and torch.cuda.is_current_stream_capturing()


def toolchain(device: Device) -> str:
    """Describe the software versions and compiler settings that can affect a timing."""
    parts = [f"triton {triton.__version__}", f"torch {torch.__version__}"]
    if device.backend == "cuda":
        parts.append(f"driver {_driver_version()}")
    return ", ".join([*parts, *(f"{name}={value}" for name, value in sorted(compiler_settings().items()))])


@functools.cache
def _driver_version() -> str:
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


@functools.cache
def _gpu(index: int) -> Device:
    properties = torch.cuda.get_device_properties(index)
    hip = torch.version.hip is not None
    return Device(
        name=properties.name,
        backend="hip" if hip else "cuda",
        arch=properties.gcnArchName.partition(":")[0] if hip else 10 * properties.major + properties.minor,
        processors=properties.multi_processor_count,
        warp_size=properties.warp_size,
    )
