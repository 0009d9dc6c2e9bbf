"""How many of PostgreSQL's connections a worker and a pool hold."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
from support.waiting import until

from treadle.stores.postgres import pools
from treadle.stores.postgres.address import Address
from treadle.stores.postgres.server import Server

from .harness import PATIENCE

pytestmark = pytest.mark.parametrize("backend", ["postgres"], indirect=True)

MORE_TASKS = """
from treadle.stores.postgres import pools

pools._TRIM_SECONDS, pools._UNUSED_TRIMS = 0.3, 1
"""


@pytest.fixture
def url(backend):
    return f"{backend.url}?application_name={backend.namespace}"


@pytest.fixture
def sessions(backend):
    """Gives the state of each session that came from `url`, by its process."""
    with psycopg.connect(backend.url, autocommit=True) as connection:
        sql = "SELECT pid, state FROM pg_stat_activity WHERE application_name = %s"
        yield lambda: dict(connection.execute(sql, [backend.namespace]).fetchall())


def test_an_idle_worker_and_its_children_hold_two_connections(backend, app, url, sessions, fleet_at):
    fleet = fleet_at(url, backend.namespace)
    with (fleet.folder / "workload.py").open("a") as workload:
        workload.write(MORE_TASKS)
    fleet.worker("--processes", 2, lease=60)
    fleet.app.close()
    until(lambda: app.workers() and len(sessions()) == 2, PATIENCE)
    jobs = [app.enqueue("pass_on", {"text": "text"}) for _ in range(20)]
    assert [job.result(PATIENCE) for job in jobs] == ["text"] * 20
    until(lambda: len(fleet.pids("start", "child")) == 20, PATIENCE)
    until(lambda: len(sessions()) == 2, PATIENCE)


def test_a_calm_pools_calls_take_turns_but_an_urgent_one_does_not_wait(backend, url, sessions, monkeypatch):
    monkeypatch.setattr(pools, "_TURN_SECONDS", PATIENCE)
    pool = pools.OwnPool(Address.parse(url, backend.namespace))
    with closing(Server(pool)) as server, ThreadPoolExecutor() as threads:

        def session(*, urgent=False):
            return server.query("SELECT pg_backend_pid()", (), time.monotonic() + PATIENCE, urgent=urgent)

        first = session()
        held = pool.take(time.monotonic() + PATIENCE)
        waiting = threads.submit(session)
        until(lambda: pool._turns)
        assert session(urgent=True) != first
        pool.give(held)
        waiting.result(PATIENCE)
        assert len(sessions()) == 2
        pool.trim()
        until(lambda: len(sessions()) == 1)


def test_a_busy_pool_keeps_the_connections_that_it_uses(backend, url, sessions, monkeypatch):
    monkeypatch.setattr(pools, "_TURN_SECONDS", 0)
    monkeypatch.setattr(pools, "_TRIM_SECONDS", PATIENCE)
    pool = pools.OwnPool(Address.parse(url, backend.namespace))
    for _ in range(5):
        for connection in [pool.take(time.monotonic() + PATIENCE) for _ in range(4)]:
            pool.give(connection)
    assert pool.trim()
    assert len(sessions()) == 4
    assert not pool.trim()
    until(lambda: len(sessions()) == 1)
    pool.close_idle()
