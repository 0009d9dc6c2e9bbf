"""The app that the benchmarks run. `treadle worker` imports it too, so its store comes from $TREADLE_URL."""

import os
import time

from treadle import App, Rate

app = App(namespace=os.environ.get("BENCHMARK_NAMESPACE", "treadle_benchmark"))


@app.task
async def add_async(a: int, b: int) -> int:
    return a + b


@app.task
def add_def(a: int, b: int) -> int:
    return a + b


@app.task
async def total(numbers: list[int]) -> int:
    return sum(numbers)


@app.task(limits=[Rate(1, 3600, per="key")])
async def hourly(key: str) -> None:
    pass


# On the same store, but nothing is ever parked here.
control = App(namespace="treadle_benchmark_control")


@control.task
async def add_alone(a: int, b: int) -> int:
    return a + b


@app.task
async def read_clock() -> float:
    return time.time()
