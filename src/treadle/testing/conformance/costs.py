"""Rates with costs, and the reservations that keep a costly job from starving."""

from collections.abc import Sequence
from typing import Any

import pytest

from treadle.stores.types import (
    COST_PREFIX,
    NEEDS_KEYS,
    OVERRIDES,
    RESERVATION_GRACE,
    SECOND,
    Contents,
    LimitRule,
    Micros,
)
from treadle.testing.conformance.driver import START, Driver, numbered, rule
from treadle.testing.conformance.portable import dump, portable

MINUTE = 60 * SECOND
MILLION = 1_000_000


def budget(max: int, name: str = "gate", period: Micros = MINUTE, **options: Any) -> LimitRule:
    return rule(max, name, period=period, **options) | {"cost": "n"}


def add(jobs: Driver, ids: Sequence[str], cost: object, rules: Sequence[str] = ("gate",), **options: Any) -> None:
    keys = (*options.pop("keys", ()), *((COST_PREFIX + name, str(cost)) for name in rules))
    jobs.add(*ids, keys=keys, **options)


def reserve(jobs: Driver) -> None:
    """Leaves room for "cheap", while "costly" (of task "u") has the gate reserved for a minute."""
    jobs.limit(budget(10), on="queue:default")
    add(jobs, ["first"], 5)
    add(jobs, ["costly"], 10, task="u")
    add(jobs, ["cheap"], 1)
    assert jobs.claim() == ["first"]
    assert jobs.next_at() == START + MINUTE


class CostTests:
    """Tests rules with a `cost`."""

    def test_a_window_counts_costs(self, jobs: Driver) -> None:
        jobs.limit(budget(10 * MILLION))
        for id, cost in {"a": 4 * MILLION, "b": 1, "c": 6 * MILLION - 1, "free": 0}.items():
            add(jobs, [id], cost)
            assert jobs.claim() == [id]
            jobs.clock.advance(10)
        for id, cost, opens in [("d", 4 * MILLION, 60), ("e", 1, 70), ("f", 6 * MILLION, 120)]:
            add(jobs, [id], cost)
            assert jobs.next_at() == START + opens * SECOND
            jobs.clock.now = START + opens * SECOND
            jobs.sweep()
            assert jobs.claim() == [id]

    def test_a_bucket_gives_up_a_token_for_each_unit_of_cost(self, jobs: Driver) -> None:
        jobs.limit(budget(60 * MILLION, burst=10 * MILLION))
        add(jobs, "abcd", 4 * MILLION)
        assert jobs.claim() == ["a", "b"]
        for id, opens in [("c", 2), ("d", 6)]:
            assert jobs.next_at() == START + opens * SECOND
            jobs.clock.now = START + opens * SECOND
            assert jobs.claim() == [id]

    def test_a_raised_max_counts_only_the_costs_in_the_window(self, jobs: Driver) -> None:
        jobs.limit(budget(10))
        for id in "ab":
            jobs.clock.advance(60)
            add(jobs, [id], 10)
            assert jobs.claim() == [id]
        add(jobs, "cd", 5)
        assert jobs.claim() == []
        jobs.put(OVERRIDES, "gate", "15")
        assert jobs.claim() == ["c"]

    @pytest.mark.parametrize(("burst", "most"), [(None, 5), (7, 7)])
    def test_a_cost_that_could_never_fit_is_like_a_missing_key(
        self, jobs: Driver, burst: int | None, most: int
    ) -> None:
        jobs.limit(budget(10, burst=burst))
        jobs.put(OVERRIDES, "gate", "5")
        add(jobs, ["huge"], most + 1)
        add(jobs, ["negative"], -1)
        jobs.add("none")
        add(jobs, ["fits"], most)
        assert jobs.claim() == ["fits"]
        assert {jobs[id].parked_on for id in ("huge", "negative", "none")} == {NEEDS_KEYS}

    @pytest.mark.parametrize("task", ["t", "u"])
    def test_a_reserved_gate_is_shut_even_to_an_urgent_job(self, jobs: Driver, task: str) -> None:
        reserve(jobs)
        add(jobs, ["urgent"], 1, task=task, priority=-1)
        assert jobs.claim() == []
        jobs.clock.advance(60)
        assert jobs.claim() == ["costly"]
        jobs.clock.advance(60)
        assert jobs.claim() == ["urgent", "cheap"]

    @pytest.mark.parametrize("fate", ["cancelled", "deleted", "parked elsewhere", "no worker"])
    def test_a_reservation_ends(self, jobs: Driver, fate: str) -> None:
        reserve(jobs)
        if fate == "cancelled":
            jobs.patch("costly", state="cancelled")
        elif fate == "deleted":
            jobs.delete("costly")
        elif fate == "parked elsewhere":
            jobs.limit(rule(1, "slot"), on="task:v")
            jobs.add("holder", task="v", queue="q")
            assert jobs.claim(tasks=["v"]) == ["holder"]
            jobs.limit(rule(1, "slot"), on="task:u")
        else:
            jobs.clock.now = START + MINUTE + RESERVATION_GRACE - 1
            assert jobs.claim(tasks=["t"]) == []
            jobs.clock.now += 1
        assert jobs.claim(tasks=["t"] if fate == "no worker" else ["t", "u"]) == ["cheap"]

    @pytest.mark.parametrize("burst", [None, 10])
    def test_the_backlogs_of_other_workers_do_not_starve_a_costly_job(self, jobs: Driver, burst: int | None) -> None:
        jobs.limit(budget(10, period=10 * SECOND, burst=burst))
        for queue in "ab":
            add(jobs, numbered(60, queue), 2, queue=queue)
        add(jobs, ["costly"], 10, queue="c")
        for _ in range(30):
            jobs.claim(queues=["a", "b"])
            if jobs.claim(queues=["c"]):
                break
            jobs.clock.advance(1)
        assert jobs["costly"].state == "running"

    def test_a_costly_job_gets_through_two_gates_that_others_keep_busy(self, jobs: Driver) -> None:
        rules = {name: budget(10, name, 10 * SECOND, burst=10) for name in "ab"}
        for name in rules:
            jobs.limit(rules[name], on=f"task:{name}")
            add(jobs, numbered(60, name), 1, [name], task=name, queue=name)
        jobs.limit(rules["a"], rules["b"], on="task:t")
        jobs.limit(rules["b"], rules["a"], on="task:u")
        for task in "tu":
            add(jobs, [task], 10, ["a", "b"], task=task, queue=task)
        started: list[str] = []
        while len(started) < 2 and jobs.now < START + 90 * SECOND:
            jobs.claim(tasks=["a", "b"])
            started += jobs.claim()
            jobs.clock.advance(1)
        assert sorted(started) == ["t", "u"]

    def test_a_key_that_waits_for_its_own_budget_holds_up_no_other(self, jobs: Driver) -> None:
        jobs.limit(budget(100, "all"), budget(10, "own", keyed=True))
        for key in "xy":
            add(jobs, numbered(2, key), 10, ["all", "own"], keys=(("own", key),))
        assert jobs.claim() == ["x0", "y0"]

    def test_priorities_hold_among_the_lanes_at_a_gate(self, jobs: Driver) -> None:
        jobs.limit(budget(10), on="queue:default")
        add(jobs, ["low"], 10, priority=1)
        add(jobs, "abcd", 10, task="u")
        for id in [*"abcd", "low"]:
            assert jobs.claim() == [id]
            jobs.clock.advance(60)

    def test_a_dump_carries_costs(self, jobs: Driver) -> None:
        jobs.limit(budget(10))
        for id, cost in {"a": 1, "b": 5, "c": 4}.items():
            add(jobs, [id], cost)
            assert jobs.claim() == [id]
            jobs.clock.advance(10)
        [rate] = dump(jobs).rates
        assert rate.costs == (1, 5, 4)
        portable(jobs).restore(Contents(rates=[rate._replace(gate="moved")] * 2))
        assert dump(jobs).rates == [rate, rate._replace(gate="moved")]
        jobs.limit(budget(10, "moved"))
        add(jobs, ["d"], 6, ["moved"])
        assert jobs.next_at() == START + 70 * SECOND

    @pytest.mark.parametrize("task", ["t", "u"])
    def test_fair_keys_share_a_budget_by_their_weights(self, jobs: Driver, task: str) -> None:
        jobs.limit(rule(1, "Fair", keyed=True) | {"kind": "fair"}, budget(10), on="queue:default")
        jobs.put(OVERRIDES, "Fair#y", "3")
        add(jobs, numbered(16, "x"), 10, keys=(("Fair", "x"),))
        add(jobs, numbered(16, "y"), 10, keys=(("Fair", "y"),), task=task)
        started = []
        for _ in range(16):
            started += jobs.claim()
            jobs.clock.advance(60)
        assert len(started) == 16
        assert sum(id.startswith("y") for id in started) in (11, 12, 13)

    def test_a_window_forgets_the_starts_that_have_left_it(self, jobs: Driver) -> None:
        jobs.limit(budget(MILLION))
        for id in "abcd":
            add(jobs, [id], 2)
            assert jobs.claim() == [id]
            jobs.clock.advance(40)
        assert dump(jobs).rates[0].starts == [START + 80 * SECOND, START + 120 * SECOND]
