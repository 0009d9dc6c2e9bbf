import os
import sys
from pathlib import Path

from realistic import declare_idle_tasks
from run_log import RunLog

from treadle import App, current_job

app = App(os.environ["BENCH_URL"])
declare_idle_tasks(app)
log = RunLog(Path("runs"))


async def record(number: int) -> int:
    return log.record(number)


child = app.task(name="child")(record)


@app.task(name="steps")
async def steps(first: int, count: int) -> int:
    job = current_job()
    return sum([await job.astep(f"step {number}", record, number) for number in range(first, first + count)])


@app.task(name="children")
async def children(count: int) -> int:
    job = current_job()
    return sum([(await job.agather(f"child {number}", [child.prepare(number)]))[0] for number in range(count)])


if __name__ == "__main__":
    workflow, count = sys.argv[1], int(sys.argv[2])
    if workflow == "three":
        app.enqueue_many([steps.prepare(3 * number, 3) for number in range(count)])
    else:
        (steps.prepare(0, count) if workflow == "steps" else children.prepare(count)).enqueue()
    app.close()
    program = str(Path(sys.executable).with_name("treadle"))
    os.execv(program, [program, "worker", "peers.engines.treadle:app", "--concurrency=100"])
