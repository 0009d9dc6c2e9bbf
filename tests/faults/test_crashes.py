import os
import signal

import pytest
from support.platforms import linux, posix
from support.waiting import until

from treadle.app import context_of
from treadle.jobs.history import read_totals

from .harness import PATIENCE, errors, is_alive, reach


@pytest.mark.also_on("broadcast")
def test_a_killed_workers_job_runs_again_whatever_its_timeout(fleet):
    job, once = fleet.enqueue("hold", "a", timeout=3600), fleet.enqueue("hold", "once", attempts=1)
    first = fleet.worker()
    fleet.started("a")
    fleet.started("once")
    first.kill()
    fleet.release("a", "once")
    assert fleet.worker("--until-empty").wait() == 0
    assert (job.result(0), job.info().attempt, errors(job)) == (fleet.started("a", 2), 2, ["WorkerLost"])
    assert (once.info().state, len(fleet.pids("start", "once"))) == ("failed", 1)
    assert read_totals(context_of(fleet.app))["hold"][:3] == (1, 1, 1)  # completed, failed and retried


@posix
def test_a_dead_childs_jobs_are_freed_without_waiting_for_the_lease(fleet):
    job = fleet.enqueue("hold", "a")
    fleet.worker(lease=3600)
    os.kill(fleet.started("a"), signal.SIGKILL)
    fleet.release(second := fleet.started("a", 2))
    assert (job.result(PATIENCE), errors(job)) == (second, ["WorkerLost"])


@pytest.mark.parametrize(("how", "attempts"), [pytest.param("kill", 4, marks=posix), ("exit", 2)])
@pytest.mark.one_backend
def test_a_job_that_kills_its_process_fails_and_its_neighbours_complete(fleet, how, attempts):
    poison = fleet.enqueue("die", "poison", how, attempts=attempts)
    neighbours = [fleet.enqueue("hold", name, attempts=attempts) for name in "ab"]
    worker = fleet.worker()
    for name in "poison", "a", "b":
        fleet.started(name)
    fleet.release("poison")
    reach(poison, "failed")
    fleet.release("a", "b")
    assert all(job.result(PATIENCE) for job in neighbours)
    assert errors(poison) == ["WorkerLost"] * attempts
    assert f"Job {poison.id} of die, attempt {attempts}, failed for good after WorkerLost" in worker.output
    worker.signal(signal.SIGTERM)
    worker.wait()
    assert read_totals(context_of(fleet.app))["die"][:3] == (0, 1, attempts - 1)


@posix
def test_children_exit_when_their_supervisor_is_killed(sqlite_fleet):
    fleet = sqlite_fleet
    fleet.enqueue("hold", "a")
    worker = fleet.worker("--processes", 2)
    fleet.started("a")
    until(lambda: len(fleet.pids("open")) == 2)
    worker.signal(signal.SIGKILL)
    until(lambda: not any(map(is_alive, fleet.pids("open"))))


@linux
def test_a_child_that_holds_the_gil_exits_when_its_supervisor_is_killed(sqlite_fleet):
    sqlite_fleet.enqueue("hold_gil", "a", 600)
    worker = sqlite_fleet.worker()
    child = sqlite_fleet.started("a")
    worker.signal(signal.SIGKILL)
    until(lambda: not is_alive(child), 15)


def test_no_job_is_lost_to_repeated_kills(fleet):
    app = fleet.app
    app.enqueue_many(app.tasks["note"].prepare(str(n)) for n in range(600))
    for done in 1, 150, 300:
        worker = fleet.worker("--concurrency", 3)
        until(lambda: app.stats().total_completed >= done, PATIENCE)  # noqa: B023
        worker.kill()
    assert fleet.worker("--until-empty", "--concurrency", 3).wait() == 0
    assert app.stats().counts["completed"] == app.stats().total_completed == 600
    assert len({name for event, name, _ in fleet.log() if event == "start"}) == 600


@posix
def test_a_crash_is_heard_as_stalled(sqlite_fleet):
    fleet = sqlite_fleet
    (fleet.folder / "heard.py").write_text(
        "from workload import *\n"
        "for kind in 'stalled', 'failed':\n"
        "    app.on(kind, lambda info, kind=kind: log(kind, info.id))\n"
    )
    job = fleet.enqueue("die", "a", "kill", attempts=1)
    fleet.release("a")
    assert fleet.worker("--until-empty", target="heard:app").wait() == 0
    assert [event for event, name, _ in fleet.log() if name == job.id] == ["stalled", "failed"]
