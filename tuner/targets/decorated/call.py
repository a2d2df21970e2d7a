"""A call of a decorated kernel or function, live or saved, as the miss policy sees it."""

import gc
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

import torch
import triton

from tuner.core.borrowed import Borrowed
from tuner.core.case import Case, DeviceMemory
from tuner.core.family import Instance
from tuner.core.traits import Traits
from tuner.dispatch.call import Call
from tuner.errors import CopiesDoNotFit
from tuner.measure.snapshot import CallTensors, large_regions
from tuner.targets.decorated.addresses import foreign_memory, tensors_behind
from tuner.targets.decorated.argument_json import CannotSave
from tuner.targets.decorated.arguments import Arguments
from tuner.targets.decorated.problem import CallCase, DecoratedProblem
from tuner.targets.decorated.saved_calls import saved_call
from tuner.targets.decorated.saved_values import add_ranges, float_samples
from tuner.targets.decorated.target import DecoratedTarget
from tuner.tuning.options import Options
from tuner.tuning.result import Tuned

_SHOWN = 5  # refused configs in a warning
_EXPECTED = ("resources", "compile_error")  # in a long list of configs, some are always too large


class DecoratedCall(Call):
    target: DecoratedTarget
    problem: DecoratedProblem
    seconds: float | None = None  # of its tuning, once it has had one

    def __init__(
        self, target: DecoratedTarget, arguments: Arguments, problem: DecoratedProblem, options: Options
    ) -> None:
        self.target, self.arguments, self.problem, self.options = target, arguments, problem, options
        self.device, self.location = target.place()

    def load(self, instance: Instance) -> None:
        self.target.load(self.problem, instance, self.arguments)

    def can_be_tuned(self) -> bool:
        """Return False if the call is being traced or launches nothing. Raise if the call has a mistake."""
        return self.arguments.grid is not None and self.target.has_work(self.problem)

    def wait_for_inputs(self) -> None:
        if self.location.type == "cuda":
            torch.cuda.synchronize(self.location)

    def needs_this_process(self) -> str | None:
        file = self.target.host_state.edited_file()
        return f"{file} has changed since it was imported" if file else foreign_memory(self.arguments.arguments)

    def earlier_traits(self, saved_call: str, winner: Instance) -> Traits | None:
        try:
            return self.target.call_traits(self.target.restored(saved_call)[0], winner.user_config)
        except Exception:  # a heuristic may read a tensor, and a saved call's tensors hold no memory
            return None

    @contextmanager
    def case(self, memory: DeviceMemory) -> Iterator[Case]:
        target, tensors = self.target, CallTensors(self.arguments.tensors, self.problem.arguments)
        case = target.case(self.problem, tensors.layout, is_live=True)
        large = large_regions(tensors.layout, target.checks, self.device)
        case.check_copies(self.device, memory, target.written_tensors(self.problem, self.device) if large else ())
        self.wait_for_inputs()
        with tensors.snapshot(large) as snapshot:
            yield replace(case, snapshot=replace(snapshot, borrowed=self._borrow()), saved_call=self._saved())
        if large:
            gc.collect()  # reference cycles left by compiles and imports hold the caller's frames and tensors

    def report(self, tuned: Tuned) -> None:
        """Warn of what went wrong in a tuning. Like Triton's, it is otherwise silent."""
        target, label, self.seconds = self.target, self.problem.label, tuned.seconds
        if refused := [trial for trial in tuned._recorded if trial.reason and trial.status not in _EXPECTED]:
            lines = [f"\n  {trial.instance} ({trial.status}): {trial.reason}" for trial in refused[:_SHOWN]]
            more = f"\n  and {len(refused) - _SHOWN} more" * (len(refused) > _SHOWN)
            target.warn(f"configs were refused for {label}:{''.join(lines)}{more}")
        if triton.knobs.autotuning.print:
            print(
                f"tuned {target.name} for {label} in {tuned.seconds:.2f} s and {tuned.new_trials} trials: "
                f"{tuned.instance}, {tuned.time_us:.1f} us"
            )

    def _borrow(self) -> Borrowed:
        """Save the tensors that the call may write through addresses, since the configs run on those themselves."""
        arguments, label = self.arguments.arguments, self.problem.label
        writes = foreign_memory(arguments) and self.target.writes_through_addresses(self.problem, self.device)
        if writes is False or not foreign_memory(arguments):
            return Borrowed()
        tensors, unknown = tensors_behind(arguments, self.location)
        if writes and unknown:
            raise CopiesDoNotFit(f"{label}: it writes through {unknown[0]}, to memory that no tensor holds")
        try:
            return Borrowed(tensors)
        except torch.OutOfMemoryError:
            raise CopiesDoNotFit(f"{label}: the tensors behind its addresses do not fit a second time") from None

    def _saved(self) -> str | None:
        """Save the call for `tuner check`, unless it has the user's texts, or addresses of this process."""
        if self.target.private_texts(self.arguments) or foreign_memory(self.arguments.arguments):
            return None
        pruned = (instance.user_config for instance in self.problem.candidates.values())
        try:
            call = saved_call(self.arguments, [*pruned, *self.target.autotuner.configs], self.target.plain)
        except CannotSave:
            return None
        add_ranges(call, float_samples(self.arguments.tensors))
        return json.dumps(call)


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
