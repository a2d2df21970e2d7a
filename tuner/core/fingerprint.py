"""The fingerprint of a stored trial or winner. The result is valid for as long as its fingerprint is unchanged."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tuner.core.device import Device

CURRENT = "current"  # what the loader puts in place of an earlier release's fingerprint that still holds
_TEXT = re.compile(r"(\w*):(\w*):(\w*):(\w+):(\w{1,16}):([1-9]\d{0,4}):([1-9]\d{0,2})", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class Fingerprint:
    """Three digests, and the hardware for which the launches were planned, so that any machine can plan them again."""

    code: str  # the device code, with all that it calls
    checks: str  # the reference, the tolerance and the clock
    launches: str  # their grids, arguments and options
    device: Device

    def __str__(self) -> str:
        device = self.device
        hardware = f"{device.backend}:{device.arch}:{device.processors}:{device.warp_size}"
        return f"{self.code}:{self.checks}:{self.launches}:{hardware}"

    @classmethod
    def parse(cls, text: str, device_name: str = "") -> Self | None:
        """Parse a stored fingerprint. Return None if the text has another form, such as an earlier release's."""
        if not (found := _TEXT.fullmatch(text)):
            return None
        code, checks, launches, backend, arch, processors, warp_size = found.groups()
        device = Device(
            name=device_name,
            backend=backend,
            arch=int(arch) if arch.isdecimal() else arch,
            processors=int(processors),
            warp_size=int(warp_size),
        )
        return cls(code=code, checks=checks, launches=launches, device=device)


def version_of(text: str) -> str:
    """Return the code and checks digests of a stored fingerprint, which all candidates of one kernel share."""
    return ":".join(text.split(":")[:2])


def code_of(text: str) -> str:
    """Return the code's digest in a stored fingerprint."""
    return text.partition(":")[0]


def named_files(options: Mapping[str, Any]) -> dict[str, str]:
    """Return a digest of the files' contents for each Triton option that names files to compile."""
    if options.keys().isdisjoint(("ir_override", "extern_libs")):
        return {}
    paths = {
        "ir_override": [options.get("ir_override")],
        "extern_libs": dict(options.get("extern_libs") or {}).values(),
    }
    contents = {
        name: [Path(file).read_bytes() for file in files if file and os.path.isfile(file)]
        for name, files in paths.items()
    }
    return {name: hashlib.sha256(b"".join(blobs)).hexdigest()[:8] for name, blobs in contents.items() if blobs}
