"""An operation, and the questions about its instances that need no launch."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from tuner.core.device import Device
from tuner.core.family import Config, Family, Instance, Rule
from tuner.core.fingerprint import fingerprint
from tuner.core.plan import Plan, TorchPlan
from tuner.core.problem import Problem
from tuner.errors import ArgumentError

TORCH = Instance(family="torch", config={})


@dataclass(frozen=True, kw_only=True, eq=False)
class Operation:
    """What is computed, and the families that compute it.

    reference: `(problem, **inputs)` -> the outputs in float64 (or their own dtype, if integers).
    families: the first whose default passes its rules gives the operation's default.
    eager: torch's own implementation, called like `reference`, and also given each output that a
        caller may supply, to write into. It runs on CPU tensors, and competes on a GPU as the
        instance `torch`. Without it, CPU tensors get the reference, cast.
    eager_rules: rules that refuse the problems that `eager` cannot compute.
    eager_rounds: `eager` may round even where sums are exact, so it is held to the error bound alone.
    tolerance: the RMS error allowed, relative to the reference's RMS, where the output dtype's own
        bound is too tight (TF32, fp8). A function of the problem may give it, or None.
    arithmetic: `(problem)` -> the least work, where that can take longer than moving the bytes:
        `("fp32", instructions)`, or `(unit, flops)` on the matrix units "tf32", "fp16" or "bf16".
    settings: `()` -> the global settings that `from_call` reads. A cached call holds while they stay.
    """

    name: str
    problem: type[Problem]
    reference: Callable[..., Any]
    families: Sequence[Family]
    eager: Callable[..., Any] | None = None
    eager_rules: Sequence[Rule] = ()
    eager_rounds: bool = False
    tolerance: float | Callable[[Any], float | None] | None = None
    arithmetic: Callable[[Any], tuple[str, int]] | None = None
    settings: Callable[[], Hashable] | None = None

    def __post_init__(self) -> None:
        names = [family.name for family in self.families]
        if not names or len({*names, TORCH.family}) <= len(names):
            raise ArgumentError(f"families: {self.name} needs families with distinct names other than 'torch'")


class Target:
    """An operation's families, torch's among them."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self.families = {family.name: family for family in (*operation.families, _torch_family(operation))}

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """For each family, a digest of all the code that decides what its instances launch."""
        operation = self.operation
        roots: dict[str, Any] = {family.name: family.plan for family in operation.families}
        roots[TORCH.family] = operation.eager or operation.reference
        return {name: fingerprint(name, root, operation.problem) for name, root in roots.items()}

    def resolve(self, instance: Instance | str) -> Instance:
        """The instance that an object or a name stands for."""
        if not isinstance(instance, Instance | str):
            raise ArgumentError(f"instance: expected an Instance or its name, got {type(instance).__name__}")
        family, _, settings = str(instance).partition(":")
        if family not in self.families:
            known = ", ".join(self.families)
            raise ArgumentError(f"instance: {self.operation.name} has no family {family!r}, only {known}")
        pairs = [setting.partition("=") for setting in settings.split(",") if setting]
        config = {key.strip(): value.strip() for key, _, value in pairs}
        if len(config) < len(pairs):
            raise ArgumentError(f"instance: {str(instance)!r} gives a parameter twice")
        return self.families[family].instance(config)

    def rules(self, family: str) -> tuple[Rule, ...]:
        own = self.families[family].rules
        return tuple(own) if family == TORCH.family else (Rule(name="triton", check=_triton_runs), *own)

    def refusal(self, problem: Problem, instance: Instance, device: Device) -> str | None:
        """The sentence of the first rule that refuses the instance."""
        refusals = (rule.check(problem, instance.config, device) for rule in self.rules(instance.family))
        return next(filter(None, refusals), None)

    def existing(self, name: str) -> Instance | None:
        """The instance with a stored name, unless its family has changed so that it has none."""
        try:
            return self.resolve(name)
        except ArgumentError:
            return None

    def usable(self, name: str, problem: Problem, device: Device) -> Instance | None:
        """The instance with a stored name, if it still exists and is still valid."""
        instance = self.existing(name)
        return None if instance is None or self.refusal(problem, instance, device) else instance

    def default(self, problem: Problem, device: Device) -> Instance:
        refusals = []
        for family in self.families.values():
            instance = family.instance(family.default(problem, device))
            if not (refusal := self.refusal(problem, instance, device)):
                return instance
            refusals.append(f"{family.name}: {refusal}")
        raise ArgumentError(f"{self.operation.name} has no valid default for {problem.label} ({'; '.join(refusals)})")

    def plan(self, problem: Problem, instance: Instance, device: Device) -> Plan | TorchPlan:
        return self.families[instance.family].plan(problem, instance.config, device)


def as_tuple(outputs: Any) -> tuple[torch.Tensor, ...]:
    return (outputs,) if isinstance(outputs, torch.Tensor) else tuple(outputs)


def _triton_runs(problem: Problem, config: Config, device: Device) -> str | None:
    if device.backend == "cpu":
        return "instance: a Triton instance needs tensors on a GPU, or TRITON_INTERPRET=1"
    return None


def _torch_family(operation: Operation) -> Family:
    def competes(problem: Problem, config: Config, device: Device) -> str | None:
        if device.backend == "interpreter":
            return "instance: torch does not compete on Triton's interpreter"
        if device.is_gpu and operation.eager is None:
            return f"instance: {operation.name} has no torch implementation"
        return None

    plan = TorchPlan(operation.eager or partial(_cast_reference, operation.reference))
    return Family(
        name=TORCH.family,
        parameters={},
        rules=[Rule(name="competes", check=competes), *operation.eager_rules],
        default=lambda problem, device: {},
        plan=lambda problem, config, device: plan,
    )


def _cast_reference(reference: Callable[..., Any], problem: Problem, **tensors: torch.Tensor) -> list[torch.Tensor]:
    results = as_tuple(reference(problem, **{name: tensors[name] for name in problem.inputs}))
    return [
        tensors[name].copy_(result) if name in tensors else result.to(spec.dtype)
        for result, (name, spec) in zip(results, problem.outputs.items(), strict=True)
    ]
