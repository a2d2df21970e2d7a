"""Turns the samples of a recorded program into requests for the tuning pipeline, and into a workload to keep."""

import json
import os
import pickle
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tuner.core.case import Case
from tuner.dispatch.recording import add_records
from tuner.dispatch.records import Record, write_values
from tuner.errors import RECORD_REAL_CALLS, LeftAlone, TunerError
from tuner.program.collector import Collector, Kept, is_real, spread_out
from tuner.program.messages import HARD_CODED, Definition, KernelId
from tuner.program.profile import Profile
from tuner.runtime.devices import gpu_id, toolchain
from tuner.runtime.triton_api.errors import error_summary
from tuner.targets.decorated.target import DecoratedTarget
from tuner.targets.hard_coded.target import HardCodedTarget
from tuner.targets.kernel.target import KernelTarget
from tuner.tuning.task import Request
from tuner.workers.executor import Executor

_MOST_SAMPLES = 6  # of a key, on which a change is confirmed
_MOST_VARIANTS = 8  # sizes of a key for which constexprs are varied
_LEAST_VARYING = 3  # samples with other integers, from which a tensor that is constant in all is no sign of a warm-up


@dataclass
class RecordedKey:
    """One key of a kernel: its traffic, and its samples or the reason why it has none to tune on."""

    kernel: KernelId
    key: str
    calls: float = 0
    gpu_us: float = 0
    sizes: Counter[str] = field(default_factory=Counter)
    reason: str | None = None
    samples: Sequence[Kept] = ()
    request: Request | None = None
    variants: list[tuple[float, Request]] = field(default_factory=list)  # each with its share of the key's calls


def recorded_keys(profile: Profile, collector: Collector) -> dict[tuple[KernelId, str], RecordedKey]:
    """Add up each key's launches from all lines, and choose its samples."""
    keys: dict[tuple[KernelId, str], RecordedKey] = {}
    for launches in profile.launches:
        key = keys.setdefault((launches.kernel, launches.key), RecordedKey(launches.kernel, launches.key))
        key.calls, key.gpu_us = key.calls + launches.calls, key.gpu_us + launches.gpu_us
        key.reason, key.sizes = key.reason or launches.reason, key.sizes + launches.sizes
    for identity, key in keys.items():
        kept = collector.samples.get(identity, [])
        key.samples = _real_samples(kept)
        if not key.samples:
            key.samples, key.reason = kept[-1:], key.reason or _why_no_real_sample(kept, collector)
    return keys


def _real_samples(kept: Sequence[Kept]) -> list[Kept]:
    if real := [other for other in kept if is_real(other.sample)]:
        return real
    eager = [other for other in kept if not (other.sample.is_captured or other.sample.uniform_floats)]
    fewest = min((len(other.sample.constant_integers) for other in eager), default=0)
    eager = [other for other in eager if len(other.sample.constant_integers) == fewest]
    return eager if len({other.sample.work[1] for other in eager}) >= _LEAST_VARYING else []


def _why_no_real_sample(kept: Sequence[Kept], collector: Collector) -> str:
    if not kept:
        cause = f"its values could not be written: {collector.error.strerror}" if collector.error else None
        return cause or "it was not launched as kernel[grid](...) by a process that was recorded to its end"
    if not (eager := [other.sample for other in kept if not other.sample.is_captured]):
        return f"it was seen only while a CUDA graph was captured; {RECORD_REAL_CALLS}"
    dummy = [*eager[-1].constant_integers, *eager[-1].uniform_floats][0]
    return f"it was seen only with a warm-up's values in {dummy}; {RECORD_REAL_CALLS}"


def add_requests(keys: Sequence[RecordedKey], collector: Collector, executor: Executor, exact: bool) -> None:
    """Give each key that can be tuned its request, and each other one its reason."""
    by_kernel: dict[KernelId, list[RecordedKey]] = defaultdict(list)
    for key in keys:
        by_kernel[key.kernel] += [key] * (not key.reason)
    for kernel, tunable in by_kernel.items():
        target = None
        for key in tunable:
            try:
                target = target or _target(collector.definitions.get(kernel, ()), executor)
                _add_request(key, target, exact)
            except TunerError as error:
                key.reason = str(error)
            except Exception as error:
                key.reason = f"it cannot be loaded in another process: {error_summary(error)}"


def locations(collector: Collector, executor: Executor) -> list[torch.device]:
    """Return the GPUs that the program has used, since others may be busy, or the interpreter's location."""
    used = {definition.gpu for definitions in collector.definitions.values() for definition in definitions}
    if not any(used):
        return [torch.device("cpu")]
    return [location for location in executor.gpus() if gpu_id(location) in used] or executor.gpus()


def _target(definitions: Sequence[Definition], executor: Executor) -> DecoratedTarget:
    """Load a kernel, and take over the program's import path and compiler settings for the workers."""
    if not definitions:
        raise LeftAlone("its process ended before the kernel was sent")
    kernel, pickled, import_path, environment, programs_toolchain, gpu = definitions[0]
    sys.path[:0] = [entry for entry in import_path if entry not in sys.path]
    os.environ.update({name: value for name, value in environment.items() if name != "TRITON_INTERPRET"})
    if gpu and not executor.gpus():
        raise LeftAlone("it ran on a GPU that this command does not see")
    if programs_toolchain != (here := toolchain(executor.device(executor.gpus()[0] if gpu else torch.device("cpu")))):
        raise LeftAlone(f"the program has {programs_toolchain}, and this command has {here}")
    owner = pickle.loads(pickled)
    if kernel.kind == HARD_CODED:
        target: DecoratedTarget = HardCodedTarget(owner, kernel.name)
    else:
        target = KernelTarget(owner, key=owner.keys, name=kernel.name)
    vars(target)["version"] = kernel.version  # the program's, where the code's whole module is known
    return target


def _add_request(key: RecordedKey, target: DecoratedTarget, exact: bool) -> None:
    def request(samples: Sequence[Kept], share: float, *, varied: bool) -> Request:
        cases = [_case(target, kept, varied) for kept in spread_out(samples, _MOST_SAMPLES)]
        typical = cases.pop(len(cases) // 2)
        calls, gpu_us = max(round(share * key.calls), 1), share * key.gpu_us
        return Request(target, typical, calls, others=cases, gpu_us=gpu_us, exact=exact)

    key.request = request(key.samples, 1, varied=False)
    if target.key(key.request.case.problem) != key.key:
        key.request = None
        raise LeftAlone("an argument of it does not come back from a recording as it was")
    key.variants = [(share, request(samples, share, varied=True)) for share, samples in _by_sizes(key)]


def _by_sizes(key: RecordedKey) -> Iterator[tuple[float, list[Kept]]]:
    """Yield the samples of each of the most frequent sizes of a varied kernel's key, with their share of its calls."""
    total = max(key.calls, key.sizes.total())
    for sizes, calls in key.sizes.most_common(_MOST_VARIANTS):
        if samples := [kept for kept in key.samples if kept.sample.sizes == sizes]:
            yield calls / total, samples


def _case(target: DecoratedTarget, kept: Kept, varied: bool) -> Case:
    if kept.sample.named:
        target.named |= pickle.loads(kept.sample.named)
    return target.saved_case(_call(kept, varied), kept.file)


def _call(kept: Kept, varied: bool, left_alone: str | None = None) -> str:
    fields = {name: value for name, value in json.loads(kept.sample.call).items() if varied or name != "varied"}
    return json.dumps(fields | {"left_alone": left_alone} if left_alone else fields)


def keep_recording(keys: Sequence[RecordedKey], workload: Path) -> None:
    """Add the samples to a workload file, with their values beside it."""
    counts: Counter[Record] = Counter()
    for key in keys:
        groups = [(1.0, key.samples, False), *((share, samples, True) for share, samples in _by_sizes(key))]
        for share, samples, varied in groups if key.samples else ():
            for kept in (chosen := spread_out(samples, _MOST_SAMPLES)):
                values = write_values(kept.file.read_bytes(), workload) if kept.file else None
                call, is_hard_coded = _call(kept, varied, key.reason), key.kernel.kind == HARD_CODED
                record = Record(
                    key.kernel.name, key.key, kept.sample.identity + "v" * varied, call, values, is_hard_coded
                )
                counts[record] += max(round(share * key.calls / len(chosen)), 1)
    add_records(workload, counts)
