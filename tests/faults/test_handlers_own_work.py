"""A handler's subprocesses and the app's log handlers, under a real `treadle worker`."""

import sys

import pytest
from support.waiting import until

from .harness import PATIENCE, errors, is_alive, reach

EXTRAS = """
import logging, sqlite3
from workload import *

class Blocked(logging.Handler):
    def emit(self, record):
        while hasattr(record, "job_id") and not is_released("log"):
            time.sleep(0.02)

app.logger.addHandler(Blocked())

@app.task(name="book", attempts=1)
def book() -> None:
    tx = sqlite3.connect(HERE / "jobs.db", timeout=30)
    tx.execute("BEGIN IMMEDIATE")
    current_job().complete(tx=tx)
    tx.rollback()  # so that a failure is logged once the store has answered

@app.task(name="convert", attempts=1, timeout=1)
def convert() -> None:
    subprocess.run(["sh", "-c", "sleep 20 & echo $! > grandchild; wait"], capture_output=True)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="It needs a POSIX shell.")
def test_neither_a_blocked_log_handler_nor_a_timed_out_subprocess_costs_a_process(sqlite_fleet):
    fleet = sqlite_fleet
    (fleet.folder / "extras.py").write_text(EXTRAS)
    bystander = fleet.enqueue("hold", "bystander")
    fleet.worker("-p", 1, target="extras:app")
    child = fleet.started("bystander")

    reach(fleet.app.enqueue("book", {}), "failed")
    reach(timed_out := fleet.app.enqueue("convert", {}), "failed")
    assert errors(timed_out) == ["TimeoutError"]
    assert not is_alive(int((fleet.folder / "grandchild").read_text()))

    assert fleet.enqueue("note", "after").result(PATIENCE) == child
    fleet.release("bystander", "log")
    until(lambda: bystander.info().state == "completed")
    assert fleet.pids("start", "bystander") == [child]
