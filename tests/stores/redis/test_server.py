"""The server's settings, its memory, and what else is in it."""

import logging
from contextlib import closing

import pytest
from support.servers import Proxy, RedisServer

from treadle.model.errors import IncompatibleStore, JobIdTaken, QueueFull, StoreUnavailable
from treadle.model.names import new_id
from treadle.stores.types import SECOND, Change, ClaimRequest, Dedupe, Patch, Put, Retention, job_scope
from treadle.testing.conformance.driver import TASKS, WORKER, Driver, new, numbered, rule
from treadle.testing.conformance.subscription import PATIENCE

from .conftest import Open, Start, command, run_one


def keys(server: RedisServer) -> set[str]:
    return {key.removeprefix("{app}:") for key in command(server, "KEYS", "*")}


@pytest.mark.parametrize("policy", ["noeviction", "volatile-lru"])
def test_a_full_server_refuses_new_jobs_and_still_drains(start: Start, connect: Open, policy: str) -> None:
    server = start("--maxmemory-policy", policy)
    jobs = Driver(connect(server.url))
    jobs.add(*numbered(50), keep=Retention(0, 0))
    command(server, "CONFIG", "SET", "maxmemory", 1)
    command(server, "SCRIPT", "FLUSH")
    with pytest.raises(StoreUnavailable, match="maxmemory"):
        jobs.add("refused", "also")
    assert jobs.counts() == {"ready": 50}
    jobs.patch("j0", state="cancelled")
    claimed = jobs.claim()
    assert len(jobs.store.heartbeat(WORKER)) == 49
    jobs.exchange([jobs.outcome(id, result="1") for id in claimed])
    assert jobs.counts() == {"cancelled": 1, "completed": 49}
    jobs.clock.advance(62)
    jobs.sweep()
    assert jobs.listed() == []


@pytest.mark.parametrize("hidden", ["CONFIG", "INFO"])
def test_a_policy_that_evicts_jobs_is_refused(start: Start, connect: Open, hidden: str) -> None:
    store = connect(start("--maxmemory-policy", "allkeys-lru", config=f'rename-command {hidden} ""').url)
    for _ in range(2):
        with pytest.raises(IncompatibleStore, match=r"allkeys-lru.*maxmemory-policy noeviction"):
            store.enqueue([new("a")])


def test_a_server_that_hides_its_settings_is_accepted(start: Start, connect: Open) -> None:
    assert run_one(connect(start(config='rename-command CONFIG ""\nrename-command INFO ""').url)) == "a"


@pytest.mark.parametrize(("appendonly", "warnings"), [("no", 1), ("yes", 0)])
def test_a_listener_warns_once_if_a_crash_would_lose_jobs(
    start: Start, connect: Open, caplog: pytest.LogCaptureFixture, appendonly: str, warnings: int
) -> None:
    server = start("--appendonly", appendonly)
    with caplog.at_level(logging.WARNING, "treadle"), closing(connect(server.url).listen()) as listener:
        assert listener.wait(PATIENCE)
        assert command(server, "CLIENT", "KILL", "TYPE", "pubsub") == 1
        assert listener.wait(PATIENCE)
    assert caplog.text.count("appendonly off") == warnings


def test_scripts_are_loaded_again_after_a_flush_or_a_restart(server: RedisServer, connect: Open) -> None:
    store = connect(server.url)
    run_one(store, "a")
    command(server, "SCRIPT", "FLUSH")
    run_one(store, "b")
    server.restart(crash=True)
    run_one(store, "c")
    assert Driver(store).counts() == {"completed": 3}


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (("SET", "{app}:format", "treadle 3 0.10.0"), "format 3.*0.10.0.*Upgrade"),
        (("SET", "{app}:format", "treadle 3"), "format 3.*Upgrade"),
        (("SET", "{app}:format", "mine"), "not Treadle's"),
        (("LPUSH", "{app}:format", "mine"), "not Treadle's"),
        (("SET", "{app}:jobs", "mine"), "not Treadle's"),
    ],
)
def test_a_newer_or_foreign_namespace_is_refused(
    server: RedisServer, connect: Open, write: tuple[str, ...], message: str
) -> None:
    command(server, *write)
    with pytest.raises(IncompatibleStore, match=message):
        connect(server.url).enqueue([new("a")])
    assert command(server, "KEYS", "*") == [write[1]]
    assert run_one(connect(server.url, "app_2")) == "a"


def test_a_refused_change_writes_nothing(server: RedisServer, connect: Open) -> None:
    jobs = Driver(connect(server.url))
    jobs.add("a")
    cancel = [Patch("a", jobs["a"].version, {"state": "cancelled"})]
    before = command(server, "INFO")["rdb_changes_since_last_save"]
    with pytest.raises(QueueFull):
        jobs.store.apply(Change(cancel, [Put("s", "n", "v")], [new("b", max_size=1), new("c", max_size=1)]))
    with pytest.raises(JobIdTaken):
        jobs.store.apply(Change(cancel, jobs=[new("b"), new("a", task="u")]))
    assert command(server, "INFO")["rdb_changes_since_last_save"] == before
    assert jobs.store.apply(Change(cancel, jobs=[new("b", max_size=1)])) == [("b", True)]


def test_a_resend_returns_the_first_reply(server: RedisServer, connect: Open) -> None:
    with closing(Proxy(server.url)) as proxy:
        jobs = Driver(connect(proxy.url))
        lost = proxy.drop_reply(request="first")
        assert jobs.add("first", "first", max_size=1) == [("first", True), ("first", False)]
        assert lost.is_set()
        lost = proxy.drop_reply(request="third")
        assert jobs.add("second", "third", dedupe=Dedupe("key", "finished")) == [("second", True), ("second", False)]
        assert lost.is_set()
        assert jobs.claim(1) == ["first"]
        lost = proxy.drop_reply(request="outcomes")
        reply = jobs.exchange([jobs.outcome("first")], [ClaimRequest(TASKS, None, 1)])
        assert (lost.is_set(), reply.overruled, len(reply.claims)) == (True, {}, 1)
        lost = proxy.drop_reply(request="patches")
        jobs.patch("second", state="cancelled")
        assert lost.is_set()


def test_a_late_copy_of_an_empty_exchange_claims_nothing(server: RedisServer, connect: Open) -> None:
    jobs, demands = Driver(connect(server.url)), [ClaimRequest(TASKS, None, 1)]
    assert jobs.store.exchange(WORKER, 1, [], demands).claims == []
    jobs.add("a")
    assert jobs.store.exchange(WORKER, 1, [], demands).claims == []
    assert jobs["a"].state == "ready"


def test_new_limits_reach_more_gates_than_one_exchange_wakes(server: RedisServer, connect: Open) -> None:
    jobs = Driver(connect(server.url))
    jobs.limit(rule(1, keyed=True))
    jobs.store.enqueue([new(f"{id}{n}", keys=(("gate", id),)) for n in "ab" for id in numbered(700)])
    assert len(jobs.claim(2000)) == 700
    jobs.limit(rule(2, keyed=True))
    assert len(jobs.claim(2000)) == 700


def test_no_key_has_an_expiry_and_pruning_leaves_only_counters(server: RedisServer, connect: Open) -> None:
    jobs = Driver(connect(server.url))
    jobs.limit(rule(1), rule(9, "rate", period=SECOND))
    jobs.add("a", args="x" * 9000, dedupe=Dedupe("key", SECOND), priority=1, expires=SECOND)
    jobs.add("b", needs=("a",))
    jobs.patch("b", state="ready", needs_followup=False)
    jobs.put(job_scope("a"), "step", "1")
    for _ in "ab":
        jobs.settle(*jobs.claim(), result="x" * 9000)
    assert {command(server, "TTL", "{app}:" + key) for key in keys(server)} == {-1}
    for _ in range(2):
        jobs.clock.advance(90_000)
        jobs.sweep()
    limits = {"records:limits", "names:limits"}
    assert keys(server) == {"scopes", "format", "seq", "edition", "sizes", "totals", "queues:t", *limits}


def test_a_finished_small_job_takes_under_500_bytes(start: Start, connect: Open) -> None:
    server, count = start("--appendonly", "no"), 10_000
    jobs, holder = Driver(connect(server.url)), WORKER._replace(id=new_id())
    run_one(jobs.store)
    before = command(server, "INFO")["used_memory"]
    for _ in range(count // 100):
        jobs.add(*[new_id() for _ in range(100)], task="shop.send_email", args='{"user":123456,"kind":"welcome","n":3}')
        claimed = jobs.claim(tasks=["shop.send_email"], holder=holder)
        jobs.exchange([jobs.outcome(id, result="123456") for id in claimed], holder=holder)
    assert jobs.counts() == {"completed": count + 1}
    assert (command(server, "INFO")["used_memory"] - before) / count < 500
