import pytest
from faults.random_workflows import ROUNDS, Workflows
from faults.workflow_workload import declare

from treadle.testing import isolate

TURNS = 60  # more than the longest program needs


@pytest.mark.parametrize("backend", ["sqlite", "postgres", "redis"], indirect=True)
def test_random_workflows_end_as_the_model_says(app, clock, tmp_path):
    workflows = Workflows(declare(app), tmp_path, range(15 * ROUNDS))
    for _ in range(TURNS):
        if workflows.attend():
            break
        clock.advance(1)
        app.worker(concurrency=3).run(until_empty=True)
    assert workflows.problems() == {}
    assert workflows.disturbed() == 0


def test_random_workflows_end_the_same_in_the_test_kit(local, tmp_path):
    with isolate(declare(local)) as sandbox:
        workflows = Workflows(local, tmp_path, range(1000, 1000 + 15 * ROUNDS))
        for _ in range(TURNS):
            if workflows.attend():
                break
            sandbox.advance(1)
            sandbox.drain(raises=False)
        assert workflows.problems() == {}
        assert workflows.disturbed() == 0
