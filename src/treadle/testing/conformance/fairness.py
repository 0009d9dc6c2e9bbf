"""Fair rules, under which the keys of a queue take turns."""

from typing import Any

import pytest

from treadle.stores.types import (
    EXEMPT,
    FAIR_MEMORY,
    GATE_PAUSES,
    NEEDS_KEYS,
    OVERRIDES,
    SECOND,
    UNTIL_RESUMED,
    ClaimRequest,
    LimitRule,
    OrderedGate,
)
from treadle.testing.conformance.driver import OTHER, TASKS, Driver, ids, new, numbered, rule
from treadle.testing.conformance.portable import move

FAIR = "Fair[tenant]:queue:default:"
FAIR_RULE = LimitRule(name=FAIR, keyed=True, per=["tenant"], max=1, period=None, burst=None, kind="fair")
MINUTE = 60 * SECOND
any_size = pytest.mark.parametrize("size", [1, 100])


def share(jobs: Driver, *others: LimitRule) -> None:
    """Gives the default queue a fair rule, and these others."""
    jobs.limit(FAIR_RULE, *others, on="queue:default")


def per(path: str, max: int) -> LimitRule:
    """Returns a concurrency rule that is keyed by `path`, and named after it."""
    return LimitRule(name=path, keyed=True, per=[path], max=max, period=None, burst=None)


def add(jobs: Driver, names: str, keys: tuple[tuple[str, str], ...] = (), **options: Any) -> None:
    """Enqueues a job for each word. Its first letter is its key, for the fair rule and for `per("tenant")`."""
    jobs.store.enqueue([new(id, keys=((FAIR, id[0]), ("tenant", id[0]), *keys), **options) for id in names.split()])


def run(jobs: Driver, size: int = 1, count: int = 1000) -> str:
    """Claims `size` jobs at a time and completes them, until `count` have started or none can. Returns their ids."""
    started: list[str] = []
    while len(started) < count and (claimed := jobs.claim(min(size, count - len(started)))):
        started += claimed
        jobs.exchange([jobs.outcome(id) for id in claimed])
    return " ".join(started)


class FairnessTests:
    """Tests the order of claims under a fair rule."""

    @pytest.mark.parametrize("size", [1, 2, 100])
    def test_keys_take_turns(self, jobs: Driver, size: int) -> None:
        share(jobs)
        add(jobs, "a0 a1 a2 a3 a4 b0 b1 b2 c0")
        assert run(jobs, size) == "a0 b0 c0 a1 b1 a2 b2 a3 a4"

    def test_keys_of_equal_rank_go_by_seq(self, jobs: Driver) -> None:
        share(jobs)
        add(jobs, "a0 b0 b1 a1 a2 b2")
        assert run(jobs) == "a0 b0 b1 a1 a2 b2"

    def test_turns_are_shared_by_all_workers(self, jobs: Driver) -> None:
        share(jobs)
        add(jobs, "a0 a1 b0 b1")
        assert [jobs.claim(1), jobs.claim(2, holder=OTHER), jobs.claim(1)] == [["a0"], ["b0", "a1"], ["b1"]]

    def test_one_key_alone_fills_a_request_in_one_exchange(self, jobs: Driver) -> None:
        share(jobs)
        add(jobs, " ".join(numbered(30, "a")))
        assert ids(jobs.exchange((), [ClaimRequest(TASKS, None, 25)]).claims) == numbered(25, "a")

    @any_size
    def test_keys_share_starts_by_their_weights(self, jobs: Driver, size: int) -> None:
        share(jobs)
        jobs.put(OVERRIDES, f"{FAIR}#b", "2")
        jobs.put(OVERRIDES, f"{FAIR}#c", "4")
        add(jobs, "a0 a1 a2 b0 b1 b2 b3 c0 c1 c2 c3 c4 c5")
        assert run(jobs, size) == "a0 b0 c0 c1 b1 c2 c3 a1 b2 c4 c5 b3 a2"

    def test_a_keys_own_weight_goes_before_that_of_its_rule(self, jobs: Driver) -> None:
        share(jobs)
        jobs.put(OVERRIDES, FAIR, "2")
        jobs.put(OVERRIDES, f"{FAIR}#a", "1")
        add(jobs, "a0 a1 a2 b0 b1 b2 b3")
        assert run(jobs) == "a0 b0 b1 a1 b2 b3 a2"

    def test_a_new_weight_governs_queued_jobs_from_the_keys_next_start(self, jobs: Driver) -> None:
        share(jobs)
        add(jobs, "a0 a1 a2 a3 a4 b0 b1 b2 b3 b4 b5 b6 b7")
        assert run(jobs, count=2) == "a0 b0"
        jobs.put(OVERRIDES, f"{FAIR}#b", "4")
        assert run(jobs, count=5) == "a1 b1 b2 b3 b4"
        jobs.put(OVERRIDES, f"{FAIR}#b", None)
        assert run(jobs) == "a2 b5 a3 b6 a4 b7"

    @pytest.mark.parametrize("away", ["idle", "paused", "delayed", "forgotten"])
    def test_a_key_that_was_away_goes_next_and_has_stored_up_nothing(self, jobs: Driver, away: str) -> None:
        share(jobs)
        add(jobs, "a0 a1 a2 a3 a4 a5 a6 a7 b0")
        assert run(jobs, count=2) == "a0 b0"
        if away == "paused":
            jobs.put(GATE_PAUSES, f"{FAIR}#b", str(UNTIL_RESUMED))
        if away in ("paused", "delayed"):
            add(jobs, "b1 b2 b3 b4", delay=SECOND if away == "delayed" else 0)
        assert run(jobs, 2, count=4) == "a1 a2 a3 a4"
        jobs.clock.advance(2 * FAIR_MEMORY / SECOND if away == "forgotten" else 1)
        jobs.sweep()
        jobs.put(GATE_PAUSES, f"{FAIR}#b", None)
        if away in ("idle", "forgotten"):
            add(jobs, "b1 b2 b3 b4")
        if away == "forgotten":  # the store may have set both ranks back to 0
            assert run(jobs) in ("b1 a5 b2 a6 b3 a7 b4", "a5 b1 a6 b2 a7 b3 b4")
        else:
            assert run(jobs) == "b1 a5 b2 a6 b3 a7 b4"

    def test_a_key_gains_nothing_by_enqueuing_one_job_at_a_time(self, jobs: Driver) -> None:
        share(jobs)
        add(jobs, "a0 a1 a2 b0")
        for n in range(3):
            assert run(jobs, count=2) == f"a{n} b{n}"
            jobs.sweep()
            add(jobs, f"b{n + 1}")

    @any_size
    def test_priority_goes_before_turns_and_its_starts_count(self, jobs: Driver, size: int) -> None:
        share(jobs)
        add(jobs, "c0", priority=1)
        add(jobs, "a2 a3 b0 b1 b2")
        add(jobs, "a0 a1", priority=-1)
        assert run(jobs, size) == "a0 a1 b0 a2 b1 a3 b2 c0"

    @any_size
    def test_a_key_has_one_turn_and_one_order_for_all_its_tasks(self, jobs: Driver, size: int) -> None:
        share(jobs)
        for id, task in zip(("a0", "a1", "a2", "a3", "b0", "b1", "b2"), "tuuttut", strict=True):
            add(jobs, id, task=task)
        assert run(jobs, size) == "a0 b0 a1 b1 a2 b2 a3"

    def test_a_job_that_no_worker_takes_holds_up_none_of_its_key(self, jobs: Driver) -> None:
        share(jobs)
        add(jobs, "a9", task="unknown")
        add(jobs, "a0 a1 b0 b1")
        assert run(jobs) == "a0 b0 a1 b1"

    def test_another_queue_keeps_its_own_order_and_its_share(self, jobs: Driver) -> None:
        share(jobs)
        add(jobs, "a0 a1 b0 b1")
        add(jobs, "a5 a6 b5 b6", queue="q")
        claimed = jobs.claim(6)
        assert [id for id in claimed if id[1] < "5"] == ["a0", "b0", "a1"]
        assert [id for id in claimed if id[1] >= "5"] == ["a5", "a6", "b5"]

    @pytest.mark.parametrize("on", ["task:t", "queue:default"])
    @pytest.mark.parametrize(
        "shared", [rule(1), rule(1, period=MINUTE), rule(1, period=MINUTE, burst=1)], ids=["slots", "window", "bucket"]
    )
    def test_keys_take_turns_at_a_shared_gate(self, jobs: Driver, shared: LimitRule, on: str) -> None:
        share(jobs)
        jobs.limit(*([shared] if on == "task:t" else [FAIR_RULE, shared]), on=on)
        add(jobs, "a0 a1 a2 a3 a4")
        started = []
        for arrivals in ("", "b0 b1 b2", "", "c0", "", "", "", "", ""):
            [id] = jobs.claim()
            started.append(id)
            if arrivals:
                add(jobs, arrivals)
                assert jobs.claim() == []
            jobs.settle(id)
            jobs.clock.advance(60)
        assert " ".join(started) == "a0 a1 b0 a2 c0 b1 a3 b2 a4"

    def test_keys_take_turns_at_a_gate_that_two_tasks_share(self, jobs: Driver) -> None:
        share(jobs, rule(2))
        add(jobs, "a0 a1 a2")
        add(jobs, "a3 a4 b0 b1", task="u")
        add(jobs, "b2 c0")
        assert run(jobs, 100) == "a0 b0 c0 a1 b1 a2 b2 a3 a4"

    def test_a_key_at_its_own_limit_leaves_its_turns_to_the_others(self, jobs: Driver) -> None:
        share(jobs, per("tenant", 1))
        add(jobs, "a0 a1 a2 b0 b1 b2 b3 b4")
        assert jobs.claim(1) == ["a0"]
        assert run(jobs, 100, count=3) == "b0 b1 b2"
        jobs.settle("a0")
        assert run(jobs) == "a1 a2 b3 b4"

    def test_a_job_held_by_another_keyed_rule_holds_up_none_of_its_fair_key(self, jobs: Driver) -> None:
        share(jobs, per("region", 1))
        add(jobs, "c0", (("region", "east"),))
        assert jobs.claim() == ["c0"]
        add(jobs, "a0 a1", (("region", "east"),))
        add(jobs, "a2 a3 a4 b0 b1", (("region", "west"),))
        assert run(jobs, 100, count=4) == "a2 b0 a3 b1"
        jobs.settle("c0")
        assert run(jobs) == "a0 a1 a4"

    def test_keys_take_turns_at_a_gate_of_another_keyed_rule(self, jobs: Driver) -> None:
        share(jobs, per("region", 1))
        add(jobs, "a0 a1 a2 a3 b0 b1 c0", (("region", "east"),))
        assert run(jobs, 100) == "a0 b0 c0 a1 b1 a2 a3"

    def test_an_ordered_gate_goes_before_turns_and_holds_up_no_other_job(self, jobs: Driver) -> None:
        share(jobs)
        add(jobs, "a0 a1 b0", ordered_gates=(OrderedGate("ordered", False),))
        add(jobs, "a2 a3 b1")
        assert jobs.claim() == ["a0", "b1", "a2", "a3"]
        jobs.settle("a0")
        assert run(jobs) == "a1 b0"

    @pytest.mark.parametrize("state", ["retrying", "ready"])
    def test_a_retry_takes_a_turn_of_its_key(self, jobs: Driver, state: Any) -> None:
        share(jobs)
        add(jobs, "a0 a1 b0 b1 b2")
        started = []
        for _ in range(6):
            [id] = jobs.claim(1)
            started.append(id)
            jobs.settle(id, state if id == "a0" else "completed")
        assert " ".join(started) == "a0 b0 a0 b1 a0 b2"

    def test_jobs_that_fall_due_together_take_turns(self, jobs: Driver) -> None:
        share(jobs)
        add(jobs, "a0 a1 a2 b0 b1", delay=SECOND)
        add(jobs, "a3")
        jobs.clock.advance(1)
        assert run(jobs) == "a0 b0 a1 b1 a2 a3"

    @pytest.mark.parametrize("parked", [False, True])
    def test_a_new_fair_rule_governs_queued_jobs(self, jobs: Driver, parked: bool) -> None:
        jobs.limit(rule(1))
        add(jobs, "a0 a1 a2 a3 b0 b1")
        assert run(jobs, 100 if parked else 1, count=2) == "a0 a1"
        share(jobs)
        assert run(jobs) == "a2 b0 a3 b1"

    def test_jobs_go_by_seq_once_the_fair_rule_is_removed(self, jobs: Driver) -> None:
        share(jobs, rule(1))
        add(jobs, "a0 a1 a2 a3 a4 b0 b1 b2")
        assert run(jobs, 100, count=3) == "a0 b0 a1"
        add(jobs, "c0")
        jobs.limit(rule(1), on="queue:default")
        assert run(jobs) == "a2 a3 a4 b1 b2 c0"

    def test_exempt_jobs_take_turns_as_one_key(self, jobs: Driver) -> None:
        share(jobs)
        jobs.add("x0", "x1", "x2", keys=((FAIR, EXEMPT),))
        add(jobs, "a0 a1")
        assert run(jobs) == "x0 a0 x1 a1 x2"

    def test_a_job_with_no_fair_key_waits_for_one(self, jobs: Driver) -> None:
        jobs.add("b0", "b1")
        add(jobs, "a0 a1")
        share(jobs)
        assert jobs.claim() == ["a0", "a1"]
        add(jobs, "a2 a3")
        for id in ("b0", "b1"):
            assert jobs[id].parked_on == NEEDS_KEYS
            jobs.patch(id, keys=((FAIR, "b"),), needs_followup=False)
        assert run(jobs) == "b0 b1 a2 a3"

    def test_each_of_many_keys_starts_once_before_any_starts_twice(self, jobs: Driver) -> None:
        share(jobs)
        keys = numbered(120, "k")
        jobs.store.enqueue([new(f"{key}.{n}", keys=((FAIR, key),)) for key in keys for n in range(2)])
        assert run(jobs, 50).split() == [f"{key}.{n}" for n in range(2) for key in keys]

    def test_restored_jobs_take_turns_by_their_weights(self, jobs: Driver) -> None:
        share(jobs)
        jobs.put(OVERRIDES, f"{FAIR}#b", "2")
        add(jobs, "a0 a1 a2 b0 b1 b2 b3")
        move(jobs)
        assert run(jobs) == "a0 b0 b1 a1 b2 b3 a2"
