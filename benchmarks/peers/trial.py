"""One trial of one queue on a new store. It runs in the queue's environment, and leaves its figures in a file."""

import base64
import importlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from .queues import Arguments, Queue

SMALL = "user@example.com"
LARGE = base64.b64encode(os.urandom(48 * 1024)).decode()  # 64 KB that compress poorly
PATIENCE = 60


def small(queue: Queue, jobs: int, _: int) -> dict[str, float]:
    seconds = _fill(queue, jobs, SMALL, batch=1000)
    with _worker(jobs) as worker:
        return {"bulk": jobs / seconds, "drain": jobs / _checked_tally(worker, jobs, SMALL)["seconds"]}


def large(queue: Queue, jobs: int, _: int) -> dict[str, float]:
    _fill(queue, jobs, LARGE, batch=100)
    with _worker(jobs) as worker:
        return {"large": jobs / _checked_tally(worker, jobs, LARGE)["seconds"]}


def single(queue: Queue, jobs: int, samples: int) -> dict[str, float]:
    started = time.perf_counter()
    queue.enqueue_each((number, SMALL, 0.0) for number in range(jobs))
    figures = {"single": jobs / (time.perf_counter() - started)}
    with _worker(jobs, jobs + samples) as worker:
        _checked_tally(worker, jobs, SMALL)
        if samples:
            time.sleep(0.6)  # some queues are still settling the backlog
            for number in range(jobs, jobs + samples):
                time.sleep(0.02 + number % 10 * 0.00213)  # uneven, so as not to keep step with a poll
                queue.enqueue_each(_stamped(number))
            figures["pickup"] = statistics.median(_checked_tally(worker, jobs + samples, SMALL)["waits"]) * 1000
    return figures


def _stamped(number: int) -> Iterator[Arguments]:
    """Reads the clock only once the queue asks for the job, so that entering an event loop is not counted."""
    yield number, SMALL, time.monotonic()


def _fill(queue: Queue, jobs: int, text: str, batch: int) -> float:
    arguments = ((number, text, 0.0) for number in range(jobs))
    started = time.perf_counter()
    for _ in range(0, jobs, batch):
        queue.enqueue_bulk(itertools.islice(arguments, batch))
    return time.perf_counter() - started


@contextmanager
def _worker(*marks: int) -> Iterator["subprocess.Popen[bytes]"]:
    command = [sys.executable, "-m", "peers.trial", sys.argv[1], "work"]
    worker = subprocess.Popen(command, env=os.environ | {"BENCH_MARKS": json.dumps(marks)})
    try:
        yield worker
    finally:
        worker.terminate()
        with suppress(subprocess.TimeoutExpired):
            worker.wait(0.2)
        worker.kill()


def _checked_tally(worker: "subprocess.Popen[bytes]", jobs: int, text: str) -> Any:
    path = Path(f"tally-{jobs}")
    deadline = time.monotonic() + PATIENCE + jobs / 1000
    while not path.exists():
        if worker.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"The worker did not run all {jobs} jobs.")
        time.sleep(0.05)
    tally = json.loads(path.read_text())
    if sorted(tally["numbers"]) != list(range(jobs)) or tally["characters"] != jobs * len(text):
        sys.exit(f"The first {jobs} runs were not the {jobs} jobs that were enqueued, once each.")
    return tally


def main() -> None:
    module, role, *sizes = sys.argv[1:]
    queue = cast(Queue, importlib.import_module(f"peers.queues.{module}"))
    if role == "work":
        queue.work()
        return
    queue.connect()
    figures = {"small": small, "large": large, "single": single}[role](queue, *map(int, sizes))
    Path("figures").write_text(json.dumps({"settings": queue.SETTINGS, "figures": figures}))
    os._exit(0)  # the store is thrown away, and some clients take seconds to close


if __name__ == "__main__":
    main()
