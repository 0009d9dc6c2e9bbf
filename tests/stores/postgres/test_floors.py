"""No job is left below its queue's floor. On `postgres_general`, every exchange raises floors."""

from contextlib import closing

import psycopg
import pytest

from treadle.stores.types import SECOND, Change, Patch
from treadle.testing.conformance.driver import Driver, new, numbered, rule

from .test_locks import Transaction

pytestmark = pytest.mark.parametrize("backend", ["postgres_general"], indirect=True)


@pytest.fixture
def jobs(store):
    store.migrate()
    return Driver(store)


@pytest.fixture
def tx(backend):
    with closing(psycopg.connect(backend.url)) as connection:
        yield Transaction(connection)


@pytest.fixture
def read(backend):
    with psycopg.connect(backend.url, autocommit=True, options=f"-c search_path={backend.namespace}") as connection:
        yield lambda query: [value for (value,) in connection.execute(query)]


@pytest.fixture
def work(jobs, read):
    """Runs later jobs, one to an exchange, and returns the floor of their queue."""
    ids = iter(numbered(100, "later"))

    def work():
        for _ in range(4):
            jobs.add(id := next(ids))
            assert jobs.claim(1) == [id]
            jobs.settle(id)
        [floor] = read("SELECT seq FROM floors WHERE queue = 'default'")
        return floor

    return work


@pytest.mark.parametrize("priority", [-1, 0, 1])
def test_a_floor_waits_for_a_producer_that_commits_late(jobs, tx, work, priority):
    assert work() > 0
    jobs.store.enqueue_in(tx, [new("late", priority=priority)])
    work()
    tx.commit()
    assert jobs.claim() == ["late"]
    assert work() > jobs["late"].seq


@pytest.mark.parametrize("priority", [-1, 0])
@pytest.mark.parametrize("parks", [False, True], ids=["starts", "parks"])
@pytest.mark.parametrize("way", ["falls due", "is retried", "is handed back", "moves in"])
def test_a_job_that_comes_back_below_the_floor_is_claimed(jobs, read, work, way, parks, priority):
    if way == "moves in":
        jobs.add("old", queue="other", task="nobody's", priority=priority)
    else:
        state = {"falls due": "retrying", "is retried": "failed", "is handed back": "running"}[way]
        jobs.add_as(state, "old", priority=priority)
    assert work() > jobs["old"].seq
    tasks = ["t", "nobody's"]
    if parks:
        jobs.limit(rule(1), on="queue:default")
        jobs.add_as("running", "in the way")
    if way == "falls due":
        jobs.clock.now += 3600 * SECOND
    elif way == "is handed back":
        jobs.settle("old", "ready")
    else:
        jobs.patch("old", state="ready", queue="default")
    if parks:
        for _ in range(4):  # until the floor has taken the place of the note
            assert jobs.claim(tasks=tasks) == []
        assert read("SELECT seq FROM floor_notes") == []
        jobs.settle("in the way")
    assert jobs.claim(tasks=tasks) == ["old"]


def test_a_new_floor_waits_for_a_writer_that_could_not_see_it(jobs, tx, read, work):
    jobs.add("old", delay=SECOND)
    jobs.store.apply_in(tx, Change([Patch("old", jobs["old"].version, {"state": "ready"})]))
    assert read("SELECT queue FROM floors") == []
    assert work() == 0
    tx.commit()
    assert jobs.claim() == ["old"]


def test_a_writer_whose_snapshot_hides_the_floor_lowers_it(jobs, tx, work):
    jobs.add("old", delay=SECOND)
    tx.connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    tx.execute("SELECT 1", ())
    assert work() > jobs["old"].seq
    jobs.store.apply_in(tx, Change([Patch("old", jobs["old"].version, {"state": "ready"})]))
    tx.commit()
    assert jobs.claim() == ["old"]


def test_queues_with_no_floor_are_found_around_those_that_have_one(jobs, work):
    work()
    queues = ["a", "default", "default ", "z", "\U0010ffff" * 200]
    for queue in queues:
        jobs.add(queue[:9], queue=queue)
    assert jobs.claim(len(queues)) == [queue[:9] for queue in queues]


def test_the_sweep_deletes_a_floor_that_no_exchange_attends_to(jobs, read, work):
    jobs.add_as("failed", "old")
    work()
    jobs.patch("old", state="ready")
    jobs.sweep()
    assert read("SELECT seq FROM floor_notes") == [jobs["old"].seq]
    jobs.clock.now += 601 * SECOND
    jobs.sweep()
    assert read("SELECT queue FROM floors UNION ALL SELECT queue FROM floor_notes") == []
    assert jobs.claim() == ["old"]
