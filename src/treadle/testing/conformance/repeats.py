"""An exchange that is sent again, as after a lost reply."""

from treadle.stores.types import SECOND, ClaimRequest, Outcome
from treadle.testing.conformance.driver import OTHER, TASKS, WORKER, Driver, ids, rule

TWO = [ClaimRequest(TASKS, None, 2)]


class RepeatTests:
    """Tests repeated exchanges."""

    def test_a_repeat_returns_the_same_claims_and_takes_no_more(self, jobs: Driver) -> None:
        jobs.add("a", "c")
        jobs.add("b", priority=-1)
        first = jobs.store.exchange(WORKER, 1, [], TWO)
        before = jobs.listed()
        assert jobs.store.exchange(WORKER, 1, [], TWO).claims == first.claims
        assert ids(first.claims) == ["b", "a"]
        assert jobs.listed() == before
        assert ids(jobs.store.exchange(WORKER, 2, [], TWO).claims) == ["c"]

    def test_a_repeat_returns_only_its_own_claims(self, jobs: Driver) -> None:
        jobs.add(*"abcdef")
        calls = [(WORKER, 1), (OTHER, 1), (WORKER, 2), (WORKER, 2), (OTHER, 1)]
        claimed = ["".join(ids(jobs.store.exchange(holder, number, [], TWO).claims)) for holder, number in calls]
        assert claimed == ["ab", "cd", "ef", "ef", "cd"]

    def test_a_repeat_leaves_out_jobs_that_were_taken_away(self, jobs: Driver) -> None:
        jobs.add("a", "b", "c")
        jobs.store.exchange(WORKER, 1, [], TWO)
        jobs.patch("a", state="ready")
        assert ids(jobs.store.exchange(WORKER, 1, [], TWO).claims) == ["b"]
        jobs.patch("b", state="ready")
        assert jobs.store.exchange(WORKER, 1, [], TWO).claims == []

    def test_a_repeat_of_an_empty_exchange_strands_nothing(self, jobs: Driver) -> None:
        jobs.store.exchange(WORKER, 1, [], TWO)
        jobs.add("a")
        claims = jobs.store.exchange(WORKER, 1, [], TWO).claims + jobs.store.exchange(WORKER, 2, [], TWO).claims
        assert ids(claims) == ["a"]

    def test_a_repeated_outcome_takes_effect_once(self, jobs: Driver) -> None:
        jobs.limit(rule(2))
        jobs.add(*"abcdef")
        jobs.store.exchange(WORKER, 1, [], TWO)
        outcomes = [Outcome("a", "worker:1", "completed"), Outcome("b", "worker:1", "retrying", delay=9 * SECOND)]
        first = jobs.store.exchange(WORKER, 2, outcomes, TWO)
        before = jobs.listed()
        jobs.clock.advance(1)
        again = jobs.store.exchange(WORKER, 2, outcomes, TWO)
        assert again.claims == first.claims
        assert again.overruled.items() <= {("a", "worker:1"): "completed", ("b", "worker:1"): "retrying"}.items()
        assert jobs.listed() == before
        assert (jobs.gate().held, jobs.store.stats().lanes[0].totals[:2]) == (2, (4, 1))

    def test_a_repeated_outcome_does_not_end_the_claim_that_followed_it(self, jobs: Driver) -> None:
        jobs.add("a")
        jobs.store.exchange(WORKER, 1, [], TWO)
        outcomes = [Outcome("a", "worker:1", "ready", refund=True)]
        first = jobs.store.exchange(WORKER, 2, outcomes, TWO)
        assert jobs.store.exchange(WORKER, 2, outcomes, TWO).claims == first.claims
        assert (jobs["a"].state, jobs["a"].token, jobs["a"].attempt) == ("running", "worker:2", 1)

    def test_a_repeat_is_overruled_as_the_first_was(self, jobs: Driver) -> None:
        jobs.add("a")
        jobs.store.exchange(WORKER, 1, [], TWO)
        jobs.patch("a", request="cancel")
        outcomes = [Outcome("a", "worker:1", "completed")]
        for _ in range(2):
            assert jobs.store.exchange(WORKER, 2, outcomes, []).overruled == {("a", "worker:1"): "cancelled"}
