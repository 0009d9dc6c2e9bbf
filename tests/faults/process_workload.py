"""An app whose handlers use their process as a script would: its main thread, signals, forks and output."""

import asyncio
import gc
import json
import logging.config
import multiprocessing
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from functools import wraps
from pathlib import Path

from greenlet import greenlet

from treadle import App, Concurrency, Retry, current_job

HERE = Path(__file__).parent


def log(event: str, name: str = "") -> None:
    with open(HERE / "log", "a") as file:
        file.write(json.dumps([event, name, os.getpid()]) + "\n")


def is_main() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def lifespan(app):
    logging.config.dictConfig({"version": 1})
    with closing(sqlite3.connect(":memory:")) as connection:  # which refuses every other thread
        yield connection


app = App(**json.loads((HERE / "settings.json").read_text()), defaults={"attempts": 1}, lifespan=lifespan)
if __name__ == "workload":  # in a worker, whose exit would otherwise walk every module several times
    gc.freeze()
    gc.collect()  # which ends the wait that support/startup sets, so that the test runs with the usual collector


@app.on("progress")
async def heard(info) -> None:
    log("progress", info.task)


if os.environ.get("ASYNC_MIDDLEWARE"):

    @app.middleware
    async def around(job):
        yield
        assert is_main()


@app.task(isolated=True)
def on_main_thread() -> int:
    job = current_job()
    assert asyncio.get_event_loop().run_until_complete(asyncio.sleep(0, 1)) == 1
    assert asyncio.run(asyncio.sleep(0, 2)) == 2
    assert job.step("query", lambda: job.resources.execute("SELECT 3").fetchone()[0]) == 3
    job.progress(50)
    while '"progress"' not in (HERE / "log").read_text():  # an async listener runs while the handler blocks
        time.sleep(0.01)
    assert signal.getsignal(signal.SIGALRM) is signal.SIG_DFL
    assert signal.alarm(1000) == 0
    signal.signal(signal.SIGALRM, lambda *_: None)
    return os.getpid()


def plainly(handler):
    return wraps(handler)(lambda: handler())


@app.task(isolated=True)
async def async_on_main_thread() -> bool:
    return is_main()


@app.task(isolated=True)
@plainly
async def decorated_on_main_thread() -> bool:
    return is_main()


@app.batch(2, wait=0, isolated=True)
def batch_on_main_thread(items: list[int]) -> list[bool]:
    return [is_main() for _ in items]


@app.task(isolated=True, attempts=2, limits=[Concurrency(1, per="tenant", name="api")])
def calls_api(tenant: str) -> None:
    if tenant == "refused":
        raise Retry(600, spend=False, pause="api")


@app.task(isolated=True, timeout=0.2)
def blocks(how: str) -> None:
    try:
        if how == "step":
            current_job().step("nap", time.sleep, 60)
        elif how == "greenlet":  # as in Playwright's sync API
            greenlet(lambda: time.sleep(60)).switch()
        elif how == "subprocess":
            subprocess.run(["sleep", "60"])
        else:
            # Its store call is still waiting for this lock when the time is up.
            holder = sqlite3.connect(HERE / "jobs.db", check_same_thread=False)
            holder.execute("BEGIN IMMEDIATE")
            threading.Timer(0.7, holder.close).start()
            chatty.using(queue="unserved", delay=1000).enqueue()
            time.sleep(60)
    except Exception:
        time.sleep(60)
    finally:
        log("finally", how)


@app.task(isolated=True, timeout=0.2)
async def blocks_the_loop() -> None:
    try:
        time.sleep(60)
    finally:
        await asyncio.sleep(0.05)
        log("finally", "async")


@app.task
def terminates(method: str) -> int | None:
    helper = multiprocessing.get_context(method).Process(target=time.sleep, args=[60])
    helper.start()
    helper.terminate()
    helper.join(5)
    return helper.exitcode


@app.task
def uses_pools() -> list[int]:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply_async(time.sleep, [60])
    with ProcessPoolExecutor(1) as executor:
        return list(executor.map(abs, [-1, -2]))


def _fork(code: int | None) -> int:
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return -1 if code is None else sys.exit(code)


@app.task
def forks(code: int | None) -> int:
    return _fork(code)


@app.task
async def forks_on_loop(code: int | None) -> int:
    return _fork(code)


@app.task
def chatty() -> None:
    print("a whole line")


@app.task(timeout=0.1)
def stuck() -> None:
    print("half a line", end="")
    time.sleep(60)


@app.task
def broken() -> None:
    raise RuntimeError("the kettle is empty")


@app.task
def dies() -> None:
    os._exit(1)


@app.task
def zombies_of_orphans() -> int:
    """Orphans some processes, and waits until they are gone. Returns how many are left."""
    pids = [subprocess.check_output("true & echo $!", shell=True, text=True).strip() for _ in range(3)]
    ends = time.monotonic() + 5
    while (left := sum(Path("/proc", pid).exists() for pid in pids)) and time.monotonic() < ends:
        time.sleep(0.05)
    return left


@app.task
def runs_a_loop() -> int:
    return asyncio.run(asyncio.sleep(0.01, 1))


@app.task(timeout=0.3, attempts=1)
def waits_for_a_subprocess() -> None:
    subprocess.run(["sleep", "60"])
