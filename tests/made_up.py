"""Databases whose every time is chosen by the test."""

import itertools
from dataclasses import replace

from tuner.compat.strings import values_in_name
from tuner.storage.database import Database
from tuner.storage.records import ProblemKey, Trial, Winner

CEILING = 2e12


def store(db, operation="kernel", label="n=8", trials=(), *, time_us=None, winner=None, **about):
    """A problem with its trials, each an instance with its time, or with a status and a reason.

    The fastest wins, unless `time_us` gives a winner with no trials. `winner` changes its other fields.
    """
    usual = {"problem": label, "device": "GPU", "toolchain": "triton 1", "flops": 4e6, "min_bytes": 2_000_000}
    key, database = ProblemKey(operation=operation, label=label, **usual | about), Database(str(db))
    database.begin([key])
    times = {"config:BLOCK=1": time_us} if time_us else {}
    for at, (instance, *outcome) in enumerate(trials, 1):
        trial = Trial(stage="search", instance=instance, fingerprint="f", status="ok", elapsed_s=at / 2)
        if len(outcome) == 1:
            times[instance] = outcome[0]
            database.add_trial(key, replace(trial, time_us=outcome[0]), values_in_name(instance))
        else:
            database.add_trial(key, replace(trial, status=outcome[0], reason=outcome[1]), values_in_name(instance))
    if times:
        best = min(times, key=times.get)
        usual = {"spread_us": 0.01, "default_us": None, "torch_us": None, "ceiling_bytes_per_s": CEILING}
        won = Winner(**{"fingerprint": "f", "instance": best, "time_us": times[best]} | usual | (winner or {}))
        database.store_winner(key, won)
    return key


def grid(names=("BLOCK", "warps", "idle"), modes=("a", "b")):
    """Trials in which the first parameter matters most, the second less and the third not at all."""
    return [
        (f"config:{names[0]}={block},{names[1]}={warps},{names[2]}={mode}", (2 + 256 / block) * (1 + 0.15 * warps))
        for block, warps, mode in itertools.product((256, 128, 64, 32), (1, 2, 4), modes)
    ]
