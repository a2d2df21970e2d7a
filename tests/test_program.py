"""Any program runs under `run` and `profile` as it does alone, and each of its Python processes is reached."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from tuner.cli.main import main

TUNER = [sys.executable, "-m", "tuner"]


def run(*words, **options):
    return subprocess.run([*TUNER, *map(str, words)], capture_output=True, text=True, timeout=200, **options)


def script(tmp_path, text, name="program.py"):
    (tmp_path / name).write_text(text)
    return tmp_path / name


@pytest.mark.parametrize("command", ["run", "profile"])
def test_arguments_input_output_and_exit_code_are_the_programs_own(command, tmp_path):
    text = "import sys; print(sys.argv[1:], input(), sys.path); print('said', file=sys.stderr); sys.exit(7)"
    words = [script(tmp_path, text), "--db", "x y", "-m", "--", "--help"]
    alone = subprocess.run([sys.executable, *words], capture_output=True, text=True, input="typed\n")
    done = run(command, *words, input="typed\n")
    assert (done.returncode, done.stdout) == (7, alone.stdout) and done.stderr.startswith("said\n")
    assert done.stderr.endswith("said\n" if command == "run" else "exit code 7, before it launched any Triton kernel\n")


def test_a_command_a_module_and_a_package_folder_run(tmp_path):
    (tmp_path / "echo").mkdir()  # as a project's source folder has the name of its command
    script(tmp_path / "echo", "print('package')", "__main__.py")
    outputs = [run("run", *words, cwd=tmp_path).stdout for words in (["echo", "-n", "hi"], ["-m", "echo"], ["./echo"])]
    assert outputs == ["hi", "package\n", "package\n"]
    assert run("run", "sh", "-c", "kill -TERM $$").returncode == -signal.SIGTERM
    assert run("run", "sh", "-c", "yes | head -1").stderr == ""  # SIGPIPE is not ignored


def test_a_process_without_triton_loads_nothing_of_the_tuner_and_runs_the_users_sitecustomize(tmp_path):
    script(tmp_path, "MINE = 1", "sitecustomize.py")
    text = "import sys, sitecustomize; print(sitecustomize.MINE, [m for m in sys.modules if 'tuner.' in m + '.'])"
    done = run("run", sys.executable, "-c", text, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert (done.stdout, done.stderr) == ("1 []\n", "")


STARTS = """
import multiprocessing, os, subprocess, sys
CHECK = "import triton, os; os.write(1, triton.autotune.__module__.encode() + b' ')"
PYTHON = [sys.executable, "-c", CHECK]
ROOT = {"PYTHONPATH": sys.argv[-1]}
if __name__ == "__main__":
    started = [subprocess.Popen(PYTHON, env=ROOT), subprocess.Popen(PYTHON, env=ROOT, close_fds=False)]
    started.append(subprocess.Popen(["sh", "-c", '"$@"', "sh", *PYTHON], env=ROOT))
    os.environ.update(ROOT)
    contexts = map(multiprocessing.get_context, ("fork", "forkserver", "spawn"))
    workers = [context.Process(target=exec, args=[CHECK]) for context in contexts]
    [worker.start() for worker in workers]
    [worker.join() for worker in workers], [process.wait() for process in started]
    os.execve(sys.executable, PYTHON, ROOT)
"""


def test_processes_are_reached_however_they_are_started_and_whatever_their_environment(tmp_path):
    root = os.path.dirname(os.path.dirname(__file__))
    done = run("run", script(tmp_path, STARTS), root)
    assert done.stdout.split() == ["tuner.targets.patching"] * 7, done.stderr


def test_a_python_without_the_tuner_says_so_and_runs_on(tmp_path):
    script(tmp_path, "print('another triton')", "triton.py")
    done = run("run", script(tmp_path, "import sys; sys.modules['tuner'] = None; import triton"))
    assert (done.returncode, done.stdout) == (0, "another triton\n") and "are left as they are" in done.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run", "takes a script or a command"),
        ("run absent.py", "absent.py does not exist"),
        ("profile absent serve", "absent does not exist, as a script or as a command"),
        ("run -m absent", "no module 'absent'"),
        ("run python3 -uI x.py", "with -uI Python loads nothing"),
        ("profile --for 0 true", "--for: expected"),
        ("profile --out x.txt true", "--out: expected"),
        ("profile true", "true launched no Triton kernel"),
        ("optimize --seconds -1 true", "seconds: expected"),
        ("optimize --vary BLOCK=1 true", "--vary: expected KERNEL.NAME="),
        ("optimize --vary k.A=1,2,3,4,5,6,7,8,9 --vary k.B=1,2,3,4,5,6,7,8 true", "over 64 combinations"),
        ("optimize --db table.json true", "table.json"),
    ],
)
def test_bad_input_gets_one_sentence(words, cause, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert main(words.split()) == 2
    out, err = capsys.readouterr()
    assert cause in err and err.count("\n") == 1 and not out


WAITS = """
import os, signal, subprocess, sys, time
count = []
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, frame: count.append(number))
worker = subprocess.Popen([sys.executable, __file__, "worker"]) if len(sys.argv) == 1 else print("ready", flush=True)
end = time.monotonic() + 20
while not count and time.monotonic() < end:
    time.sleep(0.01)
time.sleep(0.3)
if worker:
    worker.kill() if count == [signal.SIGTERM] else worker.wait()
print("got", "main" if worker else "worker", *map(int, count), flush=True)
"""


@pytest.mark.parametrize(
    ("send", "number", "expected"),
    [
        (os.killpg, signal.SIGINT, ["got worker 2", "got main 2"]),
        (os.kill, signal.SIGINT, ["got worker 2", "got main 2"]),
        (os.kill, signal.SIGTERM, ["got main 15"]),
    ],
)
def test_a_signal_reaches_the_program_once(tmp_path, send, number, expected):
    command = [*TUNER, "profile", script(tmp_path, WAITS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        assert process.stdout.readline() == "ready\n"
        send(process.pid, number)
        assert process.stdout.read().splitlines() == expected


def test_ctrl_c_in_a_terminal_reaches_the_program_once(tmp_path):
    terminal, inside = pty.openpty()
    login = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    with subprocess.Popen([sys.executable, "-c", login, *TUNER, "profile", script(tmp_path, WAITS)], stdin=inside):
        shown = os.read(terminal, 100)
        os.write(terminal, b"\x03")
        while b"Triton" not in shown:
            shown += os.read(terminal, 1000)
    assert b"got worker 2\r\ngot main 2\r\n" in shown


def test_for_ends_the_program_as_ctrl_c_does(tmp_path):
    assert run("profile", "--for", 1.5, script(tmp_path, WAITS)).stdout == "ready\ngot worker 2\ngot main 2\n"


KILLED = """
import multiprocessing, os, signal, time, torch, triton, triton.language as tl

@triton.jit
def fill(x, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), 1.0)

def work():
    x = torch.zeros(16, device="cpu" if "TRITON_INTERPRET" in os.environ else "cuda")
    for _ in range(5):
        fill[(1,)](x, 16)
    fill.run(x, BLOCK=8, grid=(1,), warmup=False)
    time.sleep(1.2)
    os.kill(os.getpid(), signal.SIGKILL)

worker = multiprocessing.get_context("fork").Process(target=work)
worker.start()
worker.join()
raise SystemExit(3)
"""


def test_the_record_of_a_killed_worker_and_a_failed_program_is_used(tmp_path):
    program = script(tmp_path, KILLED)
    done = run("profile", "--out", tmp_path / "out.json", program)
    assert done.returncode == 3 and "exit code 3; what it had launched" in done.stderr, done.stderr
    kernels = json.loads((tmp_path / "out.json").read_text())["kernels"]
    rows = sorted((kernel["site"], kernel["name"], kernel["calls"]) for kernel in kernels)
    assert rows == [(f"{program}:11", "fill", 5), (f"{program}:12", "fill", 1)]
    assert 0 < sum(kernel["share"] for kernel in kernels) <= 1.0001
