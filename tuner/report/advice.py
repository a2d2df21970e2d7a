"""The report's suggestions for what to do next."""

import pandas as pd

from tuner.report.frames import Stored
from tuner.report.searches import MAY_GAIN
from tuner.storage.records import FAULTS


def next_steps(stored: Stored, searches: pd.DataFrame) -> list[str]:
    problems, steps = stored.problems, []
    faulty = problems[problems.id.isin(stored.failures.id[stored.failures.status.isin(FAULTS)])]
    if len(faulty):
        name = faulty.operation.iloc[0]
        steps.append(
            f"A config of {name} was wrong or crashed, which may be a bug in that kernel. Its reason is below."
        )
    if problems.stale.notna().any():
        steps.append("Verify and time the stale winners again: `tuner check --update`.")
    if problems.interpreted.any():
        steps.append("Run the same program on a GPU, without TRITON_INTERPRET, to get times that count.")
    elif searches.verdict.isin(MAY_GAIN).any():
        steps.append("Give the searches that gained late or were cut short more trials, with `--trials` or `trials=`.")
    if not problems.interpreted.all():
        steps.append("Ship the winners: `tuner export tuned.json`, and serve with `TUNER_DB=tuned.json`.")
    return steps
