"""A call of a decorated kernel or function, live or saved, as the miss policy sees it."""

import gc
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

import torch
import triton

from tuner.core.case import Case, DeviceMemory
from tuner.core.family import Instance
from tuner.dispatch.call import Call
from tuner.measure.snapshot import CallTensors, large_regions
from tuner.targets.decorated.addresses import foreign_memory
from tuner.targets.decorated.argument_json import CannotSave
from tuner.targets.decorated.arguments import Arguments
from tuner.targets.decorated.problem import CallCase, DecoratedProblem
from tuner.targets.decorated.saved_calls import add_ranges, saved_call
from tuner.targets.decorated.target import DecoratedTarget
from tuner.tuning.options import Options
from tuner.tuning.result import Tuned

_SHOWN = 5  # refused configs in a warning
_EXPECTED = ("resources", "compile_error")  # in a long list of configs, some are always too large


class DecoratedCall(Call):
    target: DecoratedTarget
    problem: DecoratedProblem

    def __init__(
        self, target: DecoratedTarget, arguments: Arguments, problem: DecoratedProblem, options: Options
    ) -> None:
        self.target, self.arguments, self.problem, self.options = target, arguments, problem, options
        self.device, self.location = target.place()

    def load(self, instance: Instance) -> None:
        self.target.load(self.problem, instance)

    def can_be_tuned(self) -> bool:
        """Return False if the call is being traced or launches nothing. Raise if the call has a mistake."""
        return self.arguments.grid is not None and self.target.has_work(self.problem)

    def wait_for_inputs(self) -> None:
        if self.location.type == "cuda":
            torch.cuda.synchronize(self.location)

    def needs_this_process(self) -> str | None:
        return foreign_memory(self.arguments.arguments)

    @contextmanager
    def case(self, memory: DeviceMemory) -> Iterator[Case]:
        target, tensors = self.target, CallTensors(self.arguments.tensors, self.problem.arguments)
        case = target.case(self.problem, tensors.layout, is_live=True)
        large = large_regions(tensors.layout, target.checks, self.device)
        case.check_copies(self.device, memory, target.written_tensors(self.problem, self.device) if large else ())
        self.wait_for_inputs()
        with tensors.snapshot(large) as snapshot:
            yield replace(case, snapshot=snapshot, saved_call=self._saved())
        if large:
            gc.collect()  # reference cycles left by compiles and imports hold the caller's frames and tensors

    def report(self, tuned: Tuned) -> None:
        """Warn of what went wrong in a tuning. Like Triton's, it is otherwise silent."""
        target, label, sample = self.target, self.problem.label, tuned._sample
        if sample and sample.parts and all(consensus.writes_nothing for consensus in sample.parts):
            target.warn(f"no config changes a tensor for {label}, so their results could not be compared")
        for consensus in sample.parts if sample else ():
            for name in consensus.scratch:
                target.warn(f"{name} differs between most configs, so it counts as their scratch and is not compared")
            if consensus.share <= 0.5 and consensus.baseline is not None:
                target.warn(
                    f"no majority of the configs agree for {label}, so the first that works, "
                    f"{sample.instances[consensus.baseline]}, counts as correct; give reference= to say which result "
                    "is right, or verify=False if they are meant to differ"
                )
        if refused := [trial for trial in tuned._recorded if trial.reason and trial.status not in _EXPECTED]:
            lines = [f"\n  {trial.instance} ({trial.status}): {trial.reason}" for trial in refused[:_SHOWN]]
            more = f"\n  and {len(refused) - _SHOWN} more" * (len(refused) > _SHOWN)
            target.warn(f"configs were refused for {label}:{''.join(lines)}{more}")
        if triton.knobs.autotuning.print:
            print(
                f"tuned {target.name} for {label} in {tuned.seconds:.2f} s and {tuned.new_trials} trials: "
                f"{tuned.instance}, {tuned.time_us:.1f} us"
            )

    def _saved(self) -> str | None:
        """Save the call for `tuner check`, unless it has addresses, which would mean nothing in another process."""
        pruned = (instance.user_config for instance in self.problem.candidates.values())
        try:
            call = saved_call(self.arguments, [*pruned, *self.target.autotuner.configs], self.target.plain)
        except CannotSave:
            return None
        add_ranges(call, self.arguments.tensors)
        return None if self.needs_this_process() else json.dumps(call)


class SavedCall(DecoratedCall):
    """A call from a recorded workload. Its tensors hold no memory."""

    def __init__(self, target: DecoratedTarget, case: CallCase, options: Options) -> None:
        assert case.saved_call
        super().__init__(target, target.restored(case.saved_call)[0], case.problem, options)
        self._case = case

    def can_be_tuned(self) -> bool:
        return not self._case.skip_reason

    def needs_this_process(self) -> str | None:
        return None

    def case(self, memory: DeviceMemory) -> AbstractContextManager[Case]:  # type: ignore[override]
        return nullcontext(self._case)
