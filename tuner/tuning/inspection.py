"""What this process can tell of a stored entry without a call. It knows only its own operations and GPUs."""

from collections.abc import Mapping
from typing import Any, cast

import torch

from tuner.errors import ArgumentError
from tuner.registry.device import Device
from tuner.registry.family import Instance
from tuner.registry.operation import Catalogue
from tuner.registry.problem import Problem
from tuner.runtime.devices import toolchain, tuning_device
from tuner.storage.schema import Subject, Winner
from tuner.tuning.entries import restored


def gpus() -> list[torch.device]:
    return [torch.device("cuda", at) for at in range(torch.cuda.device_count())]


class _NeedsDevice(BaseException):
    """No `except Exception` in a rule hides it."""


class _Elsewhere:
    """A GPU of which only the name is known."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __getattr__(self, name: str) -> Any:
        raise _NeedsDevice


class Inspector:
    def __init__(self, catalogues: Mapping[str, Catalogue]) -> None:
        self.catalogues = catalogues
        # The first of each model, and the interpreter.
        self.locations = {tuning_device(each): each for each in (*reversed(gpus()), torch.device("cpu"))}
        self.devices = {device.name: device for device in self.locations}

    def staleness(self, subject: Subject, winner: Winner) -> str | None:
        """What has changed since it was tuned: "source" or "toolchain"."""
        catalogue, device = self.catalogues.get(subject.operation), self.devices.get(subject.device)
        if catalogue and winner.fingerprint not in catalogue.fingerprints.values():
            return "source"
        return "toolchain" if device and toolchain(device) != subject.toolchain else None

    def objection(self, subject: Subject, winner: Winner) -> str | None:
        """Why the space or a rule refuses a winner of the present source. One of other source is never run as it is."""
        catalogue = self.catalogues.get(subject.operation)
        if catalogue is None or self.staleness(subject, winner) == "source":
            return None
        try:
            instance = catalogue.resolve(winner.instance)
        except ArgumentError as error:
            return str(error)
        problem = restored(catalogue, subject)
        device = self.devices.get(subject.device) or cast(Device, _Elsewhere(subject.device))
        return None if problem is None else _refusal(catalogue, problem, instance, device)


def _refusal(catalogue: Catalogue, problem: Problem, instance: Instance, device: Device) -> str | None:
    """A rule that asks about an absent GPU is left to dispatch."""
    skipped = False
    for rule in catalogue.rules(instance.family):
        try:
            if refusal := rule.check(problem, instance.config, device):
                return refusal
        except _NeedsDevice:
            skipped = True
        except Exception as error:  # a rule may rely on those before it
            return None if skipped else f"its problem is malformed: rule {rule.name} raised {error!r}"
    return None
