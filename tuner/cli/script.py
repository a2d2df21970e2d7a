"""`tuner run`: call `tuner.patch()`, then run a script as Python would."""

import importlib.util
import os
import runpy
import sys
from argparse import Namespace
from pathlib import Path

import tuner
from tuner.errors import ArgumentError


def run_script(arguments: Namespace) -> None:
    words = arguments.script[arguments.script[:1] == ["--"] :]
    if not words:
        raise ArgumentError("run takes a script and its arguments")
    target = words[0]
    sys.path.insert(0, os.getcwd() if arguments.is_module else str(Path(target).resolve().parent))
    if arguments.is_module and not importlib.util.find_spec(target.partition(".")[0] or "?"):
        raise ArgumentError(f"run: there is no module {target!r}")
    if not arguments.is_module and not os.path.exists(target):
        raise ArgumentError(f"run: {target} does not exist")
    if arguments.db:
        os.environ["TUNER_DB"] = arguments.db if "://" in arguments.db else os.path.abspath(arguments.db)
    sys.argv = words
    tuner.patch()
    if arguments.is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(target), run_name="__main__")
