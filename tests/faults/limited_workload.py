"""The app for the tests of limits, dedupe, schedules and batches. Run as a script, it is one of several producers."""

import gc
import json
import os
import signal
import sys
import time
from pathlib import Path

from treadle import App, Backoff, Concurrency, Debounce, Every, Ordered, Rate, Throttle, Unique, current_job

HERE = Path(__file__).parent
EACH = 8  # calls of a task by one producer

app = App(**json.loads((HERE / "settings.json").read_text()), defaults={"backoff": Backoff.fixed(0)})
if __name__ == "workload":  # in a worker, whose exit would otherwise walk every module several times
    gc.freeze()
    gc.collect()  # which ends the wait that support/startup sets, so that the test runs with the usual collector


def log(event: str, name: object = "") -> None:
    """Appends are atomic, so the order of the lines is the order of events across all processes."""
    with open(HERE / "log", "a") as file:
        file.write(json.dumps([event, name, os.getpid()]) + "\n")


def wait_for(name: str) -> None:
    while not any((HERE / f"release-{each}").exists() for each in (name, os.getpid())):
        time.sleep(0.02)


def occupy(limit: str) -> None:
    """Stays until the test has seen every limit full."""
    log("enter", limit)
    wait_for("full")
    time.sleep(0.03)
    log("leave", limit)


@app.task(limits=[Concurrency(3, name="pool")])
def swim() -> None:
    occupy("pool")


@app.task(limits=[Concurrency(3, name="pool")])
def dive() -> None:
    occupy("pool")


@app.task(limits=[Concurrency(2, per="key")])
def keyed(key: int) -> None:
    occupy(f"key {key}")


@app.task(limits=[Ordered(per="line")])
def ordered(line: int, number: int) -> None:
    log(f"line {line}", number)
    occupy(f"line {line}")
    if number % 3 == 0 and current_job().attempt == 1:
        raise ValueError("once")


@app.task(limits=[Rate(4, 0.4)], priority=-1)
def window() -> None:
    log("window", [current_job().id, time.time()])


@app.task(limits=[Rate(10, 1, burst=4)], priority=-1)
def bucket() -> None:
    log("bucket", [current_job().id, time.time()])


@app.task(dedupe=Unique(), queue="deduped")
def unique(key: int) -> None:
    log("unique", key)


@app.task(dedupe=Debounce(0.05, per="key"), queue="deduped")
def debounced(key: int) -> None:
    log("debounced", key)


@app.task(dedupe=Throttle(3600, per="key"))
def throttled(key: int) -> None:
    log("throttled", key)


@app.task(schedule=Every(0.25))
def tick() -> None:
    log("tick", round(current_job().run_at.timestamp() * 1e6))


@app.task
def note(name: str) -> None:
    log("start", name)


@app.task(limits=[Concurrency(1)])
def alone(name: str) -> int:
    log("start", name)
    wait_for(name)
    return os.getpid()


@app.task(limits=[Rate(2, 3600)])
def hourly() -> None:
    log("start", "hourly")


@app.task(dedupe=Unique())
def fails_once(name: str) -> None:
    """The first job that it ever runs fails once released."""
    is_first = '"start"' not in (HERE / "log").read_text()
    log("start", current_job().id)
    wait_for(current_job().id)
    if is_first:
        raise ValueError("once")


@app.batch(4)
def shout(words: list[str]) -> list[str | Exception]:
    log("batch", words)
    if "crash" in words:
        os.kill(os.getpid(), signal.SIGKILL)
    if "hang" in words:
        wait_for("never")
    return [ValueError(word) if word == "bad" else word.upper() for word in words]


def produce(producer: int) -> None:
    log("producer")
    wait_for("producers")
    for number in range(EACH):
        for task in unique, debounced, throttled:
            if task.enqueue(number).created:
                log(f"created {task.name}", number)
        (swim if number % 2 else dive).enqueue()
        keyed.enqueue(number % 2)
        ordered.enqueue(producer, number)
        window.enqueue()
        bucket.enqueue()


if __name__ == "__main__":
    produce(int(sys.argv[1]))
