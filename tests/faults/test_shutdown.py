import signal
import sys

import pytest
from support.waiting import until

from .harness import LEASE, PATIENCE, errors, is_alive


def is_stopping(worker) -> bool:
    return "stopping" in worker.output.lower()


@pytest.mark.parametrize(("number", "group"), [(signal.SIGTERM, False), (signal.SIGTERM, True), (signal.SIGINT, True)])
def test_a_signal_lets_running_jobs_finish(sqlite_fleet, number, group):
    fleet = sqlite_fleet
    jobs = [fleet.enqueue(task, task) for task in ("hold", "hold_politely")]
    worker = fleet.worker()
    until(lambda: len(fleet.pids("start")) == 2)
    worker.signal(number, group=group)
    until(lambda: is_stopping(worker))
    late = fleet.enqueue("note", "late")
    fleet.release("hold", "hold_politely")
    assert worker.wait() == 0
    assert [(job.info().state, job.info().attempt) for job in (*jobs, late)] == [("completed", 1)] * 2 + [("ready", 0)]
    assert (fleet.pids("close"), fleet.app.workers()) == (fleet.pids("open"), [])
    assert "Traceback" not in worker.output


def test_a_stopping_worker_keeps_a_job_that_outlasts_its_lease(fleet):
    job = fleet.enqueue("hold", "a")
    worker = fleet.worker("--grace", 600)
    child = fleet.started("a")
    worker.signal(signal.SIGTERM)
    until(lambda: is_stopping(worker))
    fleet.worker()
    fleet.enqueue("note", "clock", delay=2 * LEASE).result(PATIENCE)
    fleet.release("a")
    assert (worker.wait(), job.result(0), fleet.pids("start", "a")) == (0, child, [child])


@pytest.mark.parametrize(("cut_short_by", "exit_code"), [("grace", 0), ("signal", 1)])
@pytest.mark.one_backend
def test_an_interrupted_job_is_handed_back_unspent(fleet, cut_short_by, exit_code):
    jobs = [fleet.enqueue(task, task) for task in ("hold", "hold_politely")]
    once = fleet.enqueue("hold", "once", attempts=1)
    worker = fleet.worker("--grace", 0.1 if cut_short_by == "grace" else 600)
    until(lambda: len(fleet.pids("start")) == 3)
    worker.signal(signal.SIGTERM)
    if cut_short_by == "signal":
        until(lambda: is_stopping(worker))
        worker.signal(signal.SIGINT, group=True)
    assert worker.wait() == exit_code
    assert [(job.info().state, job.info().attempt, errors(job)) for job in jobs] == [("ready", 0, [])] * 2
    assert once.info().state == "failed"
    assert not any(map(is_alive, fleet.pids("open")))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_group_while_a_child_starts_is_a_clean_stop(sqlite_fleet, number):
    fleet = sqlite_fleet
    # Only the child's interpreter starts with this path, and it waits there, before any of Treadle's code.
    (fleet.folder / "slow.py").write_text("from workload import *\nos.environ['PYTHONPATH'] = str(HERE)\n")
    (fleet.folder / "sitecustomize.py").write_text(
        "import os, sys, time\n"
        "if '--multiprocessing-fork' in sys.orig_argv:\n"
        "    open('starting', 'w').close()\n"
        "    while not os.path.exists('release-child'):\n"
        "        time.sleep(0.02)\n"
    )
    worker = fleet.worker(target="slow:app")
    until((fleet.folder / "starting").exists)
    worker.signal(number, group=True)
    fleet.release("child")
    assert worker.wait() == 0
    assert "Traceback" not in worker.output
    assert len(fleet.pids("open")) == len(fleet.pids("close")) == 1


def test_a_handlers_subprocess_can_still_be_terminated(sqlite_fleet):
    job = sqlite_fleet.enqueue("terminate_a_subprocess")
    assert sqlite_fleet.worker("--until-empty").wait() == 0
    assert job.result(0) == -signal.SIGTERM


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_an_embedded_run_and_a_hung_thread_does_not_keep_its_process(sqlite_fleet, number):
    fleet = sqlite_fleet
    polite, hung = fleet.enqueue("hold_politely", "polite"), fleet.enqueue("hold", "hung")
    script = fleet.run(sys.executable, "-c", "from workload import app; app.worker(grace=0.1).run()")
    until(lambda: len(fleet.pids("start")) == 2)
    script.signal(number)
    assert (script.wait(), fleet.pids("close")) == (0, [script.pid])
    assert (polite.info().state, hung.info().state) == ("ready", "running")
