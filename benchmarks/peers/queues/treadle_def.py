import os
import sys
from collections.abc import Iterable
from pathlib import Path

from realistic import declare_idle_tasks

from treadle import App

from ..tally import URL, record
from . import Arguments

SETTINGS = "26 tasks, def handler, `treadle worker` with no options"

app = App(URL)
declare_idle_tasks(app)


@app.task
def handle(number: int, text: str, sent: float) -> int:
    return record(number, text, sent)


def connect() -> None:
    app.jobs.count()
    handle.prepare(0, "", 0)


def enqueue_each(jobs: Iterable[Arguments]) -> None:
    for job in jobs:
        handle.enqueue(*job)


def enqueue_bulk(jobs: Iterable[Arguments]) -> None:
    app.enqueue_many([handle.prepare(*job) for job in jobs])


def work() -> None:
    program = str(Path(sys.executable).with_name("treadle"))
    os.execv(program, [program, "worker", f"{__name__}:app"])
