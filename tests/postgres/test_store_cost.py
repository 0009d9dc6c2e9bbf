"""What an exchange costs, in pages read."""

import json
from contextlib import closing

import psycopg
import pytest

from treadle.model.records import SECOND
from treadle.testing.conformance.driver import TASKS, WORKER, Driver, numbered, rule

pytestmark = pytest.mark.parametrize("backend", ["postgres"], indirect=True)


@pytest.fixture
def jobs(store):
    store.migrate()
    return Driver(store)


@pytest.fixture
def sql(backend):
    with psycopg.connect(backend.url, autocommit=True) as connection:
        yield connection.execute


@pytest.fixture
def cost(backend, jobs, sql):
    """Completes ten jobs and claims ten, always in one session, which keeps the plans that it first made."""
    numbers = iter(range(1, 1000))
    explain = f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT {backend.namespace}.call_exchange(%s, %s)"

    def exchange():
        held = {each.id: each.token for each in jobs.store.heartbeat(WORKER._replace(id="measured"))}
        number = next(numbers)
        jobs.add(*numbered(10, f"measured{number}-"))
        request = {"holder": ["measured", SECOND], "number": number, "demands": [[TASKS[:1], None, 10, 0]]}
        request |= {"tokens": held, "results": {}, "outcomes": []}
        [[[found]]] = sql(explain, [json.dumps(request), jobs.now])
        assert jobs[f"measured{number}-9"].state == "running"
        return found["Plan"]["Shared Hit Blocks"] + found["Plan"]["Shared Read Blocks"]

    return lambda: min(exchange() for _ in range(3))


@pytest.mark.parametrize("analyzed", [False, True], ids=["no statistics", "analyzed when empty"])
def test_jobs_that_it_cannot_take_add_little(backend, jobs, sql, cost, analyzed):
    if analyzed:
        sql(f"VACUUM ANALYZE {backend.namespace}.live, {backend.namespace}.history")
    alone = cost()
    jobs.add(*numbered(5000, "finished"))
    jobs.exchange([jobs.outcome(id) for id in jobs.claim(5000)])
    jobs.limit(rule(1), on="queue:limited")
    jobs.add(*numbered(2000, "parked"), queue="limited")
    jobs.claim()
    jobs.pause("paused")
    jobs.add(*numbered(20_000, "paused"), queue="paused")
    jobs.add(*numbered(20_000, "future"), delay=SECOND)
    jobs.add(*numbered(20_000, "foreign"), task="other")
    assert cost() < 3 * alone  # the indexes are two levels deeper


def test_claims_work_beside_an_old_snapshot_and_recover_after_it(backend, jobs, sql, cost):
    fresh = cost()
    with closing(psycopg.connect(backend.url)) as old:
        old.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        old.execute("SELECT 1")
        jobs.add(*numbered(5000))
        while claimed := jobs.claim(500):
            jobs.exchange([jobs.outcome(id) for id in claimed])
        assert cost() < 5000  # less than a page for each job that the snapshot keeps
    sql(f"VACUUM {backend.namespace}.live")
    assert cost() < 3 * fresh
