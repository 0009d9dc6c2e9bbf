import pytest
from support.waiting import until

from treadle import App, JobCancelled

from .harness import PATIENCE, errors, is_alive, reach


@pytest.mark.one_backend
def test_capacity_comes_back_when_every_thread_hangs(fleet):
    hung = [fleet.enqueue("hold", name, timeout=0.2, attempts=1) for name in "ab"]
    after = fleet.enqueue("note", "after")
    fleet.worker("--concurrency", 2)
    assert after.result(PATIENCE) != fleet.started("a")
    for job in hung:
        reach(job, "failed")
        assert errors(job) == ["TimeoutError"]


@pytest.mark.parametrize("task", ["block_loop", "hold_gil"])
def test_a_timeout_kills_the_process_before_the_job_is_retried(sqlite_fleet, task):
    job = sqlite_fleet.enqueue(task, "a", 600, timeout=0.2, attempts=2)
    worker = sqlite_fleet.worker("--until-empty")
    sqlite_fleet.started("a", 2)
    assert not is_alive(sqlite_fleet.started("a"))
    assert (worker.wait(), errors(job)) == (0, ["TimeoutError"] * 2)


def test_a_retired_process_lets_its_other_jobs_finish(sqlite_fleet):
    fleet = sqlite_fleet
    stuck, beside = fleet.enqueue("hold", "stuck", timeout=0.2, attempts=1), fleet.enqueue("hold", "beside")
    fleet.worker()
    retired = fleet.started("stuck")
    until(lambda: len(fleet.pids("open")) == 2)
    assert fleet.enqueue("note", "new").result(PATIENCE) != retired
    assert stuck.info().state == "running"
    fleet.release("beside")
    assert (beside.result(PATIENCE), beside.info().attempt) == (retired, 1)
    reach(stuck, "failed")
    assert not is_alive(retired)


@pytest.mark.parametrize(("task", "survives"), [("hold_politely", True), ("hold", False)])
def test_a_cancel_from_another_process_stops_the_handler(fleet, task, survives):
    job = fleet.enqueue(task, "a")
    fleet.worker("--concurrency", 1, lease=3600)
    child = fleet.started("a")
    assert job.cancel()
    with pytest.raises(JobCancelled):
        job.result(PATIENCE)
    assert is_alive(child) == survives
    assert (fleet.enqueue("note", "next").result(PATIENCE) == child) == survives


def test_a_childs_start_up_does_not_count_against_a_timeout(sqlite_fleet):
    # Reading this annotation stands for all that is slow the first time, such as loading pydantic.
    (sqlite_fleet.folder / "slow.py").write_text(
        "from workload import *\n@app.task\ndef typed(n: 'time.sleep(2.1) or int') -> int:\n    return n\n"
    )
    job = App(sqlite_fleet.app.store).task(name="typed", timeout=2, attempts=1)(lambda n: n).enqueue(7)
    assert sqlite_fleet.worker("--until-empty", target="slow:app").wait() == 0
    assert job.result(0) == 7
