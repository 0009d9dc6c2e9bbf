"""Many processes, mixed versions of the code, and the passing of time."""

import sys
from datetime import timedelta

import pytest
from support.waiting import until

from treadle import App, Backoff
from treadle.stores.types import Change, Patch
from treadle.testing.conformance import Clock

from .harness import PATIENCE, reach


@pytest.mark.also_on("broadcast")  # which makes its file in its own way
def test_ten_workers_start_on_an_empty_store(fleet):
    # They wait for each other after their imports, so that all reach the store together.
    (fleet.folder / "together.py").write_text(
        "from workload import *\nlog('import')\nwhile not is_released('import'):\n    time.sleep(0.005)\n"
    )
    workers = [fleet.worker("--until-empty", target="together:app") for _ in range(10)]
    until(lambda: len(fleet.pids("import")) == 10, PATIENCE)
    fleet.release("import")
    assert [worker.wait() for worker in workers] == [0] * 10
    assert not any("Traceback" in worker.output for worker in workers)


@pytest.mark.one_backend
def test_an_unknown_task_waits_visibly_with_its_attempts_intact(fleet):
    job = App(fleet.app.store).task(name="brand_new")(lambda: None).enqueue()
    fleet.worker()
    fleet.enqueue("note", "known").result(PATIENCE)
    info = job.info()
    assert (info.state, info.attempt, info.blocked_by) == ("ready", 0, "no worker runs task 'brand_new'")


@pytest.mark.parametrize("task", ["hold", "hold_politely"])
def test_a_new_child_that_lacks_a_task_hands_its_jobs_back(sqlite_fleet, task):
    fleet = sqlite_fleet
    fleet.release("gone", "kept")
    worker = fleet.worker("--max-jobs", 1)
    until(lambda: fleet.pids("open"), PATIENCE)
    code = fleet.folder / "workload.py"
    code.write_text(code.read_text().replace(f"def {task}(", "def renamed("))
    fleet.enqueue("note", "the old child's last").result(PATIENCE)
    job = fleet.enqueue(task, "gone")
    reach(job, "scheduled")
    for other in {"hold", "hold_politely"} - {task}:
        fleet.enqueue(other, "kept").result(PATIENCE)
    assert (job.info().errors, fleet.pids("start", "gone")) == ([], [])
    assert f"The task {task} has changed" in worker.output


@pytest.mark.one_backend
def test_a_new_defaulted_parameter_applies_to_queued_jobs(fleet):
    job = App(fleet.app.store).task(name="note")(lambda name: None).enqueue("old")
    assert fleet.worker("--until-empty").wait() == 0
    assert job.result(0) == fleet.started("old")


@pytest.mark.one_backend
def test_attempt_2000_waits_for_the_cap(fleet):
    job = fleet.enqueue("explode", attempts=3000, backoff=Backoff.exponential(max=3600, jitter=0))
    store = fleet.app.store
    store.apply(Change([Patch(job.id, store.get([job.id])[job.id].version, {"attempt": 1999})]))
    fleet.worker()
    reach(job, "retrying")
    info = job.info()
    assert info.attempt == 2000
    assert timedelta(hours=1) <= info.run_at - info.started_at < timedelta(hours=1, seconds=PATIENCE)


def test_a_mass_of_old_jobs_is_pruned_while_work_continues(fleet):
    app = fleet.app
    app.store.clock = clock = Clock()
    clock.advance(-2 * 86_400)
    app.enqueue_many([app.tasks["note"].prepare("old")] * 20_000)
    assert app.jobs.cancel() == 20_000
    app.store.clock = None
    fleet.worker()
    until(lambda: fleet.enqueue("note", "new").result(PATIENCE) and not app.stats().counts["cancelled"], PATIENCE)
    assert app.jobs.count() == len(fleet.pids("start", "new"))


def test_a_producer_that_forks_enqueues_from_both_sides(fleet):
    (fleet.folder / "forks.py").write_text(
        "import random\n"
        "from workload import *\n"
        "def produce():\n"
        "    random.seed(1)\n"
        "    note.enqueue('blocking')\n"
        "    asyncio.run(note.aenqueue('async'))\n"
        "produce()\n"
        "child = os.fork()\n"
        "produce()\n"
        "if child:\n"
        "    assert os.waitpid(child, 0)[1] == 0\n"
        "    produce()\n"
    )
    assert fleet.run(sys.executable, "forks.py").wait() == 0
    assert fleet.app.jobs.count() == 8
