"""Backlogs that are held for one reason. A store may keep each in a line, behind a leader that claims read."""

import pytest

from treadle.stores.types import (
    GATE_PAUSES,
    SECOND,
    UNTIL_RESUMED,
    ClaimRequest,
    Dedupe,
    Gate,
    OrderedGate,
    Selection,
)
from treadle.testing.conformance.driver import TASKS, Driver, ids, new, numbered, rule
from treadle.testing.conformance.fairness import FAIR, MINUTE, add, per, run, share
from treadle.testing.conformance.portable import move

BACKLOG = 2100  # more jobs than any built-in store parks in one exchange
X, Y = (("gate", "x"),), (("gate", "y"),)


def first_exchange(jobs: Driver) -> list[str]:
    """Asks once for one job."""
    return ids(jobs.exchange((), [ClaimRequest(TASKS, None, 1)]).claims)


class LineTests:
    """Tests that a held backlog delays no other job, and that none of it is stranded."""

    @pytest.mark.parametrize("hold", ["slots", "rate", "pause", "ordered", "task", "queue", "turns", "shared"])
    def test_the_first_exchange_claims_a_job_behind_a_held_backlog(self, jobs: Driver, hold: str) -> None:
        held = new("", keys=X)
        free = new("free", keys=Y)
        if hold in ("slots", "rate", "pause"):
            jobs.limit(rule(9 if hold == "pause" else 1, keyed=True, period=MINUTE if hold == "rate" else None))
        elif hold == "ordered":
            held, free = new("", ordered_gates=(OrderedGate("ordered", False),)), new("free")
        elif hold == "task":
            jobs.limit(rule(1))
            held, free = new(""), new("free", task="u")
        elif hold == "queue":
            jobs.limit(rule(1), on="queue:default")
            held, free = new(""), new("free", queue="q")
        else:
            share(jobs, *([rule(1, period=MINUTE)] if hold == "shared" else []))
            held, free = new("", keys=((FAIR, "x"),)), new("free", keys=((FAIR, "y"),))
        jobs.store.enqueue([held._replace(id="first")])
        assert jobs.claim(1) == ["first"]
        if hold == "pause":
            jobs.put(GATE_PAUSES, "gate#x", str(UNTIL_RESUMED))
        jobs.store.enqueue([*(held._replace(id=id) for id in numbered(BACKLOG)), free])
        if hold == "shared":
            assert first_exchange(jobs) == []
            jobs.clock.advance(60)
        assert first_exchange(jobs) == ["free"]
        assert jobs.counts() == {"running": 2, "ready": BACKLOG}

    def test_a_held_backlog_that_fell_due_delays_no_job(self, jobs: Driver) -> None:
        jobs.limit(rule(1, keyed=True))
        jobs.add_as("running", "first", keys=X)
        jobs.add(*numbered(BACKLOG), keys=X, delay=SECOND)
        jobs.clock.advance(1)
        for _ in range(BACKLOG):  # an exchange may make only some of them ready
            jobs.exchange()
            if "scheduled" not in jobs.counts():
                break
        jobs.add("free", keys=Y)
        assert first_exchange(jobs) == ["free"]

    @pytest.mark.parametrize("where", ["unread", "parked", "fair"])
    @pytest.mark.parametrize(
        "fate", ["cancelled", "deleted", "put off", "moved", "expired", "replaced", "rekeyed", "keyless", "reordered"]
    )
    def test_no_job_is_stranded_behind_a_leader_that_goes(self, jobs: Driver, fate: str, where: str) -> None:
        jobs.limit(rule(1, keyed=True))
        tenant = ((FAIR, "a"),) if where == "fair" else ()
        if tenant:
            share(jobs)
        jobs.add_as("running", "holder", keys=X + tenant)
        jobs.add_as("running", "blocker", keys=Y + tenant, ordered_gates=(OrderedGate("ordered", False),))
        debounce = Dedupe("key", "started", replace=True)
        jobs.add("leader", keys=X + tenant, dedupe=debounce, expires=SECOND if fate == "expired" else None)
        jobs.add("b", "c", keys=X + tenant)
        if where != "unread":
            assert jobs.claim() == []
        if fate == "cancelled":
            jobs.patch("leader", state="cancelled")
        elif fate == "deleted":
            jobs.delete("leader")
        elif fate == "put off":
            jobs.patch("leader", state="scheduled", run_at=jobs.now + MINUTE)
        elif fate == "moved":
            jobs.pause("paused")
            jobs.patch("leader", queue="paused")
        elif fate == "expired":
            jobs.clock.advance(1)
        elif fate == "replaced":
            jobs.add("absorbed", keys=Y + tenant, dedupe=debounce)
        elif fate == "reordered":
            jobs.patch("leader", ordered_gates=(OrderedGate("ordered", False),))
        else:
            jobs.patch("leader", keys=Y + tenant if fate == "rekeyed" else tenant)
        jobs.settle("holder")
        assert run(jobs, 100) == "b c"

    @pytest.mark.parametrize("paused", ["queue", "gate", "rule"])
    def test_a_line_goes_on_in_order_after_a_pause(self, jobs: Driver, paused: str) -> None:
        jobs.limit(rule(9, keyed=True))
        jobs.add("a", "b", keys=X)
        name = "gate#x" if paused == "gate" else "gate"
        if paused == "queue":
            jobs.pause()
        else:
            jobs.put(GATE_PAUSES, name, str(jobs.now + MINUTE))
        assert jobs.claim() == []
        jobs.add("c", keys=X)
        jobs.delete("a")
        jobs.resume()
        jobs.clock.advance(60)
        assert jobs.claim() == ["b", "c"]

    def test_a_line_keeps_the_order_of_seq_when_an_earlier_job_joins_it(self, jobs: Driver) -> None:
        jobs.limit(rule(1, keyed=True))
        jobs.add("a", keys=X, delay=SECOND)
        jobs.add("b", keys=X)
        jobs.add("c", keys=X, queue="q")
        jobs.add("d", "e", keys=X)
        assert jobs.claim(queues=["default"]) == ["b"]
        jobs.patch("c", queue="default")
        jobs.settle("b", "retrying", delay=SECOND)
        jobs.clock.advance(1)
        assert run(jobs, 100) == "a b c d e"

    def test_lines_with_room_are_claimed_together_in_the_order_of_seq(self, jobs: Driver) -> None:
        jobs.limit(rule(9, keyed=True))
        order = ["x0", "x1", "y0", "x2", "y1", "y2", "x3"]
        jobs.store.enqueue([new(id, keys=(("gate", id[0]),)) for id in order])
        assert ids(jobs.exchange((), [ClaimRequest(TASKS, None, 9)]).claims) == order

    def test_a_line_is_set_free_with_its_rule(self, jobs: Driver) -> None:
        jobs.limit(rule(1, keyed=True))
        jobs.add(*"abcd", keys=X)
        assert jobs.claim() == ["a"]
        jobs.limit()
        assert (jobs.claim(), jobs.store.gates()) == (["b", "c", "d"], [])

    def test_every_job_of_a_line_that_lacks_a_key_is_flagged(self, jobs: Driver) -> None:
        jobs.add(*"abc", keys=X)
        jobs.limit(rule(1, "new", keyed=True))
        assert jobs.claim() == []
        assert sorted(ids(jobs.sweep().needs_followup)) == list("abc")

    @pytest.mark.parametrize("fair", [False, True])
    def test_jobs_in_line_are_ready_and_count_at_their_leaders_gate(self, jobs: Driver, fair: bool) -> None:
        jobs.limit(per("tenant", 1))
        if fair:
            share(jobs)
        add(jobs, "a0 a1 a2 a3 b0")
        assert (jobs.store.gates(), jobs.counts()) == ([], {"ready": 5})
        assert jobs.claim() == ["a0", "b0"]
        add(jobs, "a4")
        assert jobs.claim() == []
        assert jobs.store.gates() == jobs.store.gates(["tenant#a"]) == [Gate("tenant#a", 1, 4, None)]
        assert ids(jobs.listed(Selection(states=["ready"]), size=3)) == ["a4", "a3", "a2", "a1"]
        assert jobs.store.stats().lanes[0].ready_since == jobs.now
        jobs.delete("a3")
        jobs.patch("a1", state="cancelled")
        assert jobs.claim() == []
        assert (jobs.gate("tenant#a").parked, jobs.counts()) == (2, {"running": 2, "ready": 2, "cancelled": 1})

    def test_a_restored_line_starts_in_order(self, jobs: Driver) -> None:
        jobs.limit(rule(1, keyed=True))
        jobs.add(*"abcd", keys=X)
        assert jobs.claim() == ["a"]
        jobs.settle("a")
        move(jobs)
        assert run(jobs, 100) == "b c d"
