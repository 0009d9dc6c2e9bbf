import os
import sys
import threading
from pathlib import Path

from dbos import DBOS
from run_log import RunLog

log = RunLog(Path("runs"))


@DBOS.step()
def record(number: int) -> int:
    return log.record(number)


@DBOS.workflow()
def child(number: int) -> int:
    return log.record(number)


@DBOS.workflow()
def steps(first: int, count: int) -> int:
    return sum(record(number) for number in range(first, first + count))


@DBOS.workflow()
def children(count: int) -> int:
    return sum(child(number) for number in range(count))


if __name__ == "__main__":
    workflow, count = sys.argv[1], int(sys.argv[2])
    # With more connections, its threads lose more time to the GIL than they gain.
    pool = {"pool_size": 3, "pool_pre_ping": False}
    DBOS(config={"name": "bench", "system_database_url": os.environ["BENCH_URL"], "db_engine_kwargs": pool})
    DBOS.launch()
    if workflow == "three":
        for number in range(count):
            DBOS.enqueue_workflow("bench", steps, 3 * number, 3)
        DBOS.register_queue("bench", worker_concurrency=100, polling_interval_sec=0.1)  # last, to start on a backlog
    elif workflow == "steps":
        steps(0, count)
    else:
        children(count)
    threading.Event().wait()
