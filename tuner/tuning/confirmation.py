"""Chooses a final's winner: one that holds on the key's other calls too, and that clearly beats the incumbent."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tuner.core.case import Case
from tuner.core.family import Instance
from tuner.errors import CopiesDoNotFit, LeftAlone
from tuner.history.coverage import MOST_CHECKS, Coverage
from tuner.history.exact import on_all_calls
from tuner.measure.clock import spread
from tuner.storage.records import Check
from tuner.tuning.check import find_right_result, passed_check
from tuner.tuning.finalists import OTHER_BITS, Samples, has_same_bits, look_for_races, time_together
from tuner.tuning.result import Comparison
from tuner.tuning.task import Sample, Task, ready
from tuner.workers.worker import Failure

LEAST_GAIN, MOST_LOSS = 0.03, 0.02  # as shares of the incumbent's time
_LEAST_NOISE = 0.005  # as a share of the time; samples taken back to back spread less than separate runs do


@dataclass
class Contender:
    """A finalist that may win, with what the calls so far have shown of it."""

    instance: Instance
    total_us: float  # on the calls that were timed
    incumbent_us: float  # the incumbent's total on the same calls, or 0 if there is none
    compared: list[bool | None] = field(default_factory=list)  # whether it had the incumbent's bits, on each call
    checks: list[Check] = field(default_factory=list)  # one for each call that it has passed on

    def note_pass(self, task: Task, sample: Sample | None, incumbent: Instance | None) -> None:
        """Note that it was right on the task's call, and compare its bits there with the incumbent's."""
        if incumbent and task.case.checks.verify:
            self.compared.append(self.same_bits is not False and has_same_bits(task, self.instance, incumbent))
        if sample and sample.consensus and (check := passed_check(task, self.instance, sample.consensus)):
            self.checks.append(replace(check, same_bits=self.same_bits))

    @property
    def same_bits(self) -> bool | None:
        return on_all_calls(self.compared)

    @property
    def comparison(self) -> Comparison | None:
        return Comparison(self.incumbent_us, self.total_us, self.same_bits) if self.incumbent_us else None


def choose(samples: Mapping[Instance, Sequence[float]], previous: Instance | None) -> Instance:
    """Return the fastest instance, or the previous winner if the fastest leads it by no more than the noise."""
    times = {instance: statistics.median(timings) for instance, timings in samples.items()}
    fastest = min(times, key=times.__getitem__)
    if previous is None or previous not in times:
        return fastest
    noise = max(spread(samples[fastest]) + spread(samples[previous]), _LEAST_NOISE * times[previous])
    return fastest if times[previous] - times[fastest] > noise else previous


def confirm_winner(task: Task, sample: Sample | None, samples: Samples, previous: Instance | None) -> Contender | None:
    """Return the winner among the timed finalists, or None if the final must be held again without some of them."""
    times = {instance: statistics.median(timings) for instance, timings in samples.items()}
    incumbent = next((instance for instance in times if instance.name == task.case.incumbent), None)
    if incumbent is None and task.case.follows_author:
        raise LeftAlone("its own launch could not be timed")
    chosen = _clear_gains(samples, incumbent) or [incumbent] if incumbent else [choose(samples, previous)]
    contenders = [Contender(instance, times[instance], times[incumbent] if incumbent else 0) for instance in chosen]
    try:
        for contender in contenders:
            contender.note_pass(task, sample, incumbent)
    except Failure as failure:
        task.record("final", contender.instance, failure)
        return None
    for case in task.request.others:
        if _needs_run(task, case, contenders, incumbent) and not _run_on(task, case, contenders, incumbent):
            return None
        if not (contenders := [left for left in contenders if left.instance.name not in task.passed_over]):
            return None
    by_instance = {contender.instance: contender for contender in contenders}
    scaled = {
        instance: [time * contender.total_us / times[instance] for time in samples[instance]]
        for instance, contender in by_instance.items()
    }
    simplest = min(scaled, key=lambda instance: (len(instance.values), by_instance[instance].total_us))
    return by_instance[choose(scaled, simplest if task.case.follows_author and previous not in scaled else previous)]


def _clear_gains(samples: Samples, incumbent: Instance) -> list[Instance]:
    before = statistics.median(samples[incumbent])
    return [
        instance
        for instance, timings in samples.items()
        if before - statistics.median(timings) >= max(LEAST_GAIN * before, spread(timings), spread(samples[incumbent]))
    ]


def _needs_run(task: Task, case: Case, contenders: Sequence[Contender], incumbent: Instance | None) -> bool:
    """Return whether another call can show anything new: a loss to the incumbent, or a fault on other traits."""
    first = contenders[0]
    if incumbent and first.instance != incumbent:
        return True
    if case.follows_author or not case.checks.verify or len(first.checks) >= MOST_CHECKS:
        return False
    traits = first.instance.name in task.target.listed(case.problem) and task.target.traits(
        case.problem, first.instance
    )
    coverage = Coverage(first.checks)
    return bool(traits and (coverage.new_traits(traits) or coverage.doubts(traits)))


def _run_on(task: Task, case: Case, contenders: Sequence[Contender], incumbent: Instance | None) -> bool:
    """Verify the contenders on another call, and time them against the incumbent. Return False if one has failed."""
    failures: dict[Instance, Failure] = {}
    listed = task.target.listed(case.problem)
    if not (present := [contender for contender in contenders if contender.instance.name in listed]):
        return True
    incumbent = incumbent if incumbent and incumbent.name in listed else None
    with task.on_other_call(case) as other:
        try:
            sample = find_right_result(other, present[0].instance, failures)
        except (LeftAlone, CopiesDoNotFit) as error:
            if not case.follows_author:
                raise
            task.passed_over |= {contender.instance.name: str(error) for contender in contenders}
            return True
        for contender in present:
            try:
                if contender.instance in failures:
                    raise failures[contender.instance]
                look_for_races(other, ready(other.compile(contender.instance)), contender.total_us)
                contender.note_pass(other, sample, incumbent)
            except Failure as failure:
                failures[contender.instance] = failure
        failed = [contender.instance for contender in present if contender.instance in failures]
        if incumbent and incumbent not in failures and present[0].instance != incumbent and not failed:
            task.passed_over |= _losses(other, present, incumbent)
    for instance in failed:
        task.record("final", instance, failures[instance])
    return not failed


def _losses(task: Task, contenders: Sequence[Contender], incumbent: Instance) -> dict[str, str]:
    """Time the contenders on the task's call. Return the names of those that must not win, each with the reason."""
    instances = [incumbent, *(contender.instance for contender in contenders)]
    samples, reasons = time_together(task, [ready(task.compile(instance)) for instance in instances]), {}
    for contender in contenders:
        name = contender.instance.name
        if not {incumbent, contender.instance} <= samples.keys():
            reasons[name] = "the faster configs could not be timed on every recorded call"
            continue
        before, after = (statistics.median(samples[instance]) for instance in (incumbent, contender.instance))
        contender.incumbent_us += before
        contender.total_us += after
        if after >= (1 + MOST_LOSS) * before:
            reasons[name] = f"what gains on one recorded call loses {after / before - 1:.0%} on another"
        elif task.request.exact and not contender.same_bits:
            reasons[name] = OTHER_BITS
    return reasons
