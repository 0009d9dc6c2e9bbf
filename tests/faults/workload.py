"""The app that the fault tests run. It is copied to each test's folder, beside its settings and its log."""

import asyncio
import ctypes
import gc
import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from treadle import App, Backoff, current_job

HERE = Path(__file__).parent
hoard = []


def log(event: str, name: str = "") -> None:
    with open(HERE / "log", "a") as file:
        file.write(json.dumps([event, name, os.getpid()]) + "\n")


@contextmanager
def lifespan(app):
    log("open")
    yield
    log("close")


app = App(**json.loads((HERE / "settings.json").read_text()), defaults={"backoff": Backoff.fixed(0)}, lifespan=lifespan)
if __name__ == "workload":  # in a worker, whose exit would otherwise walk every module several times
    gc.freeze()
    gc.collect()  # which ends the wait that support/startup sets, so that the test runs with the usual collector


def is_released(name: str) -> bool:
    return any((HERE / f"release-{each}").exists() for each in (name, os.getpid()))


@app.task
def note(name: str, megabytes: int = 0) -> int:
    log("start", name)
    hoard.append(b"x" * (megabytes << 20))
    return os.getpid()


@app.task
def hold(name: str) -> int:
    """Ignores every request to stop."""
    log("start", name)
    while not is_released(name):
        time.sleep(0.02)
    log("end", name)
    return os.getpid()


@app.task
async def hold_politely(name: str) -> int:
    log("start", name)
    while not is_released(name):
        await asyncio.sleep(0.02)
    log("end", name)
    return os.getpid()


@app.task
async def block_loop(name: str, seconds: int) -> None:
    log("start", name)
    time.sleep(seconds)


@app.task
def hold_gil(name: str, seconds: int) -> None:
    log("start", name)
    ctypes.PyDLL(None).sleep(seconds)


@app.task
def die(name: str, how: str) -> None:
    log("start", name)
    while not is_released(name):
        time.sleep(0.02)
    if how == "exit":
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)


@app.task
def explode() -> None:
    raise ValueError("boom")


@app.task
def report(name: str) -> int:
    current_job().progress(40, "under way")
    hold.fn(name)
    return len(name)


@app.task
def pass_on(text: str) -> str:
    note.enqueue("child")
    return text


@app.task
def terminate_a_subprocess() -> int:
    process = subprocess.Popen(["sleep", "10"])
    process.terminate()
    return process.wait()


@app.task
async def hold_in_thread(name: str) -> None:
    await asyncio.to_thread(hold.fn, name)


@app.task
def run_subprocess(name: str) -> int:
    script = 'echo "[\\"start\\", \\"$0\\", $$]" >> log; until [ -e release-$0 ]; do sleep 0.05; done'
    return subprocess.run(["sh", "-c", script, name], cwd=HERE).returncode


@app.task
def shout(name: str) -> str:
    log("start", name)
    return name.upper()


@cache
def tally_file() -> int:
    return os.open(HERE / f"tally-{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)


@app.task
async def tally(number: int) -> None:
    os.write(tally_file(), b"%d\n" % number)
