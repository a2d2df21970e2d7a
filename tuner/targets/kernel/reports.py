"""What the user hears of a kernel's tuning. Like Triton's, it is silent unless something is amiss."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import triton

from tuner.core.family import Instance
from tuner.storage.schema import Trial
from tuner.targets.kernel.kernel import Kernel
from tuner.tuning.result import Tuned

if TYPE_CHECKING:
    from tuner.measure.vote import Verdict

_SHOWN = 5
_UNREMARKABLE = ("resources", "compile_error")  # in a long list of configs, some are always too large


def say_once(kernel: Kernel, text: str, topic: str | None = None) -> None:
    """The warning points at the kernel's definition."""
    if (topic or text) not in kernel.said:
        kernel.said.add(topic or text)
        code = kernel.jit.fn.__code__
        warnings.warn_explicit(f"{kernel.name}: {text}", UserWarning, code.co_filename, code.co_firstlineno)


def report(
    kernel: Kernel, tuned: Tuned, trials: Sequence[Trial], verdict: "Verdict | None", baseline: Instance | None
) -> None:
    summary = tuned.summary()
    for name in verdict.scratch if verdict else ():
        say_once(kernel, f"{name} differs between most configs, so it counts as their scratch and is not compared")
    if verdict and verdict.share <= 0.5:
        say_once(
            kernel,
            f"no majority of the configs agree for {summary['problem']}, so the first that works, {baseline}, is the "
            "baseline; give reference= to settle it, or verify=False if they are meant to differ",
        )
    if refused := [trial for trial in trials if trial.reason and trial.status not in _UNREMARKABLE]:
        lines = [f"\n  {trial.instance} ({trial.status}): {trial.reason}" for trial in refused[:_SHOWN]]
        more = f"\n  and {len(refused) - _SHOWN} more" * (len(refused) > _SHOWN)
        say_once(kernel, f"configs were refused for {summary['problem']}:{''.join(lines)}{more}")
    if triton.knobs.autotuning.print:
        print(
            f"tuned {kernel.name} for {summary['problem']} in {tuned.seconds:.2f} s and {tuned.new_trials} trials: "
            f"{tuned.instance}, {tuned.time_us:.1f} us"
        )
