"""Running commands in this process."""

import json
import sqlite3

from support import REDUCE, problem

from tuner.cli.main import main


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


def column_sum(shape):
    return problem(REDUCE, shape=shape, dims="0", dtype="bf16")


def alter(db, script):
    with sqlite3.connect(db) as connection:
        connection.executescript(script)
