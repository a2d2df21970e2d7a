"""Adding up CUPTI's records, with a stand-in for the library, and sharing their time among a program's launches."""

import ctypes
import struct
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton

from tuner.program.collector import ProcessRecord
from tuner.program.messages import HARD_CODED, KernelId, Tally, Totals
from tuner.program.profile import profile_of
from tuner.runtime import gpu_times
from tuner.targets.hard_coded.buckets import grid_buckets

RECORD = struct.Struct("I12xQQ20x3i40xP")
POINTER = ctypes.POINTER(ctypes.c_void_p)


class Cupti:
    """`records` are handed over at a flush."""

    def __init__(self):
        self.records, self.now = [], 0
        self.cuptiActivityGetNextRecord = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * 2, POINTER)(self._next)
        self.cuptiActivityEnable = self.cuptiActivityDisable = lambda kind: 0

    def _next(self, buffer, size, record):
        record[0] = record[0] + RECORD.size if record[0] else buffer
        return record[0] >= buffer + size

    def cuptiActivityRegisterCallbacks(self, requested, completed):
        self._request = ctypes.CFUNCTYPE(None, *[POINTER] * 3)(requested.value)
        self._complete = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 5)(completed.value)
        return 0

    def cuptiGetTimestamp(self, now):
        now._obj.value = self.now

    def cuptiActivityFlushAll(self, flag):
        buffer, size, most = (ctypes.c_void_p() for _ in range(3))
        self._request(buffer, size, most)
        data = b"".join(
            RECORD.pack(kind, start, end, *grid, ctypes.cast(name, ctypes.c_void_p).value)
            for kind, start, end, grid, name in self.records
        )
        ctypes.memmove(buffer, data, len(data))
        self._complete(0, 0, buffer.value, size.value, len(data))
        self.records = []


def test_records_are_added_up_by_name_and_bucket_outside_the_pauses(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(synchronize=lambda: None))
    times = gpu_times.GpuTimes(cupti := Cupti())
    cupti.now = 10_000
    with times.not_counting(), times.not_counting():
        cupti.now = 20_000
    grids = [(1, 2, 3), (5, 1, 1), (8, 1, 1), (9, 1, 1), (2**24 + 1, 1, 1)]
    cupti.records = [(10, 1000, 3000, grid, b"kernel") for grid in grids]
    cupti.records += [(10, 15_000, 16_000, grids[0], b"paused"), (10, 1000, 0, grids[0], b"unfinished")]
    cupti.records += [(1, 21_000, 21_500, grids[0], b""), (2, 22_000, 22_500, grids[1], b""), (5, 1, 9, grids[0], b"")]
    expected = [
        ("kernel", grid_buckets(grids[at]), calls, 2.0 * calls) for at, calls in ((0, 1), (1, 2), (3, 1), (4, 1))
    ]
    assert times.totals() == [*expected, ("Memcpy", (0, 0, 0), 2, 1.0)]


def test_a_record_is_laid_out_as_in_cuptis_headers(tmp_path):
    fields = {"start": 16, "end": 24, "gridX": 52, "name": RECORD.size - 8}
    checks = [f"offsetof(CUpti_ActivityKernel9, {name}) == {offset}" for name, offset in fields.items()]
    checks += [f"offsetof(CUpti_Activity{kind}, end) == 24" for kind in ("Memcpy5", "Memset4", "MemcpyPtoP4")]
    (source := tmp_path / "layout.c").write_text(
        f'#include <stddef.h>\n#include <cupti_activity.h>\n_Static_assert({" && ".join(checks)}, "");'
    )
    headers = Path(triton.__file__).with_name("backends") / "nvidia/include"
    assert subprocess.run(["cc", "-fsyntax-only", f"-I{headers}", source]).returncode == 0


def test_replays_go_to_the_captured_launches_and_the_rest_is_summed_up_by_origin():
    kernel = KernelId("module.kernel", HARD_CODED)
    tallies = [
        Tally(kernel, "a.py:1", (8, 1, 1), "eager", symbol="kernel", calls=10),
        Tally(kernel, "a.py:2", (8, 1, 1), "captured", symbol="kernel", captured=2),
        Tally(kernel, "a.py:1", (64, 1, 1), "large", symbol="kernel", calls=1),
    ]
    names = ["triton_poi_fused_add_0", "nvjet_tst_128x64", "_ZN2at6native18elementwise_kernel", "launched_directly"]
    times = [("kernel", (8, 1, 1), 40, 400.0), ("kernel", (64, 1, 1), 1, 200.0)]
    times += [(name, (1, 1, 1), 1, 100.0) for name in names]
    profile = profile_of([ProcessRecord(Totals(tallies, times, ["kernel", "launched_directly"], None))] * 2)
    rows = [(row.key or row.kernel.name, row.calls, row.gpu_us / profile.total_us) for row in profile.launches]
    expected = [("captured", 60, 0.3), ("large", 2, 0.2), ("eager", 20, 0.1), ("launched_directly", 2, 0.1)]
    assert rows == [pytest.approx(row) for row in expected]
    assert list(profile.others) == ["Inductor's kernels", "cuBLAS and CUTLASS", "torch's kernels"]
