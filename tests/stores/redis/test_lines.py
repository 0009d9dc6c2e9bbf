"""What is particular to Redis in lines, ranks and the look ahead among due jobs."""

import pytest
import redis
from support.servers import RedisServer

from treadle.stores.types import FAIR_MEMORY, SECOND, Gate, Retention
from treadle.testing.conformance.driver import Driver, new, numbered, rule
from treadle.testing.conformance.fairness import FAIR, run, share
from treadle.testing.conformance.lines import X, Y, first_exchange

from .conftest import Open, command


def test_an_idle_tenant_leaves_nothing_behind(server: RedisServer, connect: Open) -> None:
    jobs = Driver(connect(server.url))
    share(jobs, rule(1, keyed=True))
    keys = [((FAIR, f"tenant{n % 3}"), ("gate", f"user{n % 2}")) for n in range(30)]
    jobs.store.enqueue([new(str(n), keys=each, keep=Retention(0)) for n, each in enumerate(keys)])
    while claimed := jobs.claim():
        jobs.exchange([jobs.outcome(id) for id in claimed])
    assert jobs.counts() == {"completed": 30}
    jobs.clock.advance(FAIR_MEMORY / SECOND)
    jobs.sweep()
    left = {key.split(":")[1] for key in command(server, "KEYS", "*")}
    assert left & {"inline", "lines", "fair_starts", "jobs_by_edition", "gates", "parked", "ranked"} == set()
    assert command(server, "HKEYS", "{app}:ranks") == [FAIR]


def test_a_job_that_falls_due_behind_a_backlog_is_made_ready_ahead_of_it(server: RedisServer, connect: Open) -> None:
    jobs = Driver(connect(server.url))
    jobs.limit(rule(1, keyed=True))
    jobs.add_as("running", "holder", keys=X)
    jobs.add(*numbered(2500), keys=X, delay=SECOND)
    jobs.add("free", "next", keys=Y, delay=SECOND)
    jobs.clock.advance(1)
    assert (first_exchange(jobs), jobs["next"].state) == (["free"], "scheduled")
    assert jobs.claim() == []
    assert (jobs.counts(), command(server, "KEYS", "*due*")) == ({"running": 2, "ready": 2501}, [])


def test_jobs_that_a_line_let_out_together_keep_their_order_when_the_gate_shuts(
    server: RedisServer, connect: Open
) -> None:
    jobs = Driver(connect(server.url))
    jobs.limit(rule(40, keyed=True))
    jobs.add(*numbered(100), keys=X)
    assert jobs.claim() == numbered(40)
    assert jobs.store.gates() == [Gate("gate#x", 40, 60, None)]
    jobs.exchange([jobs.outcome(id) for id in numbered(40)])
    assert jobs.claim() == numbered(80)[40:]


@pytest.mark.parametrize("priority", [0, 1])
def test_jobs_that_a_line_let_out_early_are_not_rewritten_and_can_still_be_changed(
    server: RedisServer, connect: Open, priority: int
) -> None:
    jobs = Driver(connect(server.url))
    jobs.limit(rule(3, keyed=True))
    jobs.add(*"abcdefgh", keys=X, priority=priority)
    with redis.Redis.from_url(server.url) as client:
        before = client.hmget("{app}:jobs", [*"cde"])
        assert jobs.claim(2) == ["a", "b"]
        assert client.hmget("{app}:jobs", [*"cde"]) == before
    jobs.patch("c", state="cancelled")
    jobs.patch("d", errors="[]")
    assert jobs.claim() == ["d"]
    assert jobs.store.gates() == [Gate("gate#x", 3, 4, None)]
    jobs.exchange([jobs.outcome(id) for id in "abd"])
    assert (run(jobs, 100), jobs.counts()) == ("e f g h", {"completed": 7, "cancelled": 1})
    assert command(server, "KEYS", "*line*") == []


def test_a_job_that_was_given_its_turn_is_not_rewritten_and_can_still_be_changed(
    server: RedisServer, connect: Open
) -> None:
    jobs = Driver(connect(server.url))
    share(jobs)
    ids = [*numbered(4, "a"), *numbered(3, "b"), *numbered(2, "c")]
    jobs.store.enqueue([new(id, keys=((FAIR, id[0]),)) for id in ids])
    with redis.Redis.from_url(server.url) as client:
        before = client.hmget("{app}:jobs", ["a1", "b1", "c1"])
        assert run(jobs, count=3) == "a0 b0 c0"
        assert client.hmget("{app}:jobs", ["a1", "b1", "c1"]) == before
    jobs.patch("a2", state="cancelled")
    jobs.patch("b1", errors="[]")
    jobs.delete("c1")
    assert (run(jobs), jobs.counts()) == ("a1 b1 a3 b2", {"completed": 7, "cancelled": 1})
    assert command(server, "KEYS", "*line*") == command(server, "KEYS", "*ranked*") == []


def test_a_tenant_whose_jobs_differ_in_their_other_keys_has_each_started_once(
    server: RedisServer, connect: Open
) -> None:
    """They differ while a deploy adds or removes a keyed limit."""
    jobs = Driver(connect(server.url))
    share(jobs)
    for id, others in zip("abcd", [(), X, (), Y], strict=True):
        jobs.add(id, keys=((FAIR, "tenant"), *others))
    assert [id for _ in range(5) for id in jobs.claim(1)] == [*"abcd"]
    assert command(server, "KEYS", "*line*") == command(server, "KEYS", "*ranked*") == []


def test_a_tenant_that_keeps_starting_jobs_keeps_its_rank(server: RedisServer, connect: Open) -> None:
    jobs = Driver(connect(server.url))
    share(jobs)
    for id in "ab":
        jobs.add_as("completed", id, keys=((FAIR, "busy"),))
        jobs.clock.advance(0.75 * FAIR_MEMORY / SECOND)
        jobs.sweep()
        assert command(server, "HEXISTS", "{app}:ranks", f"{FAIR}#busy")
    jobs.clock.advance(0.25 * FAIR_MEMORY / SECOND)
    jobs.sweep()
    assert command(server, "HKEYS", "{app}:ranks") == [FAIR]


def test_more_ranks_than_one_exchange_resets_go_with_their_rule(server: RedisServer, connect: Open) -> None:
    jobs = Driver(connect(server.url))
    share(jobs)
    tenants = [((FAIR, str(n)),) for n in range(1100)]
    jobs.store.enqueue([new(f"{round}{n}", keys=keys) for round in "ab" for n, keys in enumerate(tenants)])
    assert jobs.claim(1100) == numbered(1100, "a")
    jobs.add("last", keys=((FAIR, "new"),))
    jobs.limit(on="queue:default")
    jobs.exchange()
    assert jobs.claim(2000) == [*numbered(1100, "b"), "last"]
