import signal
import time
from contextlib import closing

import pytest
from support.waiting import until

from .harness import PATIENCE, Fleet
from .random_workflows import ROUNDS, Workflows
from .workflow_workload import Log


@pytest.mark.one_backend
def test_random_workflows_end_as_the_model_says_through_kills_and_deploys(shared_backend, tmp_path):
    with closing(Fleet(tmp_path, shared_backend.url, shared_backend.namespace, "workflow_workload.py")) as fleet:
        for first in range(2000, 2000 + 15 * ROUNDS, 15):
            workflows = Workflows(fleet.app, tmp_path, range(first, first + 15))
            workflows.attend()
            killed = fleet.worker("--concurrency", 8, lease=1)
            until(lambda: any(each.log.read("called") for each in workflows.all), PATIENCE)  # noqa: B023
            killed.kill()

            old = fleet.worker("--concurrency", 8, lease=1)
            until(lambda: workflows.attend() or any(each.is_over for each in workflows.all), PATIENCE)  # noqa: B023
            old.signal(signal.SIGTERM)

            new = fleet.worker("--concurrency", 8, lease=1)
            deadline = time.monotonic() + PATIENCE
            while not workflows.attend() and time.monotonic() < deadline:
                time.sleep(0.1)
            assert workflows.problems() == {}
            new.kill()


@pytest.mark.one_backend
def test_loops_of_gathers_see_each_childs_one_result_through_kills(shared_backend, tmp_path):
    with closing(Fleet(tmp_path, shared_backend.url, shared_backend.namespace, "workflow_workload.py")) as fleet:
        count, logs = 40 * (ROUNDS + 1), [Log(tmp_path / f"loop-{number}") for number in range(3)]
        for log in logs:
            log.path.touch()
        jobs = [fleet.enqueue("loop", count, str(log.path)) for log in logs]
        for reached in range(10, count - 40, 40):
            killed = fleet.worker(lease=1)
            until(lambda: len(logs[0].read("gathered")) > reached, PATIENCE)  # noqa: B023
            killed.kill()
        fleet.worker(lease=1)
        for job, log in zip(jobs, logs, strict=True):
            job.result(PATIENCE)
            last_runs = {name: {stamps[-1]} for name, stamps in log.read("stamped").items()}
            assert {name: set(seen) for name, seen in log.read("gathered").items()} == last_runs
            assert [step.state for step in job.info().steps] == ["completed"] * count
        assert fleet.app.jobs.count() == len(jobs) * (count + 1)
