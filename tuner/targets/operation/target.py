"""An operation as a target: its Triton families and torch's implementation, with random inputs and a reference."""

import json
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tuner.core.case import Case, Checks, DeviceMemory
from tuner.core.code import code_digest, device_code, digest
from tuner.core.device import Device
from tuner.core.family import Config, Family, Instance, Rule
from tuner.core.fingerprint import Fingerprint, named_files
from tuner.core.operation import Operation, as_tuple
from tuner.core.plan import Buffer, Launch, Plan, TorchPlan
from tuner.core.problem import Problem
from tuner.core.target import TORCH, Target
from tuner.core.tensors import layout
from tuner.errors import NotEnoughMemory
from tuner.forks import cached_property
from tuner.measure.drawn import DrawnInputs
from tuner.runtime.arguments import map_leaves
from tuner.runtime.executable import nonempty_launches, plan_specs
from tuner.runtime.triton_api.kernels import parameters_of
from tuner.targets.operation.restoring import stored_problem

_CLOCK = "graph replay"  # another way of timing must have another name, which makes the stored times stale
_INTERPRETER_BYTES = 8 * 2**20  # the most that a problem's tensors may take on the interpreter
_COPIES = 4  # sets of a problem's tensors: three to verify on, and at least one to time on


@dataclass(frozen=True)
class DrawnCase(Case):
    """An operation's case. The worker draws its inputs, and the operation's reference gives the right result."""

    problem: Problem
    checks: Checks
    has_fresh_inputs = True

    def inputs(self) -> Callable[[Device, torch.device], Any]:
        return partial(DrawnInputs, self.problem, self.checks)

    def check_memory(self, device: Device, memory: DeviceMemory) -> None:
        specs = *self.problem.inputs.values(), *self.problem.outputs.values()
        size = sum(spec.span * spec.dtype.itemsize for spec in specs)
        limit, where = (
            (memory()[1] // _COPIES, "on this GPU") if device.is_gpu else (_INTERPRETER_BYTES, "without a GPU")
        )
        if size > limit:
            limited = f"tuning {where} is limited to {limit >> 20:,}"
            raise NotEnoughMemory(f"{self.problem.label}: its tensors take {size >> 20:,} MiB, and {limited}")


class OperationTarget(Target):
    miss_policy = "predict"
    remembers_wrong = True

    def __init__(self, operation: Operation) -> None:
        super().__init__(operation.name, getattr(operation.problem.from_call, "__code__", None))
        self.operation = operation
        self.families = {family.name: family for family in (*operation.families, _torch_family(operation))}
        self.checks = Checks(
            reference=operation.reference,
            tolerance=operation.tolerance,
            eager_rounds=operation.eager_rounds,
            arithmetic=operation.arithmetic,
        )

    def restore(self, key: str) -> Problem | None:
        with suppress(Exception):  # a problem's class may have changed in any way since, and a key may be anyone's
            return stored_problem(self, self.operation.problem, key)
        return None

    def case(self, problem: Problem) -> Case:
        return DrawnCase(problem, self.checks)

    def stored_case(self, key: str, saved_call: str | None, values: Path | None = None) -> Case | None:
        return self.case(problem) if (problem := self.restore(key)) else None

    def split_key(self, key: str) -> tuple[Any, list[int]]:
        """Split a stored key into its fields without the tensors' lengths, and those lengths."""
        lengths: list[int] = []

        def without_lengths(fields: dict[str, Any]) -> dict[str, Any]:
            if not fields.keys() >= {"shape", "strides", "dtype"}:
                return fields
            lengths.extend(fields["shape"])
            strides = fields["strides"]
            return fields | {"shape": list(map(bool, strides)), "strides": layout(strides)}

        return json.loads(key, object_hook=without_lengths), lengths

    def rules(self, family: str) -> tuple[Rule, ...]:
        family_rules = self.families[family].rules
        return (
            tuple(family_rules) if family == TORCH.family else (Rule(name="triton", check=_triton_runs), *family_rules)
        )

    @property
    def definition(self) -> Hashable:
        return self.operation

    def fingerprint(self, problem: Problem, instance: Instance, device: Device) -> Fingerprint:
        """Fingerprint an instance by its plan, leaving out the host code that made it, which may then change freely."""
        checks, plan = self._checks_digest, self.try_plan(problem, instance, device)
        if isinstance(plan, Plan):
            with suppress(Exception):  # a malformed plan fails in its trial, as one that raises does
                return _plan_fingerprint(problem, plan, checks, device)
        # With no binary, the host code is all that a verdict rests on.
        source = plan.function if isinstance(plan, TorchPlan) else self.families[instance.family].plan
        checks = digest(checks + code_digest(source, members_of=self.operation.problem))
        return Fingerprint(code="", checks=checks, launches=digest(instance.name), device=device)

    @cached_property
    def _checks_digest(self) -> str:
        checks, kind = self.checks, self.operation.problem
        parts = checks.reference, checks.tolerance, checks.eager_rounds, kind.fill_random, kind.exact_fills, _CLOCK
        return code_digest(*parts, members_of=kind)


def _plan_fingerprint(problem: Problem, plan: Plan, checks: str, device: Device) -> Fingerprint:
    places = {name: at for at, name in enumerate(plan_specs(problem, plan))}

    def described(launch: Launch) -> Any:
        args = map_leaves(
            launch.args, lambda _, leaf: {"tensor": places[leaf.name]} if isinstance(leaf, Buffer) else leaf
        )
        options = sorted({**launch.options, **named_files(launch.options)}.items())
        return launch.grid, [args.get(name) for name in parameters_of(launch.kernel.fn)], options

    launches = nonempty_launches(plan)
    written = [(spec.shape, spec.strides, spec.dtype) for spec in (*problem.outputs.values(), *plan.workspace.values())]
    return Fingerprint(
        code=digest(" ".join(device_code(launch.kernel).digest for launch in launches)),
        checks=checks,
        launches=code_digest(list(map(described, launches)), written),
        device=device,
    )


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
