"""Dedupe keys: when one is freed, and what absorbing changes."""

from typing import Literal

import pytest

from treadle.stores.types import (
    FINISHED,
    SECOND,
    STATES,
    Change,
    Dedupe,
    Enqueued,
    Micros,
    OrderedGate,
    Patch,
    State,
    StopRequest,
)
from treadle.testing.conformance.driver import START, Driver, ids, new, rule

UNTIL_STARTED = Dedupe("key", "started")
UNTIL_FINISHED = Dedupe("key", "finished")
TIMED = Dedupe("key", 600 * SECOND)
DEBOUNCE = Dedupe("key", "started", replace=True)

each_kind = pytest.mark.parametrize("key", [UNTIL_STARTED, UNTIL_FINISHED, TIMED], ids=["started", "finished", "timed"])


def taker(jobs: Driver, key: Dedupe, id: str = "new") -> str:
    """The id of the job that a new one ends up as."""
    [enqueued] = jobs.add(id, dedupe=key)
    assert enqueued.created == (enqueued.id == id) == (id in jobs)
    return enqueued.id


class DedupeTests:
    """Tests dedupe keys."""

    @each_kind
    def test_a_keys_holder_absorbs_every_new_job(self, jobs: Driver, key: Dedupe) -> None:
        batch = [new("a", dedupe=key), new("b", dedupe=key._replace(key="other")), new("c", dedupe=key), new("d")]
        assert jobs.store.enqueue(batch) == [("a", True), ("b", True), ("a", False), ("d", True)]
        assert jobs.add("e", queue="q", custom_id=True, dedupe=key) == [Enqueued("a", False)]
        assert ids(jobs.listed()) == ["d", "b", "a"]

    @each_kind
    @pytest.mark.parametrize("state", STATES)
    def test_which_outcomes_free_a_key(self, jobs: Driver, key: Dedupe, state: State) -> None:
        jobs.add_as(state, "a", dedupe=key)
        freed = key is UNTIL_STARTED or state == "cancelled" or (key is UNTIL_FINISHED and state in FINISHED)
        assert taker(jobs, key) == ("new" if freed else "a")

    @each_kind
    @pytest.mark.parametrize("state", ["completed", "failed", "cancelled", None])
    def test_which_patches_free_a_key(self, jobs: Driver, key: Dedupe, state: State | None) -> None:
        jobs.add("a", dedupe=key)
        if state:
            jobs.patch("a", state=state)
        else:
            jobs.delete("a")
        assert taker(jobs, key) == ("a" if key is TIMED and state in ("completed", "failed") else "new")

    def test_a_timed_key_is_freed_on_time_however_much_it_absorbs(self, jobs: Driver) -> None:
        jobs.add("a", dedupe=TIMED, delay=900 * SECOND)
        jobs.clock.now += 600 * SECOND - 1
        jobs.sweep()
        assert taker(jobs, TIMED) == "a"
        jobs.clock.now += 1
        assert taker(jobs, TIMED, "b") == "b"
        jobs.patch("a", state="cancelled")
        jobs.sweep()
        assert taker(jobs, TIMED) == "b"

    @each_kind
    def test_a_revived_job_does_not_take_its_key_again(self, jobs: Driver, key: Dedupe) -> None:
        jobs.add_as("cancelled", "a", dedupe=key)
        jobs.patch("a", state="ready", attempt=0)
        assert taker(jobs, key, "b") == "b"
        assert jobs.claim(1) == ["a"]
        jobs.settle("a", "cancelled")
        jobs.delete("a")
        assert taker(jobs, key) == "b"

    @each_kind
    def test_an_expired_job_hands_over_its_key(self, jobs: Driver, key: Dedupe) -> None:
        jobs.add("a", expires=10, dedupe=key)
        jobs.clock.now += 10
        assert taker(jobs, key, "b") == "b"
        assert jobs["a"].expires_at == jobs.now
        jobs.patch("a", state="cancelled")
        assert taker(jobs, key) == "b"
        assert jobs.claim() == ["b"]

    def test_a_job_that_is_stored_expired_absorbs_none_of_its_batch(self, jobs: Driver) -> None:
        batch = [new("a", at=START - 10, expires=10, dedupe=TIMED), new("b", dedupe=TIMED), new("c", dedupe=TIMED)]
        assert jobs.store.enqueue(batch) == [("a", True), ("b", True), ("b", False)]

    @pytest.mark.parametrize(
        "key", [UNTIL_STARTED, TIMED, DEBOUNCE._replace(max_wait=1)], ids=["plain", "timed", "replace"]
    )
    def test_a_holder_expires_no_sooner_than_any_job_that_it_absorbed(self, jobs: Driver, key: Dedupe) -> None:
        jobs.add("a", expires=10, dedupe=key)
        jobs.clock.now += 9
        for expires, expires_at in [(10, START + 19), (1, START + 19), (None, None), (1, None)]:
            assert jobs.add("b", expires=expires, dedupe=key) == [("a", False)]
            assert jobs["a"].expires_at == expires_at
        jobs.clock.now += SECOND
        assert jobs.sweep().expired == []
        assert jobs.claim() == ["a"]

    @pytest.mark.parametrize("key", [UNTIL_FINISHED, TIMED], ids=["finished", "timed"])
    def test_a_job_that_is_asked_to_stop_hands_over_its_key(self, jobs: Driver, key: Dedupe) -> None:
        stops: list[StopRequest] = ["cancel", "remove", "fail"]
        for stop in stops:
            own = key._replace(key=stop)
            jobs.add_as("running", stop, dedupe=own)
            holder = stop if key is TIMED and stop == "fail" else f"after {stop}"
            request = Patch(stop, jobs[stop].version, {"request": stop})
            jobs.store.apply(Change([request], jobs=[new(f"after {stop}", dedupe=own, delay=SECOND)]))
            assert (f"after {stop}" in jobs) == (holder != stop)
            jobs.exchange([jobs.outcome(stop, "completed")])
            assert jobs.add("last", dedupe=own, delay=SECOND) == [(holder, False)]

    def test_a_replaced_job_moves_to_the_back_of_its_new_ordered_gate(self, jobs: Driver) -> None:
        x, y = (OrderedGate("x", False),), (OrderedGate("y", False),)
        jobs.add("a", ordered_gates=x, dedupe=DEBOUNCE)
        jobs.add("behind", ordered_gates=x)
        jobs.add("ahead", ordered_gates=y)
        jobs.add("same", ordered_gates=x, dedupe=DEBOUNCE)
        assert jobs.gate("x").first == "a"
        assert jobs.add("b", ordered_gates=y, dedupe=DEBOUNCE) == [("a", False)]
        assert jobs["a"].ordered_gates == y
        assert jobs.claim() == ["behind", "ahead"]
        jobs.settle("ahead", "completed")
        assert jobs.claim() == ["a"]

    def test_a_job_in_another_queue_and_order_is_not_replaced(self, jobs: Driver) -> None:
        x, y = (OrderedGate("x", False),), (OrderedGate("y", False),)
        calls = [("a", "p", x), ("b", "p", y), ("c", "q", y), ("d", "q", x)]
        batch = [new(id, queue=queue, ordered_gates=gates, dedupe=DEBOUNCE) for id, queue, gates in calls]
        assert [each.id for each in jobs.store.enqueue(batch)] == ["a", "a", "a", "d"]
        assert jobs.add("e", queue="p", ordered_gates=y, dedupe=DEBOUNCE) == [("e", True)]

    def test_a_retry_goes_on_beside_the_keys_next_holder(self, jobs: Driver) -> None:
        jobs.add_as("running", "a", dedupe=UNTIL_STARTED)
        assert taker(jobs, UNTIL_STARTED, "b") == "b"
        jobs.settle("a", "retrying")
        assert jobs.claim() == ["a", "b"]

    @pytest.mark.parametrize("frees", ["started", "finished"])
    @pytest.mark.parametrize(("delay", "run_in"), [(20, 10), (4, 4), (0, 0)])
    def test_a_holder_takes_only_an_earlier_run_at(
        self, jobs: Driver, frees: Literal["started", "finished"], delay: Micros, run_in: Micros
    ) -> None:
        key = Dedupe("key", frees)
        jobs.add("a", args="old", delay=10, expires=100, dedupe=key)
        before = jobs["a"]
        jobs.add("b", args="new", delay=delay, expires=50, priority=1, keys=(("gate", "new"),), dedupe=key)
        job = jobs["a"]
        assert job._replace(version=before.version) == before._replace(
            run_at=START + run_in, state="scheduled" if run_in else "ready"
        )
        assert job.version > before.version or delay == 20
        jobs.clock.now += run_in
        assert jobs.claim() == ["a"]

    @pytest.mark.parametrize(("first", "second"), [(10, 20), (20, 10), (0, 10), (10, 0), (0, 0)])
    def test_replacing_takes_the_args_keys_and_run_at(self, jobs: Driver, first: Micros, second: Micros) -> None:
        jobs.add("a", args="old", delay=first, expires=100, keys=(("gate", "old"),), dedupe=DEBOUNCE)
        before, keys = jobs["a"], (("gate", "new"),)
        jobs.clock.now += 1
        jobs.add(
            "b", args="new", delay=second, expires=200, keys=keys, queue="q", priority=1, spec="new", dedupe=DEBOUNCE
        )
        job, run_at, state = jobs["a"], jobs.now + second, "scheduled" if second else "ready"
        assert job.version > before.version
        changed = {"args": "new", "keys": keys, "run_at": run_at, "expires_at": run_at + 200, "state": state}
        assert job._asdict() == {**before._asdict(), **changed, "version": job.version}
        assert jobs.counts() == {state: 1}
        assert jobs.claim() == ([] if second else ["a"])

    def test_the_last_of_a_batch_replaces_the_rest(self, jobs: Driver) -> None:
        jobs.store.enqueue([new(id, id, dedupe=DEBOUNCE) for id in "abc"])
        assert [(job.id, job.args) for job in jobs.listed()] == [("a", "c")]

    def test_max_wait_bounds_how_far_a_job_is_put_off(self, jobs: Driver) -> None:
        key, seen = DEBOUNCE._replace(max_wait=25), []
        for elapsed, id in [(0, "a"), (9, "b"), (18, "c"), (27, "d")]:
            jobs.clock.now = START + elapsed
            jobs.add(id, delay=10, dedupe=key)
            seen.append((jobs["a"].run_at - START, jobs["a"].state))
        assert seen == [(10, "scheduled"), (19, "scheduled"), (25, "scheduled"), (25, "ready")]

    @pytest.mark.parametrize("replace", [False, True])
    @pytest.mark.parametrize("why", ["timed", "running", "retrying", "refunded"])
    def test_a_holder_that_has_started_or_is_timed_does_not_change(self, jobs: Driver, why: str, replace: bool) -> None:
        key = (TIMED if why == "timed" else UNTIL_FINISHED)._replace(replace=replace)
        jobs.add("a", delay=SECOND if why == "timed" else 0, dedupe=key)
        jobs.claim()
        if why in ("retrying", "refunded"):
            jobs.settle("a", "retrying" if why == "retrying" else "scheduled", delay=SECOND, refund=why == "refunded")
        before = jobs["a"]
        jobs.add("b", args="new", at=START - 1, dedupe=key)
        assert jobs.listed() == [before]

    @pytest.mark.parametrize("key", [UNTIL_FINISHED, TIMED], ids=["finished", "timed"])
    def test_a_running_job_hands_its_key_to_its_own_enqueue(self, jobs: Driver, key: Dedupe) -> None:
        jobs.add("a", dedupe=key)
        assert jobs.add("early", dedupe=key, parent="a") == [("a", False)]
        jobs.claim()
        assert jobs.add("strangers", dedupe=key, parent="stranger") == [("a", False)]
        assert jobs.add("b", "c", dedupe=key, parent="a") == [("b", True), ("b", False)]
        jobs.settle("a", "cancelled")
        assert taker(jobs, key) == "b"

    def test_a_parked_job_keeps_its_key_and_follows_its_new_gate(self, jobs: Driver) -> None:
        jobs.limit(rule(1, keyed=True))
        jobs.add_as("running", "busy", keys=(("gate", "x"),))
        jobs.add("a", keys=(("gate", "x"),), dedupe=DEBOUNCE)
        assert jobs.claim() == []
        assert jobs.add("b", keys=(("gate", "y"),), dedupe=DEBOUNCE) == [("a", False)]
        assert jobs.claim() == ["a"]
        assert (jobs.gate("gate#x").parked, jobs.gate("gate#y").held) == (0, 1)

    @each_kind
    def test_a_patch_renames_a_key_that_the_job_holds_to_a_free_one(self, jobs: Driver, key: Dedupe) -> None:
        renamed, taken = key._replace(key="renamed"), key._replace(key="taken")
        jobs.add("a", dedupe=key)
        jobs.add("b", dedupe=taken)
        for names in ("key", "taken"), ("taken", "wrong"), ("key", "renamed"):
            jobs.patch("a", dedupe_key=names)
        assert [taker(jobs, each) for each in (renamed, taken, key)] == ["a", "b", "new"]
        jobs.patch("a", state="cancelled")
        assert taker(jobs, renamed, "later") == "later"
