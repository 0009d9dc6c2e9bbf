"""Which jobs take the engine's fast paths."""

import json
import re

import pytest

from treadle.stores import Dedupe, JobTemplate, Outcome
from treadle.stores.sqlite import SqliteStore, claim, enqueue
from treadle.stores.sqlite.statements import Sql, statements
from treadle.stores.types import LIMITS, Change, Put
from treadle.testing.conformance.driver import Driver


@pytest.fixture
def jobs():
    jobs = Driver(SqliteStore.memory("treadle"))
    jobs.add_as("completed", "first")  # makes the lane, which `append` needs
    return jobs


@pytest.fixture
def taken(jobs, monkeypatch):
    """The names of the fast paths that have run."""
    names = set()

    def spy(owner, name, describe):
        real = getattr(owner, name)

        def call(*args):
            result = real(*args)
            names.update(describe(args, result))
            return result

        monkeypatch.setattr(owner, name, call)

    spy(enqueue, "append", lambda args, stored: ["append"] if stored else [])
    spy(claim.Claimer, "_start_if_plain", lambda args, started: ["start"] if started else [])
    spy(Sql, "run", lambda args, rows: {"insert_jobs", "complete_with_same_result"}.intersection([args[1]]))
    return names


@pytest.mark.parametrize("plain", [True, False])
def test_every_fast_path_obeys_is_plain(jobs, taken, monkeypatch, plain):
    if not plain:
        monkeypatch.setattr(JobTemplate, "is_plain", False)
        monkeypatch.setattr(Outcome, "is_plain", False)
    jobs.add("a")
    jobs.add("b", "c")
    assert jobs.claim() == ["a", "b", "c"]
    jobs.settle("a")
    assert taken == ({"append", "insert_jobs", "start", "complete_with_same_result"} if plain else set())
    assert jobs.counts() == {"completed": 2, "running": 2}


def test_a_limit_of_another_task_leaves_a_claim_on_its_fast_path(jobs, taken):
    rule = {"name": "one", "keyed": False, "per": [], "max": 1, "period": None, "burst": None}
    jobs.store.apply(Change(puts=[Put(LIMITS, "task:other", json.dumps([rule]))]))
    jobs.add("a", "b")
    assert jobs.claim() == ["a", "b"]
    assert "start" in taken


def test_delayed_jobs_are_stored_as_a_set_and_deduped_ones_are_not(jobs, taken):
    jobs.add("a", "b", dedupe=Dedupe("key", "started"))
    assert taken == set()
    jobs.add("c", "d", delay=5)
    assert taken == {"insert_jobs"}


# Claims and completions see only a job's row, so these are their allow-lists: the columns that each fast path handles,
# or that cannot bear on it. A new column must be added here, or to the statement that turns jobs away.
COMMON = """seq id lane state priority rank version attempt enqueued_at run_at started_at finished_at prune_at
followup_since holder token outcome keep_completed keep_cancelled keep_failed parked_on spec args errors progress
result direct holder_end room"""


@pytest.mark.parametrize(
    ("statement", "allowed"),
    [
        ("constraints", "request has_followup permits"),
        ("plain_running", "expires_at woken_from permits dedupe ordered_gates keys line fair_line"),
    ],
)
def test_a_fast_path_turns_away_every_column_that_it_does_not_handle(jobs, statement, allowed):
    columns = {name for (name,) in jobs.store.client.execute("SELECT name FROM pragma_table_info('treadle_jobs')")}
    checked = set(re.findall(r"\w+", statements("treadle")[statement].rpartition("WHERE")[-1]))
    assert columns - checked <= {*COMMON.split(), *allowed.split()}
