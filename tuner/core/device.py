"""The description of the hardware that rules and plans are given."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Device:
    """A GPU model, Triton's interpreter, or a CPU on which only torch runs."""

    name: str
    backend: str  # "cuda", "hip", "interpreter" or "cpu"
    arch: int | str = 0  # as Triton names it: 90, "gfx942"
    processors: int = 1  # SMs or compute units
    warp_size: int = 32

    @property
    def is_gpu(self) -> bool:
        return self.backend in ("cuda", "hip")


INTERPRETER = Device(name="interpreter", backend="interpreter")
CPU = Device(name="cpu", backend="cpu")
