"""Chooses the candidates of a final, verifies them again, and times them side by side."""

from collections.abc import Iterable, Sequence

from tuner.core.family import Instance
from tuner.core.target import TORCH
from tuner.measure.inputs import RACE_RUNS
from tuner.tuning.task import Compiled, Task, ready
from tuner.workers.worker import Failure

FINALISTS = 4
OTHER_BITS = "the faster configs change the bits, or the results are too small to rule that out"
_MOST_RACE_SECONDS = 600  # caps the extra timeout of the race check, since a user's clock may report any time

Samples = dict[Instance, list[float]]


def finalists(task: Task, previous: Instance | None) -> list[Compiled]:
    """Return the finalists that pass many more runs on fresh inputs. The next fastest replaces one that fails."""
    history, case, barred = task.history, task.case, task.barred()
    searched = next(history.searches(), []) if case.follows_author else history.searched
    times = {trial.instance: trial.time_us for trial in searched if trial.time_us}
    winners = list(map(history.instance, history.winners))
    # A winner has another chance after an earlier run's failure that was not its own fault.
    excluded = history.failed.keys() - {winner.name for winner in (previous, *winners) if winner}
    excluded |= {*history.faulty, *task.passed_over, *(trial.instance for trial in task.recorded if trial.reason)}
    incumbent, passed = history.usable(case.incumbent or ""), list[Compiled]()

    def admit(instances: Iterable[Instance | None], places: float = float("inf")) -> None:
        for instance in instances:
            if not places:
                return
            if instance is None or instance.name in excluded or not barred.allows(instance.values):
                continue
            excluded.add(instance.name)
            try:
                compiled = ready(task.compile(instance))
                if task.request.exact and incumbent and not has_same_bits(task, instance, incumbent):
                    task.passed_over[instance.name] = OTHER_BITS
                    continue
                look_for_races(task, compiled, times.get(instance.name, 0))
            except Failure as failure:
                task.record("final", instance, failure)
                continue
            passed.append(compiled)
            places -= 1

    # A change of an author's launch is not chosen on one call, so a recheck has only the stored one.
    if case.follows_author and task.request.recheck:
        admit(map(history.usable, task.request.recheck[:1]))
    else:
        faster = (name for name in times if times[name] <= times.get(case.incumbent or "", times[name]))
        admit(map(history.usable, sorted(faster, key=times.__getitem__)), FINALISTS)
        admit(map(history.usable, task.request.recheck), FINALISTS)
    admit([previous, *winners, incumbent, task.default, history.usable(TORCH.name)])
    barred = task.barred()
    return [finalist for finalist in passed if barred.allows(finalist.instance.values)]


def look_for_races(task: Task, compiled: Compiled, time_us: float) -> None:
    """Verify a candidate many more times, and raise its `Failure` if it has one. `time_us` is its expected time."""
    allowance = min(2 * RACE_RUNS * time_us / 1e6 if task.device.is_gpu else 1, _MOST_RACE_SECONDS)
    task.resources[compiled.instance] = task.timer.look_for_races(compiled.plan, task.timeout + allowance).result()


def has_same_bits(task: Task, instance: Instance, other: Instance) -> bool | None:
    """Return whether two candidates give the very same bits, or None if the results are too small to tell."""
    plans = [ready(task.compile(candidate)).plan for candidate in (instance, other)]
    return instance == other or task.timer.same_bits(plans[0], plans[1], 2 * task.timeout).result()


def time_together(task: Task, compiled: Sequence[Compiled]) -> Samples:
    """Return interleaved samples of each candidate's time. One that fails is recorded, and has none."""
    if not compiled:
        return {}
    try:
        samples = task.timer.final([finalist.plan for finalist in compiled], task.timeout * len(compiled)).result()
    except Failure as failure:
        if len(compiled) == 1:
            task.record("final", compiled[0].instance, failure)
            return {}
        # Any of them may be the cause, so each is timed alone.
        return {instance: times for finalist in compiled for instance, times in time_together(task, [finalist]).items()}
    return {finalist.instance: times for finalist, times in zip(compiled, samples, strict=True)}
