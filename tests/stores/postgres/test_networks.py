"""A network that is slow, and hosts that are stopped, silent or read-only."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import psycopg
import pytest
from psycopg_pool import ConnectionPool
from support.servers import PgBouncer, PostgresServer, Proxy
from support.waiting import until

from treadle import StoreUnavailable
from treadle.stores import Seal
from treadle.stores.postgres import PostgresStore, address, functions, server, wire
from treadle.stores.postgres.pools import MAX_CONNECTIONS, OwnPool
from treadle.stores.types import ClaimRequest, Outcome
from treadle.testing.conformance.driver import TASKS, WORKER, ids, new, numbered

pytestmark = pytest.mark.parametrize("backend", ["postgres"], indirect=True)

LARGE = '"' + "x" * 250_000 + '"'
BLOCKS_ANOTHER = "SELECT pid FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid))"
REGISTERED = WORKER._replace(about="{}")


@pytest.fixture
def proxy(backend, store):
    store.migrate()
    with closing(Proxy(backend.url)) as proxy:
        yield proxy


@pytest.fixture(params=["url", "pool"])
def remote(request, backend, proxy):
    """The store, through the proxy."""
    with ExitStack() as stack:
        if request.param == "url":
            store = PostgresStore.from_url(proxy.url, backend.namespace)
        else:
            pool = stack.enter_context(ConnectionPool(proxy.url, min_size=2, open=True))
            store = PostgresStore.from_pool(pool, backend.namespace)
        yield stack.enter_context(closing(store))


@pytest.fixture
def short_deadline(monkeypatch):
    """A call gets one second in all, whatever its size."""
    monkeypatch.setattr(functions, "DEADLINE", 1.0)
    monkeypatch.setattr(server.Server, "bytes_per_second", 1 << 40)
    monkeypatch.setattr(wire, "_SILENT_SECONDS", 1.0, raising=False)


def test_calls_that_take_longer_than_the_deadline_to_send_and_receive_succeed(store, proxy, remote, short_deadline):
    store.enqueue([new(id, LARGE) for id in numbered(4)])
    remote.now()
    proxy.throttle(5e6)  # 1.6 s each way
    with ThreadPoolExecutor(1) as threads:
        sending = threads.submit(remote.enqueue, [new(id, LARGE, queue="other") for id in "abcd"])
        claims = remote.exchange(WORKER, 1, [], [ClaimRequest(TASKS, None, 4)]).claims
    assert [claim.args for claim in claims] == [LARGE] * 4
    assert sending.result() == [(id, True) for id in "abcd"]


@pytest.mark.parametrize("remote", ["url"], indirect=True)
def test_a_pipelined_exchange_waits_for_a_slow_one_before_it(store, proxy, remote, short_deadline):
    store.enqueue([new("a"), new("b")])
    [claim] = remote.exchange(WORKER, 1, [], [ClaimRequest(TASKS, None, 1)]).claims
    assert remote.pipelines()
    proxy.throttle(5e6)  # 1.6 s
    result = f'"{"x" * 1_000_000}"'
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(remote.exchange, WORKER, 2, [Outcome("a", claim.token, "completed", result)], [])
        until(lambda: any(b"xxxx" in link.sent for link in proxy.links))
        assert ids(remote.exchange(WORKER, 3, [], [ClaimRequest(TASKS, None, 1)]).claims) == ["b"]
    assert (first.result().overruled, store.get(["a"])["a"].result) == ({}, result)


@pytest.mark.parametrize("remote", ["url"], indirect=True)
def test_a_reply_that_stops_halfway_times_out(store, proxy, remote, short_deadline):
    store.enqueue([new("a", LARGE)])
    remote.now()
    proxy.throttle(1e5)
    with ThreadPoolExecutor(1) as threads:
        reading = threads.submit(remote.get, ["a"])
        time.sleep(0.3)
        with proxy.silence(), pytest.raises(StoreUnavailable):
            reading.result()


def test_a_heartbeat_does_not_wait_for_a_connection(backend, proxy, remote):
    remote.now()
    with ThreadPoolExecutor(MAX_CONNECTIONS) as threads, psycopg.connect(backend.url) as lock:
        lock.execute(f"LOCK {backend.namespace}.live")
        writes = [threads.submit(remote.enqueue, [new(id)]) for id in numbered(MAX_CONNECTIONS)]
        waiting = f"SELECT count(*) FROM pg_locks WHERE relation = '{backend.namespace}.live'::regclass AND NOT granted"
        until(lambda: lock.execute(waiting).fetchone()[0] == (MAX_CONNECTIONS if remote.pipelines() else 2))
        busy = proxy.links
        assert remote.heartbeat(REGISTERED) == []
        assert proxy.links > busy
        assert not any(each.done() for each in writes)
    assert [each.id for each in remote.workers()] == [WORKER.id]


@pytest.mark.parametrize("remote", ["url"], indirect=True)
def test_a_heartbeat_does_not_wait_for_an_exchanges_long_reply(store, proxy, remote):
    store.enqueue([new(id, spec=LARGE) for id in numbered(40)])  # more than the sockets' buffers take
    remote.now()
    proxy.throttle(1e6)
    with ThreadPoolExecutor(1) as threads:
        claiming = threads.submit(remote.exchange, REGISTERED, 1, [], [ClaimRequest(TASKS, None, 40)])
        try:
            until(lambda: len(remote.heartbeat(REGISTERED)) == 40)
            assert not claiming.done()
        finally:
            proxy.throttle(None)
    assert [(claim.id, claim.spec) for claim in claiming.result().claims] == [(id, LARGE) for id in numbered(40)]


def test_a_call_waits_for_a_server_that_is_stopped(backend, proxy):
    with closing(PostgresStore.from_url(proxy.url, backend.namespace)) as remote, ThreadPoolExecutor(1) as threads:
        with proxy.down():
            writing = threads.submit(remote.enqueue, [new("a")])
            time.sleep(1)
        assert writing.result() == [("a", True)]


@pytest.fixture
def quick_checks(monkeypatch):
    monkeypatch.setattr(server, "_SCRIPT_CHECK_SECONDS", 0.2)
    monkeypatch.setattr(wire, "_SILENT_SECONDS", 0.2)
    monkeypatch.setattr(wire, "_LEAST_SECONDS", 0.2)


@pytest.mark.parametrize("comes_back", [True, False])
def test_first_use_ends_when_the_network_drops_its_script(backend, quick_checks, monkeypatch, comes_back):
    monkeypatch.setattr(functions, "DEADLINE", 10 if comes_back else 2)
    with (
        ThreadPoolExecutor(1) as threads,
        closing(Proxy(backend.url)) as proxy,
        closing(PostgresStore.from_url(proxy.url, backend.namespace)) as remote,
        psycopg.connect(backend.url) as lock,
    ):
        lock.execute("SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))", [f"{backend.namespace}.install"])
        writing = threads.submit(remote.enqueue, [new("a")])
        until(lambda: lock.execute(BLOCKS_ANOTHER).fetchall())
        with proxy.silence():
            lock.rollback()
            if not comes_back:
                assert isinstance(writing.exception(15), StoreUnavailable)
        if comes_back:
            assert writing.result(15) == [("a", True)]


@pytest.mark.parametrize("sessions", [1, 2])
def test_a_script_that_is_running_is_not_cut_off(backend, quick_checks, sessions):
    with (
        PgBouncer(backend.url, f"default_pool_size={sessions}") as pooler,
        closing(server.Server(OwnPool(address.Address.parse(pooler.url, backend.namespace)))) as pooled,
        pytest.raises(psycopg.errors.RaiseException, match="reached its end"),
    ):
        pooled.run_script("DO $$ BEGIN PERFORM pg_sleep(1.2); RAISE 'reached its end'; END $$")


@pytest.mark.parametrize("remote", ["url"], indirect=True)
def test_a_seal_that_waits_ends_when_the_network_drops(backend, proxy, remote, short_deadline):
    remote.now()
    with ThreadPoolExecutor(1) as threads, psycopg.connect(backend.url) as writer:
        writer.execute(f"SELECT {backend.namespace}.share_write_lock()")
        sealing = threads.submit(remote.seal, Seal("writes", "moving", "id"))
        until(lambda: writer.execute(BLOCKS_ANOTHER).fetchall())
        with proxy.silence():
            assert isinstance(sealing.exception(15), StoreUnavailable)


def listing(*urls):
    """One URL with the hosts of all these, and the last one's login."""
    parts = urlsplit(urls[-1])
    hosts = ",".join(urlsplit(url).netloc.rpartition("@")[2] for url in urls)
    return parts._replace(netloc="".join(parts.netloc.rpartition("@")[:2]) + hosts).geturl()


def test_silent_hosts_that_are_listed_first_are_passed_over_and_then_left_alone(backend, proxy, monkeypatch):
    monkeypatch.setattr(address, "_LONGEST_CONNECT", 2, raising=False)
    with (
        closing(Proxy(backend.url)) as other,
        other.silence(),
        closing(Proxy(backend.url)) as third,
        third.silence(),
        closing(PostgresStore.from_url(listing(other.url, third.url, proxy.url), backend.namespace)) as remote,
    ):
        assert remote.enqueue([new("a")]) == [("a", True)]
        proxy.cut()
        monkeypatch.setattr(functions, "DEADLINE", 3.0)  # too short for the silent ones
        assert remote.enqueue([new("b")]) == [("b", True)]


def test_a_standby_that_is_listed_first_is_passed_over(backend, store):
    parts = urlsplit(backend.url)
    with PostgresServer() as standby:
        standby.administer(f"ALTER ROLE treadle PASSWORD '{parts.password}'")
        standby.stop()
        (standby.folder / "data" / "standby.signal").touch()
        standby.start()
        with closing(PostgresStore.from_url(listing(standby.url, backend.url), backend.namespace)) as remote:
            assert remote.enqueue([new("a")]) == [("a", True)]
    assert list(store.get(["a"])) == ["a"]
