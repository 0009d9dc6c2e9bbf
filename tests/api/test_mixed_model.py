"""Seeded histories that mix topics, dedupe, expiry, schedules, transactions and deploys, against a model.

Each accepted call and each due tick runs as the user meant, or is absorbed by a job that does, and nothing else runs.
Only the handlers' log is judged. TREADLE_MIXED_ROUNDS multiplies the number of histories.
"""

import os
from collections import Counter
from contextlib import closing

import pytest
from support.backends import Backend

from treadle.stores.urls import open_store

from .mixed.database import open_database, transact
from .mixed.histories import random_history
from .mixed.model import Model
from .mixed.steps import Step, Transaction
from .mixed.user import User

HISTORIES = 7 * int(os.environ.get("TREADLE_MIXED_ROUNDS", "1"))  # on each store, and each store has its own


def first_difference(backend: Backend, history: list[Step]) -> str | None:
    """Plays the history on an empty store, and describes the first step where the log is not the model's."""
    with (
        closing(open_store(backend.url, backend.namespace)) as store,
        open_database("sqlite://" if backend.name == "redis" else backend.url) as engine,
    ):
        user, model = User(store), Model()
        for number, step in enumerate(history):
            if isinstance(step, Transaction):
                for call in transact(engine, user, step):
                    model.take(call)
            elif (ran := Counter(user.take(step))) != (meant := Counter(model.take(step))):
                return f"Step {number} did not run {list(meant - ran)}, and wrongly ran {list(ran - meant)}."
    return None


def history_of(kind: str, seed: int) -> list[Step]:
    return random_history(f"{kind} {seed}", ["on_commit"] if kind == "redis" else ["on_commit", "tx"])


@pytest.mark.parametrize("backend", ["sqlite", "postgres", "redis"], indirect=True)
@pytest.mark.parametrize("seed", range(HISTORIES))
def test_what_runs_is_what_the_user_meant(backend, seed) -> None:
    history = history_of(backend.name, seed)
    if difference := first_difference(backend, history):
        pytest.fail("\n".join([difference, *(f"{number}: {step}" for number, step in enumerate(history))]))
