"""Loads a target's stored rows, and translates those of earlier releases into today's form as it does so.

No other part of the pipeline knows that earlier releases hashed code, named configs or listed them otherwise.
"""

from dataclasses import replace
from typing import TypeVar

from tuner.compat import release_0_1, release_0_2
from tuner.compat.strings import CRC_LIST, names_in_list
from tuner.core.fingerprint import CURRENT
from tuner.core.problem import Problem
from tuner.core.target import Target
from tuner.storage.database import Database
from tuner.storage.records import ProblemKey, SearchedList, StoredProblem, Trial, Winner, list_digest

Row = TypeVar("Row", Trial, Winner)


def load_problem(database: Database, target: Target, problem: Problem, key: ProblemKey) -> list[StoredProblem]:
    """Return what is stored for one problem on one device, under each toolchain."""
    keys = [replace(key, problem=text) for text in stored_keys(database, target, problem, key.problem)]
    found = [stored for stored_key in keys for stored in database.find(stored_key)]
    for stored in found:
        # Earlier releases stored no call id, but their problem row has the size of the first call that was tuned.
        translate(stored, target, target.call_id(problem) if stored.key.min_bytes == key.min_bytes else "")
    return found


def stored_keys(database: Database, target: Target, problem: Problem, key: str) -> list[str]:
    """Return a problem's `key`, and those that earlier releases gave it if the database may have them."""
    keys = [key]
    if "@" in key and release_0_1.has_code_in_key(problem):
        fingerprints = (winner.fingerprint for _, winner in database.winners_of(target.name))
        keys += [release_0_1.key(target, problem)] if any(map(_is_of_release_0_1, fingerprints)) else []
    if hasattr(problem, "tensor_kinds"):
        keys += [release_0_2.key(known, problem.inputs) for known in keys]
    return list(dict.fromkeys(keys))


def translate(stored: StoredProblem, target: Target, call_id: str = "") -> None:
    """Translate a stored problem into today's form, in place. Rows that name no call get `call_id`."""
    stored.trials = [translated(trial, target, call_id) for trial in stored.trials]
    # Release 0.1 did not record the checks under which it found a result wrong.
    kept = (trial for trial in stored.wrong_before if not _is_of_release_0_1(trial.fingerprint))
    stored.wrong_before = [translated(trial, target, call_id) for trial in kept]
    stored.untranslated |= {
        today: winner for winner in stored.winners if (today := translated(winner, target, call_id)) is not winner
    }
    stored.winners = [translated(winner, target, call_id) for winner in stored.winners]
    stored.lists = [_translated_list(searched, target, call_id) for searched in stored.lists]


def translated(row: Row, target: Target, call_id: str = "") -> Row:
    """Return a trial or a winner in today's form, which for most is the row itself."""
    if call_id and not row.call_id:
        row = replace(row, call_id=call_id)
    if _is_of_release_0_1(row.fingerprint):
        name, fingerprint = translated_candidate(row.instance, row.fingerprint, target)
        row = replace(row, instance=name, fingerprint=fingerprint)
    elif (fingerprint := _with_source_files(row.fingerprint, target)) != row.fingerprint:
        row = replace(row, fingerprint=fingerprint)
    return row


def translated_candidate(name: str, fingerprint: str, target: Target) -> tuple[str, str]:
    """Return a stored candidate's name and fingerprint in today's form."""
    if not _is_of_release_0_1(fingerprint):
        return name, _with_source_files(fingerprint, target)
    return translated_name(name, target), CURRENT if fingerprint in release_0_1.fingerprints(target) else fingerprint


def translated_name(name: str, target: Target) -> str:
    """Return today's name of a config. It differs only where release 0.1 put a digest of code or a file into it."""
    if "@" not in name or target.existing(name):
        return name
    return release_0_1.todays_names(target.known_configs().values()).get(name, name)


def _translated_list(searched: SearchedList, target: Target, call_id: str) -> SearchedList:
    if not searched.digest.startswith(CRC_LIST):
        fingerprint = _with_source_files(searched.fingerprint, target)
        return replace(searched, call_id=searched.call_id or call_id, fingerprint=fingerprint)
    known = target.known_configs()
    aliases = {name: name for name in known}
    if _is_of_release_0_1(searched.fingerprint):
        aliases |= release_0_1.todays_names(known.values())
    names = names_in_list(searched.digest, aliases)
    return replace(
        searched,
        call_id=call_id,
        fingerprint=translated_candidate("", searched.fingerprint, target)[1],
        digest=list_digest(names) if len(names) == searched.size else "",
        names=names,
    )


def _with_source_files(fingerprint: str, target: Target) -> str:
    """Add a function's C and CUDA files, as they are now, to a fingerprint of release 0.2, which left them out."""
    if target.python_digest and target.version and fingerprint.startswith(target.python_digest):
        return target.version[0] + fingerprint.removeprefix(target.python_digest)
    return fingerprint


def _is_of_release_0_1(fingerprint: str) -> bool:
    return ":" not in fingerprint and fingerprint != CURRENT
