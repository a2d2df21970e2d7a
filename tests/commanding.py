"""Running commands in this process, and on a made-up GPU."""

import json
import sqlite3

import simulated
from simulated import GPU
from support import REDUCE, problem

from tuner.cli import commands
from tuner.cli.main import main
from tuner.tuning import inspection, recheck, rematch, run


class Terminal:
    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, line, code=0):
        assert main(line.split()) == code, self._capsys.readouterr()
        return self._capsys.readouterr()

    def json(self, line, code=0):
        return json.loads(self(f"{line} --json", code).out)

    def refuses(self, line):
        out, err = self(line, code=2)
        assert out == "" and err.count("\n") == 1
        return err


def lab_for_commands(monkeypatch, db):
    lab = simulated.Lab(monkeypatch, db)
    monkeypatch.setattr(inspection, "gpus", lambda: [])
    for module in (inspection, commands):
        monkeypatch.setattr(module, "tuning_device", lambda location: GPU)
    for module, name in ((rematch, "Crew"), (rematch, "Compilers"), (recheck, "check_size")):
        monkeypatch.setattr(module, name, getattr(run, name))
    return lab


def column_sum(shape):
    return problem(REDUCE, shape=shape, dims="0", dtype="bf16")


def alter(db, script):
    with sqlite3.connect(db) as connection:
        connection.executescript(script)
