"""The app for the tests of slots: isolated tasks and handlers that wait for other jobs."""

import gc
import json
import os
import time
from pathlib import Path

from treadle import App, Backoff, current_job

HERE = Path(__file__).parent
app = App(**json.loads((HERE / "settings.json").read_text()), defaults={"backoff": Backoff.fixed(0)})
if __name__ == "workload":  # in a worker, whose exit would otherwise walk every module several times
    gc.freeze()
    gc.collect()  # which ends the wait that support/startup sets, so that the test runs with the usual collector


def log(event, name):
    with open(HERE / "log", "a") as file:
        file.write(json.dumps([event, name, os.getpid()]) + "\n")


def hold(name):
    """Ignores every request to stop."""
    log("start", name)
    while not (HERE / f"release-{name}").exists():
        time.sleep(0.02)
    log("end", name)
    return os.getpid()


@app.task
def shared(name: str) -> int:
    return hold(name)


@app.task
def quick() -> None:
    pass


@app.task(isolated=True)
def alone(name: str) -> int:
    return hold(name)


@app.batch(size=10, wait=0, isolated=True)
def alone_in_batches(names: list[str]) -> list[int]:
    return [len(names)] * len(names)


@app.task(isolated=True)
def alone_parent(name: str) -> list[int]:
    return [os.getpid(), alone.enqueue(name).result()]


@app.task
def parent(name: str) -> int:
    return shared.enqueue(name).result()


@app.task
async def async_parent(name: str) -> int:
    return await (await shared.aenqueue(name)).aresult()


@app.task
def poison(others: int) -> None:
    log("start", "poison")
    while current_job().attempt == 1 and (HERE / "log").read_text().count("start") <= others:
        time.sleep(0.02)
    os._exit(1)
