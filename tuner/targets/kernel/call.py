"""A live call of a decorated kernel, as the miss policy sees it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
import triton

from tuner.core.case import Case
from tuner.core.family import Instance
from tuner.dispatch.call import Call
from tuner.measure.snapshot import SnapshotLayout
from tuner.runtime.executable import load
from tuner.runtime.triton_api import error_summary
from tuner.targets.kernel.addresses import foreign_memory
from tuner.targets.kernel.arguments import Arguments
from tuner.targets.kernel.problem import ConfigLaunch, KernelProblem
from tuner.targets.kernel.reports import report
from tuner.targets.kernel.target import KernelTarget
from tuner.tuning.memory import check_copied_size
from tuner.tuning.options import Options
from tuner.tuning.result import Tuned
from tuner.workers.executor import Executor


class KernelCall(Call):
    """`configs` are those that pruning has left."""

    target: KernelTarget
    problem: KernelProblem

    def __init__(
        self, target: KernelTarget, arguments: Arguments, configs: list[triton.Config], options: Options
    ) -> None:
        self.target, self.options, self._arguments = target, options, arguments
        self.problem = target.problem(arguments, configs)
        self.device, self.location = target.place()

    def load(self, instance: Instance) -> None:
        problem = replace(self.problem, launches={instance.name: self._launch(instance.name)})
        load(problem, self.target.plan(problem, instance, self.device), self.device, self.location)

    def can_be_tuned(self) -> bool:
        """Not while it is traced, and not if it launches nothing. A mistake in the call is raised from here."""
        return (
            self._arguments.grid is not None and math.prod(self._launch(next(iter(self.problem.candidates))).grid) > 0
        )

    def wait_for_inputs(self) -> None:
        if self.location.type == "cuda":
            torch.cuda.synchronize(self.location)

    def needs_this_process(self) -> str | None:
        return foreign_memory(self._arguments.arguments)

    @contextmanager
    def case(self, executor: Executor) -> Iterator[Case]:
        layout, launches = SnapshotLayout(self._arguments.tensors), dict[str, ConfigLaunch | str]()
        check_copied_size(self.problem, layout.size, executor, self.location)
        for name in self.problem.candidates:
            try:
                launches[name] = self._launch(name)
            except Exception as error:
                launches[name] = error_summary(error)
        self.wait_for_inputs()
        with layout.snapshot(self.problem.arguments) as snapshot:
            yield Case(replace(self.problem, launches=launches), snapshot)

    def report(self, tuned: Tuned) -> None:
        report(self.target, tuned)

    def _launch(self, name: str) -> ConfigLaunch:
        return self._arguments.launch(self.target.configs[name])
