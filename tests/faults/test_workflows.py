import signal
import time
from contextlib import closing

import pytest
from support.waiting import until

from .harness import PATIENCE, Fleet
from .random_workflows import ROUNDS, Workflows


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
