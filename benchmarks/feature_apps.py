"""An app for each feature that is measured. `treadle worker feature_apps:app` runs the one in $BENCH_CASE."""

import asyncio
import os
import time
from pathlib import Path
from typing import Any

from realistic import declare_idle_tasks
from run_log import RunLog

from treadle import App, Concurrency, Fair, Ordered, Rate, Task, Unique

KEYS = 1000
HANDLER_SECONDS = 0.02  # in the case "slow"
OPTIONS: dict[str, dict[str, Any]] = {
    "timeout": {"timeout": 60},
    "unique": {"dedupe": Unique(per="number", until="finished")},
    "concurrency": {"limits": [Concurrency(5, per="key")]},
    "rate": {"limits": [Rate(1000, per="key")]},  # never spent, so the figure is the limit's own cost
    "ordered": {"limits": [Ordered(per="key")]},
}


def declare(app: App, case: str, log: RunLog) -> list[Task[[int, str], int]]:
    """Declares a case's tasks, and returns those that get jobs."""

    async def quick(number: int, key: str) -> int:
        return log.record(number)

    async def slow(number: int, key: str) -> int:
        started = time.monotonic()
        await asyncio.sleep(HANDLER_SECONDS)
        return log.record(number, started)

    if case == "app":
        declare_idle_tasks(app)
    elif case == "idle-limit":
        app.task(name="idle", limits=[Concurrency(5, per="key")])(quick)
    elif case == "fair":
        app.queue("default", limits=[Fair(per="key")])
    tasks: list[Task[[int, str], int]] = [
        app.task(name=f"work_{number}", **OPTIONS.get(case, {}))(slow if case == "slow" else quick)
        for number in range(100 if case == "tasks" else 1)
    ]
    for task in tasks:
        task.prepare(0, "")  # builds its validator, which is part of starting up
    return tasks


if "BENCH_CASE" in os.environ:
    app = App(namespace=os.environ["BENCH_NAMESPACE"])
    declare(app, os.environ["BENCH_CASE"], RunLog(Path("runs")))
