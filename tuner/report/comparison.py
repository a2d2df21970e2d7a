"""The report's section on which winners are slower than those in another database or exported table."""

from collections import defaultdict
from typing import Any

import pandas as pd

from tuner.report.frames import Stored
from tuner.report.section import Section, counted, geometric_mean, records

_VERDICTS = ("slower", "missing", "faster", "same", "new")
_COLUMNS = [
    *("id", "operation", "problem", "verdict", "slowdown", "time_us", "other_us", "device", "other_device"),
    *("toolchain", "other_toolchain", "winner", "other_winner", "winner_source", "other_source"),
]

Row = dict[str, Any]


def comparison(stored: Stored, other: Stored, allowed: float) -> Section:
    """Build the section that compares the winners of two databases.

    A GPU model that both have is compared with itself. A model that only one has is compared with each model that only
    the other has.
    """
    winners, other_winners = _latest(stored), _latest(other)
    shared = {row["device"] for row in winners} & {row["device"] for row in other_winners}

    def key(row: Row) -> tuple[str | None, ...]:
        return row["operation"], row["key"], row["device"] if row["device"] in shared else None

    others = defaultdict(list)
    for row in other_winners:
        others[key(row)].append(row)
    rows = [
        _compared(winner, counterpart, allowed) for winner in winners for counterpart in others.get(key(winner), [{}])
    ]
    known = set(map(key, winners))
    rows += [_compared({}, counterpart, allowed) for counterpart in other_winners if key(counterpart) not in known]
    rows.sort(key=lambda row: (_VERDICTS.index(row["verdict"]), -(row["slowdown"] or 0)))
    table = pd.DataFrame(rows, columns=_COLUMNS).astype({"id": "Int64", "slowdown": float})
    answer = _answer(table, allowed)
    if any(row["interpreted"] for row in (*winners, *other_winners)):
        answer += " Some of the times are the interpreter's."
    return Section("comparison", f"What is slower than in {other.name}?", answer, {"comparison": table})


def _latest(stored: Stored) -> list[Row]:
    """Return one winner for each problem and device: the first that runs, or else the first that is stored."""
    won = stored.won.sort_values(["runs", "id"], ascending=[False, True])
    won = won.drop_duplicates(["operation", "key", "device"]).sort_values("id")
    return records(won.assign(source=stored.sources(won)))


def _compared(winner: Row, counterpart: Row, allowed: float) -> Row:
    row = {name: (winner or counterpart)[name] for name in ("operation", "problem")} | {
        "id": winner.get("id"),
        "slowdown": None,
    }
    row |= {"time_us": winner.get("time_us"), "other_us": counterpart.get("time_us")}
    for name, field in {"device": "device", "toolchain": "toolchain", "winner": "instance"}.items():
        row |= {name: winner.get(field), f"other_{name}": counterpart.get(field)}
    row |= {"winner_source": winner.get("source"), "other_source": counterpart.get("source")}
    if not (winner and counterpart):
        return row | {"verdict": "new" if winner else "missing"}
    fast, slow = sorted((winner["time_us"], counterpart["time_us"]))
    differs = slow - fast > max(allowed * fast, winner["spread_us"] + counterpart["spread_us"])
    verdict = "same" if not differs else "slower" if winner["time_us"] == slow else "faster"
    return row | {"verdict": verdict, "slowdown": winner["time_us"] / counterpart["time_us"]}


def _answer(table: pd.DataFrame, allowed: float) -> str:
    counts = table.verdict.value_counts()
    slower, missing, faster, same, new = (int(counts.get(verdict, 0)) for verdict in _VERDICTS)
    sentences = ["The two have no problem in common."]
    if mean := geometric_mean(table.slowdown):
        pairs = counted(slower + faster + same, "pair")
        sentences = [
            f"Of {pairs} of winners, {slower:,} slower here and {faster:,} faster, by over {100 * allowed:g}%.",
            f"By the geometric mean, those here take {mean:.2f}x the time.",
        ]
    if missing or new:
        sentences.append(f"Tuned only there: {missing:,}; only here: {new:,}.")
    return " ".join(sentences)
