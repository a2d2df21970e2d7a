"""The main loops of the helper process and of each worker that it forks."""

import ctypes
import faulthandler
import gc
import json
import os
import pickle
import resource
import select
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import NoReturn

from tuner.processes import Process
from tuner.runtime.triton_api.compiler import assume_triton_hash
from tuner.runtime.triton_api.errors import error_summary
from tuner.runtime.triton_api.interception import intercept_launches
from tuner.startup.sitecustomize import VARIABLE
from tuner.workers.jobs import UNSENT

_PR_SET_PDEATHSIG = 1


def serve(descriptor: str | int, caller: str | int, jobs: str) -> NoReturn:
    """Fork and kill workers on request, until the caller is gone. `jobs` is the module that they will need."""
    watched = Process(int(caller))
    import_module(jobs)
    gc.freeze()  # or a worker's first collection would visit all that was imported, and so copy its pages
    control = socket.socket(fileno=int(descriptor))
    workers: set[int] = set()
    # A child that the caller forked can hold the socket open, so watch the caller itself as well.
    with suppress(OSError):
        while watched.is_alive():
            if not select.select([control], [], [], 0.2)[0]:
                continue
            message, descriptors, _, _ = socket.recv_fds(control, 64, 2)
            if not message:
                break
            if (request := json.loads(message)) == "fork":
                reply = _fork(control, *descriptors)
                workers.add(reply)
            else:
                workers.remove(request)
                reply = _kill(request)
            control.send(str(reply).encode())
    for pid in workers:
        _kill(pid)
    os._exit(0)


def _fork(control: socket.socket, connection: int, log: int) -> int:
    if pid := os.fork():
        with suppress(OSError):
            os.setpgid(pid, pid)  # its compilers join its group, and die with it
        os.close(connection)
        os.close(log)
        return pid
    try:
        control.close()
        os.setpgid(0, 0)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.set_inheritable(connection, False)
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.disable()
        _work(Connection(connection))
    finally:
        os._exit(1)


def _kill(pid: int) -> int:
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _work(connection: Connection) -> None:
    """Take the caller's import path and environment, then answer each job with ("started", None) and its outcome."""
    sys.path[:], environment, triton_hash, new_state = connection.recv()
    if triton_hash:
        assume_triton_hash(triton_hash)
    interpret = os.environ["TRITON_INTERPRET"]
    os.environ.clear()
    # A reference may call tuned code. Tuning that here would wait for the GPU's lock, which this worker holds.
    os.environ.update(environment, TRITON_INTERPRET=interpret, TUNER_ON_MISS="predict", TUNER_RECORD="")
    os.environ[VARIABLE] = ""
    intercept_launches(None)  # a copy of the caller would record its launches, or change them
    if torch := sys.modules.get("torch"):
        torch.seed()  # a fork has its parent's random state
    state = new_state()
    while True:
        message = connection.recv_bytes()
        try:
            job, arguments = pickle.loads(message)
        except Exception as error:
            connection.send((UNSENT, f"it cannot be sent to a worker: {error_summary(error)}", False))
            continue
        try:
            with state.exclusive():
                connection.send(("started", None))
                connection.send(("ok", job(state, *arguments)))
        except Exception as error:
            connection.send(state.classify(error))
