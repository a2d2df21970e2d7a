"""Export stored trials to an Optuna storage. As in tuning, each family has its own study."""

import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import optuna
import pandas as pd
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.exceptions import OptunaError
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState, create_trial
from sqlalchemy import URL, NullPool, inspect, make_url
from sqlalchemy.exc import SQLAlchemyError

from tuner.errors import ArgumentError
from tuner.report.frames import Stored
from tuner.storage.backends import url_name, with_driver
from tuner.storage.connection import new_engine
from tuner.storage.records import Values
from tuner.storage.schema import schema_version


def columns(configs: Sequence[Values]) -> dict[str, list[Any]]:
    """Return each parameter's value in each config: a number, a string, or None where a config lacks it."""
    names = dict.fromkeys(name for config in configs for name in config)
    return {name: [_as_choice(config[name]) if name in config else None for config in configs] for name in names}


def _as_choice(value: Any) -> Any:
    return value if type(value) in (int, float) and abs(value) < 2**53 else str(value)


def choices(values: Sequence[Any]) -> list[Any]:
    """Return the distinct values, sorted: numbers, then strings, then None."""
    return sorted(set(values), key=lambda value: (value is None, isinstance(value, str), value))


@contextmanager
def quiet_optuna() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


def write_studies(stored: Stored, target: str) -> tuple[str, int, int]:
    """Add the stored searches to an Optuna storage. Return its name, and the counts of studies and of new trials."""
    problems, studies, added = stored.problems.set_index("id"), 0, 0
    try:
        with quiet_optuna():
            storage, name = _open(target)
            for (number, family), rows in stored.searched.groupby(["id", "family"]):
                if trials := _trials(rows, stored.values(number, rows.instance)):
                    added += _write(storage, problems.loc[number], family, rows, trials)
                    studies += 1
    except (SQLAlchemyError, OptunaError, ImportError, OSError, RuntimeError, ValueError) as error:
        cause = " ".join(str(getattr(error, "orig", None) or error).split())
        raise ArgumentError(f"--optuna: {target} cannot be used: {cause}") from None
    return name, studies, added


def _open(target: str) -> tuple[BaseStorage, str]:
    """Open an Optuna storage, and return it with the name that optuna-dashboard takes, without any password."""
    path = os.path.abspath(os.path.expanduser(target))
    if "://" not in target and path.endswith(".log"):
        return JournalStorage(JournalFileBackend(path)), path
    url = with_driver(make_url(target)) if "://" in target else URL.create("sqlite", database=path)
    if inspect(new_engine(url, poolclass=NullPool)).has_table(schema_version.name):
        raise ArgumentError("it is a database of the tuner's, and Optuna needs one of its own")
    return RDBStorage(url.render_as_string(hide_password=False)), url_name(url)


def _trials(rows: pd.DataFrame, configs: Sequence[Values]) -> list[FrozenTrial]:
    values = columns(configs)
    spaces: dict[str, BaseDistribution] = {
        name: CategoricalDistribution(choices(column)) for name, column in values.items()
    }
    return [
        create_trial(
            params={name: column[index] for name, column in values.items()},
            distributions=spaces,
            state=TrialState.FAIL if math.isnan(row.time_us) else TrialState.COMPLETE,
            value=None if math.isnan(row.time_us) else row.time_us,
            user_attrs={"status": row.status} | ({"reason": row.reason} if isinstance(row.reason, str) else {}),
        )
        for index, row in enumerate(rows.itertuples() if values else ())
    ]


def _write(storage: BaseStorage, problem: pd.Series, family: str, rows: pd.DataFrame, trials: list[FrozenTrial]) -> int:
    """Add the trials that the family's study lacks, and return their count.

    A study's choices cannot change, so a search that has continued since the last export gets a new study name.
    """
    identity = problem.key, problem.toolchain, rows.instance.tolist(), rows.time_us.tolist()
    title = f"{problem.operation} {problem.problem}, {family}, on {problem.device}"
    name = f"{title[:400]} [{hashlib.sha256(repr(identity).encode()).hexdigest()[:8]}]"
    study = optuna.create_study(storage=storage, study_name=name, direction="minimize", load_if_exists=True)
    for key, value in {"problem": problem.key, "toolchain": problem.toolchain, "unit": "microseconds"}.items():
        study.set_user_attr(key, value)
    missing = trials[storage.get_n_trials(storage.get_study_id_from_name(name)) :]
    study.add_trials(missing)
    return len(missing)
