"""Settling attempts, and the requests that overrule an outcome."""

import pytest

from treadle.stores.types import FINISHED, SECOND, STATES, ClaimRequest, OrderedGate, Outcome, State, StopRequest
from treadle.testing.conformance.driver import OTHER, START, TASKS, Driver, ids

ENDINGS = [state for state in STATES if state != "running"]


class OutcomeTests:
    """Tests settling outcomes."""

    @pytest.mark.parametrize("plain", [True, False])  # a store may settle plain jobs by a quicker path
    @pytest.mark.parametrize("state", ENDINGS)
    def test_an_outcome_ends_the_run(self, jobs: Driver, state: State, plain: bool) -> None:
        jobs.add_as("running", "a", ordered_gates=() if plain else (OrderedGate("ordered", False),))
        before = jobs["a"]
        jobs.clock.advance(2)
        result = "result" if state == "completed" else None
        jobs.settle("a", state, result=result, errors="errors", delay=7)
        job = jobs["a"]
        assert job.version > before.version
        assert job._replace(version=before.version) == before._replace(
            state=state,
            holder=None,
            result=result,
            errors="errors",
            run_at=jobs.now + 7 if state in ("scheduled", "retrying") else START,
            finished_at=jobs.now if state in FINISHED else None,
            needs_followup=state == "waiting",
        )

    def test_errors_stay_until_an_outcome_replaces_them(self, jobs: Driver) -> None:
        jobs.add_as("running", "a")
        jobs.settle("a", "retrying", errors="first")
        jobs.clock.advance(1)
        [claim] = jobs.fill(ClaimRequest(TASKS, None, 1)).claims
        assert (claim.attempt, claim.errors, claim.run_at) == (2, "first", START)
        jobs.settle("a")
        assert (jobs["a"].errors, jobs["a"].started_at) == ("first", jobs.now)

    @pytest.mark.parametrize("state", ["ready", "scheduled", "waiting"])
    def test_a_refund_gives_the_attempt_back(self, jobs: Driver, state: State) -> None:
        jobs.add_as("running", "a")
        jobs.settle("a", state, refund=True)
        assert jobs["a"].attempt == 0

    def test_an_exchange_settles_then_promotes_then_claims(self, jobs: Driver) -> None:
        jobs.add_as("running", "a")
        reply = jobs.exchange([jobs.outcome("a", "retrying")], [ClaimRequest(TASKS, None, 1)])
        assert [(claim.id, claim.attempt) for claim in reply.claims] == [("a", 2)]

    def test_each_outcome_of_a_batch_lands_by_itself(self, jobs: Driver) -> None:
        jobs.add(*"abcde")
        jobs.claim()
        outcomes = [
            jobs.outcome("a", result="1"),
            Outcome("b", "worker:999", "completed"),
            jobs.outcome("c", "retrying", delay=SECOND),
            Outcome("missing", jobs.tokens["a"], "completed"),
            jobs.outcome("d", result="2"),
            jobs.outcome("e", "failed"),
        ]
        assert jobs.exchange(outcomes).overruled == {("b", "worker:999"): None, ("missing", jobs.tokens["a"]): None}
        assert [jobs[id].state for id in "abcde"] == ["completed", "running", "retrying", "completed", "failed"]
        assert [jobs[id].result for id in "abcde"] == ["1", None, None, "2", None]

    @pytest.mark.parametrize("then", ["ready", "running", "completed"])
    def test_an_outcome_is_refused_once_the_job_was_taken_away(self, jobs: Driver, then: State) -> None:
        jobs.add_as("running", "a")
        late = jobs.outcome("a", result="late")
        jobs.patch("a", state="ready")
        if then != "ready":
            assert jobs.claim(holder=OTHER) == ["a"]
        if then == "completed":
            jobs.settle("a")
        before = jobs["a"]
        assert jobs.exchange([late]).overruled == {("a", late.token): None}
        assert jobs["a"] == before

    @pytest.mark.parametrize("order", [1, -1])
    def test_a_stale_outcome_does_not_overrule_a_later_claim_of_its_job(self, jobs: Driver, order: int) -> None:
        jobs.add_as("running", "a")
        stale = jobs.outcome("a", result="stale")
        jobs.patch("a", state="ready")
        assert jobs.claim() == ["a"]
        reply = jobs.exchange([stale, jobs.outcome("a", result="fresh")][::order])
        assert (reply.overruled, jobs["a"].result) == ({("a", stale.token): None}, "fresh")

    def test_the_first_outcome_under_a_token_stands(self, jobs: Driver) -> None:
        jobs.add_as("completed", "a")
        before = jobs["a"]
        late = jobs.outcome("a", "failed", errors="late")
        assert jobs.exchange([late]).overruled == {("a", late.token): "completed"}
        assert jobs["a"] == before

    @pytest.mark.parametrize("state", ["completed", "retrying", "waiting"])
    @pytest.mark.parametrize(("asked", "end"), [("cancel", "cancelled"), ("fail", "failed"), ("remove", "cancelled")])
    def test_a_request_overrules_the_outcome(self, jobs: Driver, state: State, asked: StopRequest, end: State) -> None:
        jobs.add_as("running", "a")
        jobs.patch("a", request=asked, errors="kept")
        assert jobs["a"].state == "running"
        reply = jobs.exchange([jobs.outcome("a", state, result="result", errors="errors", delay=5, refund=True)])
        job, removed = jobs["a"], asked == "remove"
        assert (reply.overruled, reply.needs_followup) == ({("a", jobs.tokens["a"]): end}, removed)
        assert (job.state, job.result, job.errors, job.attempt, job.run_at) == (end, None, "kept", 1, START)
        assert (job.request, job.needs_followup, job.finished_at) == (asked if removed else None, removed, START)

    def test_a_request_can_be_withdrawn(self, jobs: Driver) -> None:
        jobs.add_as("running", "a")
        jobs.patch("a", request="cancel")
        jobs.patch("a", request=None)
        jobs.settle("a")
        assert jobs["a"].state == "completed"

    @pytest.mark.parametrize("state", ENDINGS)
    def test_finishing_calls_for_followup_if_the_job_has_one(self, jobs: Driver, state: State) -> None:
        jobs.add_as("running", "a", has_followup=True)
        flagged = state in FINISHED or state == "waiting"
        assert jobs.exchange([jobs.outcome("a", state)]).needs_followup is flagged
        assert ids(jobs.sweep().needs_followup) == (["a"] if flagged else [])
