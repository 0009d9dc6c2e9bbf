"""A claim reads a floor and the jobs from one snapshot. This changes the schema, so it is not in test_floors.py."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from support.waiting import until

from treadle.stores.types import ClaimRequest
from treadle.testing.conformance.driver import Driver, new, numbered

from .test_locks import Transaction

# Has a claim wait for a lock once it has read where to start. The search for busy queues reads that too, and goes on.
PAUSE = """
    ALTER FUNCTION {0}.queue_start RENAME TO real_start;
    CREATE FUNCTION {0}.queue_start(queue text) RETURNS float8[] LANGUAGE plpgsql STABLE AS $$
    DECLARE
        start float8[] := {0}.real_start(queue);
        stack text;
    BEGIN
        GET DIAGNOSTICS stack = PG_CONTEXT;
        PERFORM pg_advisory_xact_lock(hashtext('{0}')) WHERE stack NOT LIKE '%busy_queues%';
        RETURN start;
    END $$"""
WAITING = "SELECT FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid))"


@pytest.mark.parametrize("backend", ["postgres_general"], indirect=True)
@pytest.mark.parametrize("ahead", [False, True])
def test_jobs_that_commit_just_after_a_claim_has_read_the_floor_keep_their_order(backend, store, ahead):
    store.migrate()
    jobs = Driver(store)
    for id in numbered(4):
        jobs.add(id)
        jobs.claim()
    jobs.add("earlier", priority=1)
    with ThreadPoolExecutor(1) as threads, psycopg.connect(backend.url) as connection:
        assert connection.execute(f"SELECT seq > 0 FROM {backend.namespace}.floors").fetchall() == [(True,)]
        connection.execute(PAUSE.format(backend.namespace))
        connection.commit()
        connection.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", [backend.namespace])
        store.enqueue_in(Transaction(connection), [new("urgent", priority=-1), new("usual")])
        reply = threads.submit(jobs.fill, ClaimRequest(["t"], None, 1, ahead=ahead))
        until(lambda: connection.execute(WAITING).fetchall())
        connection.commit()
        assert [claim.id for claim in reply.result().claims] + jobs.claim() == ["earlier", "urgent", "usual"]
