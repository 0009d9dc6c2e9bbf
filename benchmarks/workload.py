"""The app that the benchmarks run. `treadle worker` imports it too, so its store comes from $TREADLE_URL."""

import time

from treadle import App

app = App(namespace="treadle_benchmark")


@app.task
async def add_async(a: int, b: int) -> int:
    return a + b


@app.task
def add_def(a: int, b: int) -> int:
    return a + b


@app.task
async def read_clock() -> float:
    return time.time()
