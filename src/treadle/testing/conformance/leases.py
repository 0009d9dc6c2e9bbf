"""Leases, heartbeats, progress, and the list of workers."""

from treadle.stores.types import SECOND, Change, HeldJob, LeaseOwner, Patch, Progress, WorkerRecord
from treadle.testing.conformance.driver import OTHER, START, WORKER, Driver, ids


class LeaseTests:
    """Tests leases and heartbeats."""

    def test_jobs_are_lost_when_their_owners_lease_runs_out(self, jobs: Driver) -> None:
        jobs.add("a", "b", "c", "done")
        jobs.claim(1, holder=LeaseOwner("patient", 60 * SECOND))
        jobs.claim()
        jobs.settle("done")
        jobs.clock.now += WORKER.lease - 1
        assert jobs.sweep().lost == []
        jobs.clock.now += 2
        assert sorted(ids(jobs.sweep().lost)) == ["b", "c"]
        assert jobs.store.sweep(100, recover=False).lost == []

    def test_a_lost_job_runs_on_until_it_is_patched(self, jobs: Driver) -> None:
        jobs.add_as("running", "a")
        jobs.clock.advance(86_400)
        assert ids(jobs.sweep().lost) == ids(jobs.sweep().lost) == ["a"]
        assert jobs.claim(holder=OTHER) == []
        jobs.settle("a")
        assert jobs.sweep().lost == []

    def test_a_heartbeat_sets_the_lease_from_now(self, jobs: Driver) -> None:
        jobs.add_as("running", "a")
        jobs.clock.advance(40)
        jobs.store.heartbeat(WORKER)
        jobs.clock.advance(20)
        assert jobs.sweep().lost == []
        jobs.store.heartbeat(WORKER._replace(lease=SECOND))
        jobs.clock.advance(2)
        assert ids(jobs.sweep().lost) == ["a"]

    def test_a_claim_renews_the_lease_on_every_job(self, jobs: Driver) -> None:
        jobs.add_as("running", "a")
        jobs.clock.advance(20)
        jobs.add_as("running", "b")
        jobs.clock.advance(20)
        assert jobs.sweep().lost == []

    def test_a_lease_of_zero_leaves_at_once(self, jobs: Driver) -> None:
        jobs.add_as("running", "a")
        assert jobs.store.heartbeat(LeaseOwner("worker", 0, "about")) == [HeldJob("a", jobs.tokens["a"], None)]
        assert ids(jobs.sweep().lost) == ["a"]
        assert jobs.store.workers() == []

    def test_a_heartbeat_returns_every_job_of_its_holder(self, jobs: Driver) -> None:
        assert jobs.store.heartbeat(WORKER) == []
        jobs.add_as("completed", "done")
        jobs.add_as("running", "a")
        jobs.add_as("running", "b")
        jobs.add("others")
        jobs.claim(holder=OTHER)
        jobs.patch("b", request="fail")
        held = [HeldJob("a", jobs.tokens["a"], None), HeldJob("b", jobs.tokens["b"], "fail")]
        assert sorted(jobs.store.heartbeat(WORKER)) == held

    def test_progress_belongs_to_one_attempt(self, jobs: Driver) -> None:
        jobs.add_as("running", "a")
        before, token = jobs["a"], jobs.tokens["a"]
        jobs.store.heartbeat(WORKER, [Progress("missing", token, "x"), Progress("a", token, "half")])
        assert jobs["a"] == before._replace(progress="half")
        jobs.settle("a", "ready")
        jobs.store.heartbeat(WORKER, [Progress("a", token, "after the outcome")])
        assert jobs["a"].progress == "half"
        jobs.claim()
        jobs.store.heartbeat(WORKER, [Progress("a", token, "after the next claim")])
        assert jobs["a"].progress is None

    def test_progress_outlasts_a_wait_and_not_a_retry(self, jobs: Driver) -> None:
        jobs.add_as("running", "a")
        jobs.store.heartbeat(WORKER, [Progress("a", jobs.tokens["a"], "half")])
        jobs.settle("a", "scheduled")
        assert (jobs.claim(), jobs["a"].progress) == (["a"], "half")
        jobs.settle("a", "waiting")
        jobs.store.apply(Change(patches=[Patch("a", jobs["a"].version, {"state": "ready"})]))
        assert (jobs.claim(), jobs["a"].progress) == (["a"], "half")
        jobs.store.heartbeat(WORKER, [Progress("a", jobs.tokens["a"], "most")])
        assert jobs["a"].progress == "most"
        jobs.settle("a", "retrying")
        assert (jobs.claim(), jobs.store.get(["a"])["a"].progress) == (["a"], None)

    def test_a_report_that_its_completion_overtook_is_written(self, jobs: Driver) -> None:
        jobs.add_as("running", "a")
        jobs.settle("a", "completed")
        before = jobs["a"]
        jobs.store.heartbeat(WORKER, [Progress("a", jobs.tokens["a"], "all"), Progress("a", "other:1", "stale")])
        assert jobs["a"] == before._replace(progress="all")

    def test_a_job_handed_over_follows_its_new_owners_lease(self, jobs: Driver) -> None:
        heir = LeaseOwner("heir", 100 * SECOND)
        jobs.add_as("running", "a")
        jobs.store.heartbeat(heir)
        jobs.patch("a", holder="heir")
        assert jobs.store.heartbeat(WORKER) == []
        assert jobs.store.heartbeat(heir) == [HeldJob("a", jobs.tokens["a"], None)]
        jobs.clock.advance(99)
        assert jobs.sweep().lost == []
        jobs.clock.advance(2)
        assert ids(jobs.sweep().lost) == ["a"]
        assert jobs.exchange([jobs.outcome("a")], holder=heir).overruled == {}

    def test_workers_are_the_live_owners_with_an_about(self, jobs: Driver) -> None:
        jobs.add("a", "b", "c", "d")
        jobs.store.heartbeat(busy := LeaseOwner("busy", 10 * SECOND, "one"))
        jobs.claim(3, holder=busy._replace(about="only a heartbeat writes this"))
        jobs.claim(holder=OTHER)
        jobs.settle("a")
        jobs.clock.advance(5)
        jobs.store.heartbeat(LeaseOwner("idle", 10 * SECOND, "two"))
        idle = WorkerRecord("idle", "two", 0, jobs.now)
        assert sorted(jobs.store.workers()) == [WorkerRecord("busy", "one", 2, START), idle]
        jobs.clock.advance(6)
        assert jobs.store.workers() == [idle]
        jobs.sweep()
        jobs.store.heartbeat(LeaseOwner("idle", 10 * SECOND, "three"))
        assert jobs.store.workers() == [WorkerRecord("idle", "three", 0, jobs.now)]
