import random
import time
from contextlib import closing

import pytest
from support.random_graphs import ROUNDS, play
from support.waiting import until

from treadle.jobs.backlog import is_empty

from .harness import PATIENCE, Fleet


@pytest.mark.one_backend
def test_random_graphs_end_as_the_model_says_though_workers_are_killed(shared_backend, tmp_path):
    with closing(Fleet(tmp_path, shared_backend.url, shared_backend.namespace, "graph_workload.py")) as fleet:
        app, rng = fleet.app, random.Random(0)
        workers = [fleet.worker("--concurrency", 2, lease=1) for _ in range(2)]
        until(lambda: len(app.workers()) == 2, PATIENCE)

        def kill_one():
            time.sleep(rng.uniform(0, 0.05))
            workers.pop(0).kill()
            workers.append(fleet.worker("--concurrency", 2, lease=1))

        def settle():
            until(lambda: is_empty(app.store, app.tasks, None), PATIENCE)

        for seed in range(100, 100 + ROUNDS):
            play(app, tmp_path, seed, 60, kill_one, settle)
