"""Seeded random histories of a store, against a model. TREADLE_MODEL_EXAMPLES sets how many."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.stateful import run_state_machine_as_test
from store_model.machine import StoreMachine

from treadle.stores.protocol import Store

SETTINGS = settings(
    max_examples=int(os.environ.get("TREADLE_MODEL_EXAMPLES", "100")),
    stateful_step_count=50,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.timeout(600)  # shrinking a failure takes minutes
def test_a_store_behaves_as_the_model_does(fresh_store: Callable[[], AbstractContextManager[Store]]) -> None:
    run_state_machine_as_test(lambda: StoreMachine(fresh_store), settings=SETTINGS)  # type: ignore[arg-type]
