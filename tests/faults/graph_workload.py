"""The tasks of random graphs. A job fails for as long as the file that it names exists."""

import gc
import json
import os
import time
from pathlib import Path

from treadle import App, Backoff, Fail, current_job


def declare(app: App, pause: float = 0) -> App:
    task = app.task(attempts=100, backoff=Backoff.fixed(0))

    @task
    def add(numbers: list[int], flaw: str) -> int:
        time.sleep(pause)
        if os.path.exists(flaw):
            raise Fail(flaw)
        return sum(numbers)

    @task
    def gather(numbers: list[int], flaw: str) -> int:
        job = current_job()
        return sum(job.gather("parts", [add.using(id=f"{job.id}.part").prepare(numbers, flaw), add.prepare([0], "")]))

    @task
    def alert(id: str) -> None: ...

    return app


if (settings := Path(__file__).with_name("settings.json")).exists():
    app = declare(App(**json.loads(settings.read_text())), pause=0.02)
    if __name__ == "workload":  # in a worker, whose exit would otherwise walk every module several times
        gc.freeze()
        gc.collect()  # which ends the wait that support/startup sets, so that the test runs with the usual collector
