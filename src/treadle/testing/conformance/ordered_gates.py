"""Ordered gates, whose jobs start one at a time in the order that they joined."""

from typing import Any

import pytest

from treadle.stores.types import SECOND, STATES, Change, Dedupe, Gate, OrderedGate, Patch, Retention, State
from treadle.testing.conformance.driver import Driver, new, rule

BLOCKING = (OrderedGate("ordered", skip_failed=False),)
SKIPPING = (OrderedGate("ordered", skip_failed=True),)


def drain(jobs: Driver) -> list[str]:
    """Completes jobs until none can start. Each item is those that started together."""
    rounds = []
    while claimed := jobs.claim():
        rounds.append("".join(sorted(claimed)))
        jobs.exchange([jobs.outcome(id) for id in claimed])
    return rounds


class OrderedGateTests:
    """Tests ordered gates."""

    def test_an_ordered_gate_outranks_priority_task_and_queue(self, jobs: Driver) -> None:
        jobs.store.enqueue(
            [new("a", priority=9, ordered_gates=BLOCKING), new("b", task="u", queue="q", ordered_gates=BLOCKING)]
        )
        jobs.add("c", priority=-9, ordered_gates=BLOCKING)
        jobs.add("x", "y", ordered_gates=(OrderedGate("other", False),))
        assert drain(jobs) == ["ax", "by", "c"]
        assert jobs.gate("ordered") == Gate("ordered", 0, 0, None)

    def test_jobs_behind_the_front_are_parked(self, jobs: Driver) -> None:
        jobs.add("a", "b", "c", ordered_gates=BLOCKING)
        assert jobs.claim() == ["a"]
        assert (jobs["b"].state, jobs["b"].parked_on) == ("ready", "ordered")
        assert jobs.store.gates() == jobs.store.gates(["ordered"]) == [Gate("ordered", 0, 2, "a")]

    @pytest.mark.parametrize(
        "front", [{"delay": SECOND}, {"queue": "paused"}, {"task": "unknown"}, {"needs": ("dependency",)}], ids="-".join
    )
    def test_a_front_that_cannot_start_holds_the_gate(self, jobs: Driver, front: dict[str, Any]) -> None:
        jobs.pause("paused")
        jobs.add_as("running", "dependency")
        jobs.add("a", ordered_gates=BLOCKING, **front)
        jobs.add("b", ordered_gates=BLOCKING)
        assert jobs.claim() == []
        jobs.delete("a")
        assert jobs.claim() == ["b"]

    @pytest.mark.parametrize("ordered_gates", [BLOCKING, SKIPPING], ids=["blocking", "skipping"])
    @pytest.mark.parametrize("by", ["outcome", "patch"])
    @pytest.mark.parametrize("state", [state for state in STATES if state not in ("running", "ready")])
    def test_which_states_leave_an_ordered_gate(
        self, jobs: Driver, state: State, by: str, ordered_gates: tuple[OrderedGate, ...]
    ) -> None:
        jobs.add("a", "b", ordered_gates=ordered_gates)
        assert jobs.claim() == ["a"]
        if by == "outcome":
            jobs.settle("a", state, delay=SECOND)
        else:
            jobs.patch("a", state=state, run_at=jobs.now + SECOND)
        left = state in ("completed", "cancelled") or (state == "failed" and ordered_gates is SKIPPING)
        assert jobs.gate("ordered").first == ("b" if left else "a")
        assert jobs.claim() == (["b"] if left else [])

    @pytest.mark.parametrize(
        ("state", "ordered_gates", "order"),
        [
            ("failed", BLOCKING, "abcd"),
            ("failed", SKIPPING, "bcad"),
            ("cancelled", BLOCKING, "bcad"),
            ("completed", BLOCKING, "bcad"),
        ],
    )
    def test_a_revived_job_goes_last_if_it_left(
        self, jobs: Driver, state: State, ordered_gates: tuple[OrderedGate, ...], order: str
    ) -> None:
        jobs.add("a", "b", "c", ordered_gates=ordered_gates)
        jobs.claim()
        jobs.settle("a", state)
        jobs.patch("a", state="ready")
        jobs.add("d", ordered_gates=ordered_gates)
        assert drain(jobs) == list(order)

    def test_jobs_join_in_the_order_of_a_change(self, jobs: Driver) -> None:
        jobs.add("a", "b", "c", ordered_gates=BLOCKING)
        jobs.store.apply(Change([Patch(id, jobs[id].version, {"state": "cancelled"}) for id in "abc"]))
        revivals = [Patch(id, jobs[id].version, {"state": "ready"}) for id in "cab"]
        jobs.store.apply(Change(revivals, jobs=[new("d", ordered_gates=BLOCKING)]))
        assert drain(jobs) == list("cabd")

    @pytest.mark.parametrize("how", ["cancelled", "pruned"])
    def test_a_failed_job_holds_the_gate_until_it_goes(self, jobs: Driver, how: str) -> None:
        jobs.add_as("failed", "a", ordered_gates=BLOCKING, keep=Retention(failed=0))
        jobs.add("b", ordered_gates=BLOCKING)
        assert jobs.claim() == []
        if how == "cancelled":
            jobs.patch("a", state="cancelled")
        else:
            jobs.clock.advance(62)
            jobs.sweep()
        assert jobs.claim() == ["b"]

    def test_leaving_from_the_middle_starts_nothing(self, jobs: Driver) -> None:
        jobs.add(*"abcd", ordered_gates=BLOCKING)
        jobs.claim()
        jobs.patch("b", state="cancelled")
        assert jobs.claim() == []
        jobs.settle("a")
        jobs.patch("c", state="cancelled")
        assert jobs.claim() == ["d"]

    def test_a_job_starts_at_the_front_of_all_its_ordered_gates(self, jobs: Driver) -> None:
        ordered_gates = {"a": "x", "b": "y", "c": "y", "d": "xy", "e": "x", "f": "y"}
        jobs.store.enqueue(
            [
                new(id, ordered_gates=tuple(OrderedGate(gate, False) for gate in ordered_gates[id]))
                for id in ordered_gates
            ]
        )
        assert drain(jobs) == ["ab", "c", "d", "ef"]

    def test_a_job_behind_in_an_ordered_gate_takes_no_permit(self, jobs: Driver) -> None:
        jobs.limit(rule(1))
        jobs.add("a", priority=1, ordered_gates=BLOCKING)
        jobs.add("b", priority=-1, ordered_gates=BLOCKING)
        jobs.add("x")
        assert drain(jobs) == ["x", "a", "b"]

    def test_an_absorbed_job_does_not_join(self, jobs: Driver) -> None:
        jobs.add("a", "absorbed", ordered_gates=BLOCKING, dedupe=Dedupe("key", "started"))
        jobs.add("b", "a", "c", ordered_gates=BLOCKING, custom_id=True)
        assert drain(jobs) == ["a", "b", "c"]

    def test_a_renamed_job_keeps_its_place(self, jobs: Driver) -> None:
        old = (OrderedGate("old", False),)
        for id, gates in zip("abcde", (old, BLOCKING, old, BLOCKING, old), strict=True):
            jobs.add(id, ordered_gates=gates)
        for id in "eac":
            jobs.patch(id, ordered_gates=BLOCKING)
        assert jobs["a"].ordered_gates == BLOCKING
        assert jobs.gate("old") == Gate("old", 0, 0, None)
        assert drain(jobs) == list("abcde")

    def test_renaming_unparks_the_job_and_the_new_front_of_its_old_gate(self, jobs: Driver) -> None:
        new_gates = (OrderedGate("new", False),)
        jobs.add(*"abcd", ordered_gates=BLOCKING)
        assert jobs.claim() == ["a"]
        jobs.patch("c", ordered_gates=new_gates)
        assert (jobs["c"].parked_on, jobs.gate("ordered")) == (None, Gate("ordered", 0, 2, "a"))
        jobs.patch("a", ordered_gates=new_gates)
        assert jobs.claim() == ["b"]
        jobs.settle("a")
        assert jobs.claim() == ["c"]

    def test_a_patch_keeps_some_ordered_gates_and_replaces_others(self, jobs: Driver) -> None:
        jobs.add("a", ordered_gates=tuple(OrderedGate(gate, False) for gate in "xyz"))
        for gate in "pqxyz":
            jobs.add(gate, ordered_gates=(OrderedGate(gate, False),))
        jobs.patch("a", ordered_gates=tuple(OrderedGate(gate, False) for gate in "pyq"))
        assert drain(jobs) == ["axz", "pqy"]

    @pytest.mark.parametrize(
        ("state", "skip_failed", "order"), [("failed", False, "ab"), ("failed", True, "ba"), ("completed", False, "ba")]
    )
    def test_renaming_puts_no_job_back_that_left(
        self, jobs: Driver, state: State, skip_failed: bool, order: str
    ) -> None:
        jobs.add_as(state, "a", ordered_gates=(OrderedGate("old", skip_failed),))
        jobs.add("b", ordered_gates=BLOCKING)
        jobs.patch("a", ordered_gates=(OrderedGate("ordered", skip_failed),))
        assert jobs.gate("ordered").first == order[0]
        jobs.patch("a", state="ready")
        assert drain(jobs) == list(order)

    def test_jobs_join_a_new_gate_by_seq(self, jobs: Driver) -> None:
        jobs.add(*"abc")
        jobs.add("d", ordered_gates=BLOCKING)
        for id in "cab":
            jobs.patch(id, ordered_gates=BLOCKING)
        jobs.patch("b", ordered_gates=())
        assert drain(jobs) == ["ab", "c", "d"]

    @pytest.mark.parametrize("state", ["running", "retrying"])
    def test_a_job_joins_behind_one_that_has_started(self, jobs: Driver, state: State) -> None:
        jobs.add("a", priority=1)
        jobs.add("b", ordered_gates=BLOCKING)
        assert jobs.claim(1) == ["b"]
        if state == "retrying":
            jobs.settle("b", state, delay=SECOND)
        jobs.patch("a", ordered_gates=BLOCKING)
        assert (jobs.claim(), jobs.gate("ordered").first) == ([], "b")
        jobs.patch("b", state="cancelled")
        assert jobs.claim() == ["a"]

    def test_running_jobs_join_ahead_of_those_yet_to_start(self, jobs: Driver) -> None:
        jobs.add("a", priority=1)
        jobs.add("b", "c")
        assert jobs.claim(2) == ["b", "c"]
        for id in "abc":
            jobs.patch(id, ordered_gates=BLOCKING)
        jobs.settle("b")
        assert jobs.claim() == []
        jobs.settle("c")
        assert jobs.claim() == ["a"]

    def test_a_revived_job_has_one_place_in_its_old_gate_and_its_new(self, jobs: Driver) -> None:
        jobs.add("a", "b", ordered_gates=BLOCKING)
        assert jobs.claim() == ["a"]
        jobs.settle("a")
        jobs.patch("a", state="ready")
        for id in "ab":
            jobs.patch(id, ordered_gates=(*BLOCKING, OrderedGate("new", False)))
        assert drain(jobs) == ["b", "a"]
