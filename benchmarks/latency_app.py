"""The tasks whose latencies are measured. `treadle worker latency_app:app` runs them."""

import asyncio
import os
import time
from pathlib import Path

from run_log import RunLog

from treadle import App, Signal, current_job

GO = Signal("go", bool)


class Tasks:
    """Declares the tasks on an app. Those that return a time read `time.monotonic`."""

    def __init__(self, app: App, log: RunLog) -> None:
        @app.task(name="resume")
        async def resume() -> float:
            await current_job().await_("go", GO)
            return time.monotonic()

        @app.task(name="end_after")
        async def end_after(seconds: float) -> float:
            await asyncio.sleep(seconds)
            return time.monotonic()

        @app.task(name="record")
        async def record(number: int) -> int:
            return log.record(number)

        self.app, self.resume, self.end_after, self.record = app, resume, end_after, record


if "BENCH_NAMESPACE" in os.environ:
    with Path("imported").open("a") as imported:
        print(time.monotonic(), file=imported)
    app = App(namespace=os.environ["BENCH_NAMESPACE"])
    Tasks(app, RunLog(Path("runs")))
