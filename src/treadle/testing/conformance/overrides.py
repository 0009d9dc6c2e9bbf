"""What is set at run time for a gate: its max, and its pause."""

import pytest

from treadle.stores.types import GATE_PAUSES, OVERRIDES, SECOND, UNTIL_RESUMED, LimitRule, OrderedGate
from treadle.testing.conformance.driver import START, Driver, numbered, rule

MINUTE = 60 * SECOND


def add_for(jobs: Driver, key: str, count: int) -> None:
    jobs.add(*numbered(count, key), keys=(("gate", key),))


class OverrideTests:
    """Tests OVERRIDES and GATE_PAUSES records."""

    @pytest.mark.parametrize("period", [None, MINUTE])
    def test_a_gates_override_goes_before_its_rules(self, jobs: Driver, period: int | None) -> None:
        jobs.limit(rule(1, keyed=True, period=period))
        add_for(jobs, "x", 5)
        add_for(jobs, "y", 5)
        assert jobs.claim() == ["x0", "y0"]
        for name, value, started in [
            ("gate#x", "2", ["x1"]),
            ("gate", "3", ["y1", "y2"]),
            ("gate#x", None, ["x2"]),
            ("gate#y", "no number", []),
            ("gate", None, []),
        ]:
            jobs.put(OVERRIDES, name, value)
            assert jobs.claim() == started

    def test_a_lowered_max_holds_while_more_permits_are_out(self, jobs: Driver) -> None:
        jobs.limit(rule(2))
        jobs.add(*"abcd")
        jobs.claim()
        jobs.put(OVERRIDES, "gate", "1")
        jobs.settle("a")
        assert jobs.claim() == []
        jobs.settle("b")
        assert jobs.claim() == ["c"]

    def test_a_window_remembers_the_starts_of_a_higher_max(self, jobs: Driver) -> None:
        jobs.limit(rule(1, period=MINUTE))
        jobs.put(OVERRIDES, "gate", "3")
        for id in "abc":
            jobs.add_as("completed", id)
            jobs.clock.advance(10)
        jobs.add("d")
        for most, opens in [(None, 80), ("2", 70), ("3", 60)]:
            jobs.put(OVERRIDES, "gate", most)
            assert jobs.next_at() == START + opens * SECOND

    @pytest.mark.parametrize("by", ["gate#x", "gate", "declaration"])
    @pytest.mark.parametrize(("most", "wait", "gained"), [(1, 120, 2), (60, 1, 1)])
    def test_a_bucket_keeps_its_tokens_when_its_pace_changes(
        self, jobs: Driver, by: str, most: int, wait: int, gained: int
    ) -> None:
        jobs.limit(rule(6, keyed=True, period=MINUTE, burst=4))
        add_for(jobs, "x", 4)
        assert len(jobs.claim()) == 4
        jobs.clock.advance(10)  # which gains one token
        if by == "declaration":
            jobs.limit(rule(most, keyed=True, period=MINUTE, burst=4))
        else:
            jobs.put(OVERRIDES, by, str(most))
        jobs.clock.advance(wait)
        jobs.sweep()
        jobs.add(*"abcd", keys=(("gate", "x"),))
        assert len(jobs.claim()) == 1 + gained
        assert jobs.next_at() == jobs.now + MINUTE // most

    @pytest.mark.parametrize("limit", [rule(9, keyed=True), rule(1, keyed=True) | {"kind": "fair"}])
    def test_either_pause_shuts_a_gate(self, jobs: Driver, limit: LimitRule) -> None:
        jobs.limit(limit, on="queue:default")
        jobs.put(GATE_PAUSES, "gate", str(START + SECOND))
        jobs.put(GATE_PAUSES, "gate#x", str(UNTIL_RESUMED))
        add_for(jobs, "x", 2)
        add_for(jobs, "y", 2)
        assert jobs.next_at() == START + SECOND
        jobs.clock.advance(1)
        assert jobs.claim() == ["y0", "y1"]
        assert jobs.gate("gate#y").held == (0 if "kind" in limit else 2)
        assert jobs.next_at() is None
        jobs.put(GATE_PAUSES, "gate", str(UNTIL_RESUMED))
        jobs.put(GATE_PAUSES, "gate#x", None)
        assert jobs.next_at() is None
        jobs.put(GATE_PAUSES, "gate", None)
        assert jobs.claim() == ["x0", "x1"]

    @pytest.mark.parametrize("until", [START + SECOND, UNTIL_RESUMED])
    def test_the_end_of_a_pause_wakes_the_front_of_an_ordered_gate(self, jobs: Driver, until: int) -> None:
        jobs.limit(rule(1, keyed=True) | {"kind": "ordered"})
        jobs.put(GATE_PAUSES, "gate#x", str(until))
        for id, priority in [("a", 0), ("b", -1)]:
            jobs.add(id, priority=priority, keys=(("gate", "x"),), ordered_gates=(OrderedGate("gate#x", False),))
        assert jobs.claim() == []
        jobs.clock.advance(1)
        if until == UNTIL_RESUMED:
            jobs.put(GATE_PAUSES, "gate#x", None)
        assert jobs.claim() == ["a"]
        jobs.settle("a")
        assert jobs.claim() == ["b"]
