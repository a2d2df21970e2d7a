"""Running a script or a command in a process that has imported torch already, which saves seconds.

The process has imported neither Triton nor this package. Tests of how Python starts or ends use `support.python`.
"""

import atexit
import gc
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path
from types import ModuleType

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "sqlalchemy.dialects.sqlite", "pytest"])


def forked_python(*arguments, code=0, **environment):
    """The output and the errors of `python ARGUMENTS`, which must exit with `code`."""
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "out"), Path(folder, "err")
        process = _context.Process(target=_run, args=(list(map(str, arguments)), {**os.environ, **environment}, files))
        process.start()
        process.join(400)
        process.kill()
        out, err = (each.read_text() for each in files)
    assert process.exitcode == code, out + err
    return out, err


def _run(arguments, environment, files):
    gc.freeze()
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, file in enumerate(files, 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT), descriptor)
    try:
        match arguments:
            case ["-m", module, *rest]:
                sys.argv = [module, *rest]
                runpy.run_module(module, run_name="__main__", alter_sys=True)
            case ["-c", source, *rest]:
                sys.argv, sys.modules["__main__"] = ["-c", *rest], ModuleType("__main__")
                exec(source, vars(sys.modules["__main__"]))
            case [script, *_]:
                sys.argv, sys.path[:0] = arguments, [os.path.dirname(os.path.abspath(script))]
                runpy.run_path(script, run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # multiprocessing would skip them
