"""What this process can tell of a stored entry without a call. It knows only its own operations and GPUs."""

from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import torch

from tuner.core.device import Device
from tuner.core.family import Config, Instance, Rule
from tuner.core.operation import Target
from tuner.core.problem import Problem
from tuner.core.space import Space
from tuner.errors import ArgumentError
from tuner.runtime.devices import toolchain, tuning_device
from tuner.storage.schema import CaseKey, Winner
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


class _WithoutDevice(Target):
    """Its rules pass whatever they cannot judge without the GPU, or without a rule that needs it."""

    def rules(self, family: str) -> tuple[Rule, ...]:
        return tuple(Rule(name=rule.name, check=partial(self._lenient, rule)) for rule in super().rules(family))

    @staticmethod
    def _lenient(rule: Rule, problem: Problem, config: Config, device: Device) -> str | None:
        try:
            return rule.check(problem, config, device)
        except (_NeedsDevice, Exception):
            return None


class Inspector:
    def __init__(self, targets: Mapping[str, Target]) -> None:
        self.targets = targets
        # The first of each model, and the interpreter.
        self.locations = {tuning_device(each): each for each in (*reversed(gpus()), torch.device("cpu"))}
        self.devices = {device.name: device for device in self.locations}

    def staleness(self, subject: CaseKey, winner: Winner) -> str | None:
        """What has changed since it was tuned: "source" or "toolchain"."""
        target, device = self.targets.get(subject.operation), self.devices.get(subject.device)
        if target and winner.fingerprint not in target.fingerprints.values():
            return "source"
        return "toolchain" if device and toolchain(device) != subject.toolchain else None

    def objection(self, subject: CaseKey, winner: Winner) -> str | None:
        """Why the space or a rule refuses a winner of the present source. One of other source is never run as it is."""
        target = self.targets.get(subject.operation)
        if target is None or self.staleness(subject, winner) == "source":
            return None
        try:
            instance = target.resolve(winner.instance)
        except ArgumentError as error:
            return str(error)
        problem = restored(target, subject)
        return None if problem is None else _refusal(target, problem, instance, self._device(subject))

    def spaces(self, subject: CaseKey) -> list[Space]:
        """Each Triton family's, or none if the problem cannot be made here."""
        target = self.targets.get(subject.operation)
        if target is None or (problem := restored(target, subject)) is None:
            return []
        judge = target if subject.device in self.devices else _WithoutDevice(target.operation)
        try:
            return [Space(judge, family.name, problem, self._device(subject)) for family in judge.operation.families]
        except Exception:  # a table's key may describe a problem that no call can give
            return []

    def _device(self, subject: CaseKey) -> Device:
        return self.devices.get(subject.device) or cast(Device, _Elsewhere(subject.device))


def _refusal(target: Target, problem: Problem, instance: Instance, device: Device) -> str | None:
    """A rule that asks about an absent GPU is left to dispatch."""
    skipped = False
    for rule in target.rules(instance.family):
        try:
            if refusal := rule.check(problem, instance.config, device):
                return refusal
        except _NeedsDevice:
            skipped = True
        except Exception as error:  # a rule may rely on those before it
            return None if skipped else f"its problem is malformed: rule {rule.name} raised {error!r}"
    return None
