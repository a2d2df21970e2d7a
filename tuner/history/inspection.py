"""Judges stored results for the commands, which have no call and know only this process's targets and GPUs."""

import functools
from collections.abc import Mapping
from typing import Any, cast

import torch

from tuner.core.device import Device
from tuner.core.family import Config, Instance, Rule
from tuner.core.fingerprint import CURRENT, Fingerprint
from tuner.core.problem import Problem
from tuner.core.space import Space
from tuner.core.target import Target
from tuner.errors import ArgumentError
from tuner.history.loading import translated_candidate
from tuner.runtime.devices import toolchain
from tuner.storage.records import ProblemKey, Trial, Winner


class _NeedsDevice(BaseException):
    """Raised when a rule asks about an absent GPU. A rule's own `except Exception` cannot catch it."""


class _AbsentDevice:
    """Stands for a GPU of which only the name is known."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __getattr__(self, name: str) -> Any:
        raise _NeedsDevice


class Inspector:
    """Checks stored results against the present code. `locations` has a torch device for each model that is here."""

    def __init__(self, targets: Mapping[str, Target], locations: Mapping[Device, torch.device]) -> None:
        self.targets, self.locations = targets, locations
        self.devices = {device.name: device for device in locations}
        self.toolchains = {device.name: toolchain(device) for device in locations}
        self._problem_of = functools.cache(self._problem)
        self._change_of, self._refusal_of = functools.cache(self._code_change), functools.cache(self._refusal)

    def problem(self, key: ProblemKey) -> Problem | None:
        """Return the problem of a key, or None if it cannot be restored from the key alone."""
        return self._problem_of(key.operation, key.problem) if key.operation in self.targets else None

    def code_change(self, key: ProblemKey, name: str, fingerprint: str) -> str | None:
        """Return what is known to have changed since a candidate was stored: "source", "checks" or None."""
        return self._change_of(key, name, fingerprint) if key.operation in self.targets else None

    def staleness(self, key: ProblemKey, winner: Winner) -> str | None:
        """Return what has changed since a winner was tuned: "source", "checks", "toolchain" or None."""
        is_other = self.toolchains.get(key.device, key.toolchain) != key.toolchain
        return self.code_change(key, winner.instance, winner.fingerprint) or ("toolchain" if is_other else None)

    def is_current(self, key: ProblemKey, winner: Winner) -> bool | None:
        """Return whether a winner is of the present source and checks, or None if that cannot be told."""
        return not self.code_change(key, winner.instance, winner.fingerprint) if self.knows_code(key) else None

    def knows_code(self, key: ProblemKey) -> bool:
        target = self.targets.get(key.operation)
        return bool(target and (target.version or self.problem(key)))

    def refusal(self, key: ProblemKey, row: Trial | Winner) -> str | None:
        """Return why an operation's space or rules refuse a stored instance. Only a call can refuse a listed config."""
        return self._refusal_of(key, row.instance, row.fingerprint) if key.operation in self.targets else None

    def invalidity(self, key: ProblemKey, winner: Winner) -> str | None:
        """Return why a winner is refused, or None. One whose source has changed never runs, so it is not checked."""
        is_of_other_source = self.code_change(key, winner.instance, winner.fingerprint) == "source"
        return None if is_of_other_source else self.refusal(key, winner)

    def spaces(self, key: ProblemKey) -> list[Space]:
        """Return each Triton family's space, if the problem can be made here. Rules that need an absent GPU pass."""
        target, problem, device = self.targets.get(key.operation), self.problem(key), self._device(key)
        if target is None or problem is None:
            return []
        try:
            names = [family.name for family in target.searched_families]
            rules = {
                name: target.rules(name) if key.device in self.devices else _lenient(target, name) for name in names
            }
            return [Space(target, name, problem, device, rules[name]) for name in names]
        except Exception:  # a table's key may describe a problem that no call can give
            return []

    def _problem(self, operation: str, key: str) -> Problem | None:
        return self.targets[operation].restore(key)

    def _code_change(self, key: ProblemKey, name: str, fingerprint: str) -> str | None:
        target, problem = self.targets[key.operation], self.problem(key)
        name, fingerprint = translated_candidate(name, fingerprint, target)
        if not (then := Fingerprint.parse(fingerprint)):
            return None if fingerprint == CURRENT else "source"
        if version := target.version:
            return "source" if then.code != version[0] else "checks" if then.checks != version[1] else None
        if problem is None:
            return None
        if self._refusal_of(key, name, fingerprint):
            return "source" if target.is_retired(name, fingerprint, problem, key.device) else None
        return target.change(fingerprint, problem, target.resolve(name), key.device)

    def _refusal(self, key: ProblemKey, name: str, fingerprint: str) -> str | None:
        target = self.targets[key.operation]
        if target.known_configs():
            return None
        try:
            instance = target.resolve(name)
        except ArgumentError as error:
            return str(error)
        stored, problem = Fingerprint.parse(fingerprint, key.device), self.problem(key)
        device = self.devices.get(key.device) or (stored.device if stored else self._device(key))
        return None if problem is None else _rules_refusal(target, problem, instance, device)

    def _device(self, key: ProblemKey) -> Device:
        return self.devices.get(key.device) or cast(Device, _AbsentDevice(key.device))


def _lenient(target: Target, family: str) -> list[Rule]:
    def check(rule: Rule, problem: Problem, config: Config, device: Device) -> str | None:
        try:
            return rule.check(problem, config, device)
        except (_NeedsDevice, Exception):  # it may rely on an earlier rule that needed the GPU
            return None

    return [Rule(name=rule.name, check=functools.partial(check, rule)) for rule in target.rules(family)]


def _rules_refusal(target: Target, problem: Problem, instance: Instance, device: Device) -> str | None:
    """Return the first refusal. A rule that asks about an absent GPU is left to dispatch."""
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
