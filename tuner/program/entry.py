"""Takes over a process of the program once it has imported Triton. The rest is imported at its first use of the GPU."""

import functools
from importlib import import_module
from typing import Any

from tuner.startup.sitecustomize import RUN, after_import
from tuner.targets.patching import patch


def enter(mode: str) -> None:
    """Apply the stored results if `mode` is `RUN`. Otherwise record, for the command that listens in that folder."""
    if mode == RUN:
        return patch()
    from tuner.runtime.triton_api.autotuner import watch_autotuners
    from tuner.runtime.triton_api.interception import intercept_launches

    @functools.cache
    def observer() -> Any:
        return import_module("tuner.program.observer").Observer(mode)

    intercept_launches(lambda *call: observer().launch(*call))
    watch_autotuners(lambda *call: observer().autotuned(*call), lambda *call: observer().benchmark(*call))
    after_import("torch", lambda torch: torch.cuda._lazy_call(lambda: observer().start()))
