"""No acknowledged write is lost when a replica takes over."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from threading import Event
from urllib.parse import urlsplit

import pytest
import redis
from redis.crc import key_slot
from support.servers import Proxy, free_port
from support.waiting import until

from treadle.stores.types import Change, Put
from treadle.testing.conformance.driver import Driver, new
from treadle.testing.conformance.subscription import PATIENCE, quiet_subscription

from .conftest import command, limited_login

QUICK_SYNC = ("--repl-diskless-sync-delay", 0)


def follow(start, primary, port=None):
    replica = start("--replicaof", "127.0.0.1", port or primary.port, *QUICK_SYNC)
    until(lambda: command(replica, "INFO")["master_link_status"] == "up")
    return replica


def await_copies(primary, count):
    """Waits until writes reach that many replicas, which after a sync can take a second."""
    command(primary, "SET", "{app}:mark", 1)
    offset = command(primary, "INFO")["master_repl_offset"]
    until(
        lambda: sum(command(primary, "INFO").get(f"slave{n}", {}).get("offset", 0) >= offset for n in (0, 1)) == count
    )


def watch(start, primary, replicas):
    sentinel = start("--sentinel", config=f"sentinel monitor main 127.0.0.1 {primary.port} 1")
    until(lambda: sum("ok" in each for each in command(sentinel, "SENTINEL", "REPLICAS", "main")) == replicas)
    return sentinel


def is_primary(server):
    with suppress(redis.ConnectionError):  # a promotion closes every connection
        return command(server, "INFO")["role"] == "master"
    return False


def begins_failover(sentinel):
    with suppress(redis.ResponseError):  # a sentinel refuses until it has heard from the replica again
        return command(sentinel, "SENTINEL", "FAILOVER", "main")
    return False


def stored(server):
    return set(command(server, "HKEYS", "{app}:jobs"))


def calls(server, name):
    return command(server, "INFO", "commandstats").get(f"cmdstat_{name}", {}).get("calls", 0)


@contextmanager
def producing(store):
    """Enqueues until the block ends, and gives the list of the ids that were accepted."""
    accepted, done = [], Event()

    def produce():
        for number in itertools.count():
            assert store.enqueue([new(f"j{number}")]) == [(f"j{number}", True)]
            accepted.append(f"j{number}")
            if done.wait(0.02):
                return

    with ThreadPoolExecutor(1) as pool:
        producer = pool.submit(produce)
        try:
            await_more(accepted)
            yield accepted
        finally:
            done.set()
            producer.result()


def await_more(accepted):
    before = len(accepted)
    until(lambda: len(accepted) > before + 2)


@pytest.fixture
def slow_link(start, stack):
    """A primary, a replica, and the proxy through which the replica follows."""
    primary = start(*QUICK_SYNC)
    proxy = stack.enter_context(closing(Proxy(primary.url)))
    replica = follow(start, primary, urlsplit(proxy.url).port)
    await_copies(primary, 1)
    return primary, replica, proxy


@pytest.mark.parametrize("is_hard", [False, True], ids=["one replica", "two, an ACL and a sentinel that hears late"])
def test_a_planned_sentinel_failover_loses_nothing(start, connect, is_hard):
    old = start(*QUICK_SYNC)
    replicas = [follow(start, old) for _ in range(1 + is_hard)]
    login = limited_login(old, *replicas) if is_hard else ""
    await_copies(old, len(replicas))
    leader = watch(start, old, len(replicas))
    url = f"redis+sentinel://{login}127.0.0.1:{(watch(start, old, 2) if is_hard else leader).port}/main"
    worker = Driver(connect(url))
    worker.add("running", task="u")
    assert worker.claim(tasks=["u"]) == ["running"]
    outcome = worker.outcome("running", result="1")

    with quiet_subscription(worker.store) as listener, producing(connect(url)) as accepted:
        command(leader, "SENTINEL", "FAILOVER", "main")
        promoted = until(lambda: next(filter(is_primary, replicas), None))
        with ThreadPoolExecutor() as pool:
            late = pool.submit(connect(url).enqueue, [new("late")])
            applied = pool.submit(connect(url).apply, Change(puts=[Put("scope", "name", "1", expect=None)]))
            assert worker.exchange([outcome]).overruled == {}
            assert (late.result(), applied.result()) == ([("late", True)], [])
        await_more(accepted)
        assert listener.wait(PATIENCE)
        assert command(promoted, "PUBSUB", "SHARDCHANNELS") == ["{app}:wake"]
        assert is_primary(old)  # it still takes writes, so nothing above relied on its refusing them

    assert stored(promoted) == {*accepted, "late", "running"}
    direct = connect(promoted.url)
    assert direct.records("scope") == {"name": "1"}
    assert Driver(direct).counts() == {"completed": 1, "ready": len(accepted) + 1}


def test_a_replica_that_returns_and_is_promoted_at_once_loses_nothing(start, connect, monkeypatch):
    monkeypatch.setattr("treadle.stores.redis.client.CHECK_SECONDS", 3600)  # so only the short checks can find it
    old = start(*QUICK_SYNC)
    replica = follow(start, old)
    sentinel = watch(start, old, 1)
    await_copies(old, 1)
    with producing(connect(f"redis+sentinel://127.0.0.1:{sentinel.port}/main")) as accepted:
        replica.stop()
        await_more(accepted)
        replica.start()
        await_copies(old, 1)
        command(old, "CONFIG", "RESETSTAT")
        until(lambda: command(old, "INFO", "COMMANDSTATS").get("cmdstat_wait", {}).get("calls", 0) > 2)
        until(lambda: begins_failover(sentinel))
        until(lambda: is_primary(replica))
        await_more(accepted)
    assert stored(replica) == set(accepted)


def test_a_replica_that_stalls_and_is_then_promoted_loses_nothing(start, connect, monkeypatch):
    for name in "CHECK_SECONDS", "SHORT_CHECK_SECONDS":  # so the writer has not yet seen the replica's return
        monkeypatch.setattr(f"treadle.stores.redis.client.{name}", 3600)
    old = start(*QUICK_SYNC)
    replica = follow(start, old)
    sentinel = watch(start, old, 1)
    await_copies(old, 1)
    jobs = Driver(connect(f"redis+sentinel://127.0.0.1:{sentinel.port}/main"))
    jobs.add("before")
    with replica.frozen():
        jobs.add("during")
    await_copies(old, 1)
    command(sentinel, "SENTINEL", "FAILOVER", "main")
    until(lambda: is_primary(replica))
    jobs.add("after")
    assert stored(replica) == {"before", "during", "after"}


def test_a_write_that_a_dying_primary_has_not_passed_on_is_sent_again(start, connect, slow_link):
    primary, replica, link = slow_link
    sentinel = watch(start, primary, 1)
    store = connect(f"redis+sentinel://127.0.0.1:{sentinel.port}/main")
    store.enqueue([new("before")])
    with link.silence(), ThreadPoolExecutor(1) as pool:
        enqueued = pool.submit(store.enqueue, [new("during")])
        until(lambda: "during" in stored(primary))
        primary.kill()
        command(sentinel, "SENTINEL", "FAILOVER", "main")
        assert enqueued.result() == [("during", True)]
    assert stored(replica) == {"before", "during"}


@pytest.mark.parametrize("is_limited", [False, True])
def test_a_plain_url_waits_for_the_servers_replicas(connect, slow_link, is_limited):
    primary, replica, link = slow_link
    store = connect(f"redis://{limited_login(primary) if is_limited else ''}127.0.0.1:{primary.port}")
    store.enqueue([new("small")])
    link.throttle(4_000_000)
    store.enqueue([new("large", "x" * 100_000)])
    assert stored(replica) == {"small", "large"}


def test_a_silent_replica_is_waited_for_once_and_again_when_it_is_back(start, connect, caplog):
    primary = start(*QUICK_SYNC)
    replica = follow(start, primary)
    await_copies(primary, 1)
    jobs, names = Driver(connect(primary.url)), map(str, itertools.count())

    def waits_of_twenty_writes():
        before = calls(primary, "wait")
        for name in itertools.islice(names, 20):
            assert jobs.add(name) == [(name, True)]
        return calls(primary, "wait") - before

    assert waits_of_twenty_writes() >= 20
    with replica.frozen():
        assert waits_of_twenty_writes() < 10
        assert caplog.text.count("0 of its 1 replicas") == 1
    until(lambda: time.sleep(0.1) or waits_of_twenty_writes() >= 20)
    assert jobs.counts() == {"ready": int(next(names))}


@pytest.mark.parametrize("is_limited", [False, True])
def test_a_server_with_no_replicas_is_never_asked_to_wait(server, connect, is_limited):
    jobs = Driver(connect(f"redis://{limited_login(server) if is_limited else ''}127.0.0.1:{server.port}"))
    jobs.add("a")
    jobs.settle(*jobs.claim())
    assert calls(server, "wait") == 0 < calls(server, "evalsha")


def test_a_server_that_refuses_wait_is_used_with_a_warning(start, connect, caplog):
    primary = start(*QUICK_SYNC, config='rename-command WAIT ""')
    follow(start, primary)
    await_copies(primary, 1)  # the replica reports its link up before the primary lists it as online
    jobs = Driver(connect(primary.url))
    assert [jobs.add(id) for id in "ab"] == [[("a", True)], [("b", True)]]
    assert caplog.text.count("refuses WAIT") == 1


@pytest.mark.parametrize("kind", ["planned", "force", "takeover", "crash"])
def test_a_cluster_failover_loses_nothing(start, connect, kind):
    """The namespace's slot has a primary and a replica. Only a crash needs other primaries, to vote."""
    buses = [free_port() for _ in range(4 if kind == "crash" else 2)]
    timeout = ("--cluster-node-timeout", 1000 if kind == "crash" else 3000)
    nodes = [start("--cluster-enabled", "yes", "--cluster-port", bus, *timeout, *QUICK_SYNC) for bus in buses]
    old, replica, *voters = nodes
    assert key_slot(b"app") >= len(voters)
    command(old, "CLUSTER", "ADDSLOTSRANGE", len(voters), 16383)
    for slot, voter in enumerate(voters):
        command(voter, "CLUSTER", "ADDSLOTS", slot)
    for epoch, node in enumerate(nodes, 1):
        command(node, "CLUSTER", "SET-CONFIG-EPOCH", epoch)
    for (node, _), (other, bus) in itertools.combinations(zip(nodes, buses, strict=True), 2):
        command(node, "CLUSTER", "MEET", "127.0.0.1", other.port, bus)
    until(lambda: (id := command(old, "CLUSTER", "MYID")) and id in command(replica, "CLUSTER", "NODES"))
    command(replica, "CLUSTER", "REPLICATE", command(old, "CLUSTER", "MYID"))
    until(lambda: all("cluster_state:ok" in command(node, "CLUSTER", "INFO") for node in nodes))
    await_copies(old, 1)
    until(lambda: len(max(command(old, "CLUSTER", "SLOTS"))) == 4)  # two slot numbers, and both servers

    url = f"redis+cluster://{limited_login(*nodes)}127.0.0.1:{old.port}"
    with producing(connect(url)) as accepted:
        if kind == "crash":
            old.kill()
        elif kind == "takeover":  # the old primary runs a write that is waiting for it before it hears of this
            with old.frozen():
                time.sleep(0.1)
                command(replica, "CLUSTER", "FAILOVER", "TAKEOVER")
        else:
            command(replica, "CLUSTER", "FAILOVER", *["FORCE"] * (kind == "force"))
        until(lambda: is_primary(replica))
        await_more(accepted)
    assert stored(replica) == set(accepted)
    assert Driver(connect(f"redis+cluster://127.0.0.1:{replica.port}")).counts() == {"ready": len(accepted)}
