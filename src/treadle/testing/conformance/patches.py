"""`apply`: patches to jobs, named records, and new jobs, all or none."""

import pytest

from treadle.model.errors import JobIdTaken, JobNotFound, QueueFull
from treadle.stores.types import (
    FINISHED,
    SECOND,
    STATES,
    Change,
    Dedupe,
    Enqueued,
    Expect,
    Fields,
    NewJob,
    Patch,
    Progress,
    Put,
    State,
    job_scope,
)
from treadle.testing.conformance.driver import WORKER, Driver, ids, new
from treadle.testing.conformance.outcomes import ENDINGS


class PatchTests:
    """Tests `apply` and records."""

    def test_a_change_lands_only_while_its_jobs_are_held(self, jobs: Driver) -> None:
        jobs.add_as("running", "a")
        jobs.add_as("running", "b")
        held, version = {id: jobs.tokens[id] for id in "ab"}, jobs["a"].version

        def lands(held: dict[str, str], name: str) -> bool:
            made = jobs.store.apply(Change(puts=[Put(job_scope("a"), name, "value")], held=held))
            assert jobs.store.lookup([(job_scope("a"), name)]) == [None if made is None else "value"]
            return made is not None

        assert lands(held, "both")
        assert jobs["a"].version == version
        assert not lands(held | {"b": "another token"}, "wrong")
        assert not lands(held | {"gone": held["a"]}, "gone")
        jobs.patch("a", request="cancel")
        assert lands(held, "asked to stop")
        jobs.settle("b", "ready")
        assert not lands(held, "handed back")
        assert jobs.claim() == ["b"]
        assert not lands(held, "claimed again")

    def test_a_second_claim_has_a_version_above_two(self, jobs: Driver) -> None:
        jobs.add_as("running", "a")
        jobs.settle("a", "ready", refund=True)
        jobs.claim()
        assert jobs["a"].version > 2

    @pytest.mark.parametrize(
        "fields",
        [
            {"queue": "q"},
            {"run_at": 2_000_000_000_000_001},
            {"attempt": 0},
            {"args": "new", "spec": ""},
            {"errors": "new"},
            {"errors": None, "result": None, "progress": None},
            {"has_followup": True},
            {"needs_followup": True},
        ],
        ids="-".join,
    )
    def test_a_patch_sets_its_fields_and_no_others(self, jobs: Driver, fields: Fields) -> None:
        jobs.add_as("running", "a")
        jobs.store.heartbeat(WORKER, [Progress("a", jobs.tokens["a"], "progress")])
        jobs.settle("a", result="result", errors="errors")
        before = jobs["a"]
        jobs.clock.advance(1)
        jobs.patch("a", **fields)
        job = jobs["a"]
        assert job.version > before.version
        assert job._asdict() == {**before._asdict(), **fields, "version": job.version}

    @pytest.mark.parametrize("old", STATES)
    def test_a_patch_moves_a_job_between_any_states(self, jobs: Driver, old: State) -> None:
        for state in ENDINGS:
            if state == old:
                continue
            jobs.add_as(old, state)
            jobs.clock.advance(1)
            jobs.patch(state, state=state, run_at=jobs.now + (state != "ready"))
            job = jobs[state]
            assert (job.state, job.holder, job.finished_at) == (state, None, jobs.now if state in FINISHED else None)
            assert old != "running" or job.token is None
            assert jobs.counts() == {state: 1}
            assert jobs.store.heartbeat(WORKER) == []
            assert jobs.claim() == ([state] if state == "ready" else [])
            jobs.delete(state)

    @pytest.mark.parametrize("state", STATES)
    def test_a_deleted_job_is_gone_with_its_records(self, jobs: Driver, state: State) -> None:
        jobs.add_as(state, "a", has_followup=True)
        jobs.put(job_scope("a"), "step", "1")
        jobs.put(job_scope("ab"), "step", "2")
        jobs.delete("a")
        jobs.clock.advance(7200)
        assert (jobs.listed(), jobs.counts(), jobs.next_at()) == ([], {}, None)
        assert jobs.sweep()[1:4] == ([], [], [])
        assert jobs.store.lookup([(job_scope("a"), "step"), (job_scope("ab"), "step")]) == [None, "2"]

    def test_a_patch_moves_a_ready_job_to_another_queue(self, jobs: Driver) -> None:
        jobs.add("a")
        jobs.patch("a", queue="q")
        assert {lane.queue: sum(lane.counts.values()) for lane in jobs.store.stats().lanes} == {"default": 0, "q": 1}
        assert jobs.claim(queues=["default"]) == []
        assert jobs.claim(queues=["q"]) == ["a"]

    def test_a_patch_moves_the_time_that_a_job_falls_due(self, jobs: Driver) -> None:
        jobs.add("a", delay=SECOND)
        jobs.patch("a", run_at=jobs.now + 5 * SECOND)
        jobs.clock.advance(4)
        assert jobs.next_at() == jobs.now + SECOND
        jobs.patch("a", run_at=jobs.now)
        assert jobs.claim() == ["a"]

    def test_finishing_by_a_patch_calls_for_followup_unless_it_says_not_to(self, jobs: Driver) -> None:
        jobs.add("a", "b", has_followup=True, expires=SECOND)
        jobs.add("c")
        jobs.patch("a", state="failed")
        jobs.patch("b", needs_followup=False, state="failed")
        jobs.patch("c", state="failed", has_followup=True)
        assert [(jobs[id].needs_followup, jobs[id].expires_at) for id in "abc"] == [
            (True, None),
            (False, None),
            (True, None),
        ]
        jobs.patch("b", state="cancelled")
        assert jobs["b"].needs_followup

    def test_an_empty_patch_only_checks_the_version(self, jobs: Driver) -> None:
        jobs.add("a")
        before = jobs["a"]
        assert jobs.store.apply(Change()) == []
        assert jobs.store.apply(Change([Patch("a", before.version, {})])) == []
        assert jobs["a"] == before

    @pytest.mark.parametrize("flaw", ["stale", "stale check", "stale delete", "gone", "record"])
    def test_a_change_that_fails_a_check_writes_nothing(self, jobs: Driver, flaw: str) -> None:
        jobs.add("a", "b")
        stale = jobs["b"].version
        jobs.patch("b", args="changed")
        before = jobs.listed()
        change = Change([Patch("a", jobs["a"].version, {"state": "cancelled"})], [Put("s", "n", "v")], [new("c")])
        flaws = {
            "stale": Patch("b", stale, {"attempt": 1}),
            "stale check": Patch("b", stale, {}),
            "stale delete": Patch("b", stale, None),
            "gone": Patch("missing", stale, None),
        }
        if flaw in flaws:
            change.patches.append(flaws[flaw])
        else:
            change.puts.append(Put("s", "absent", "v", expect="there"))
        assert jobs.store.apply(change) is None
        assert (jobs.listed(), jobs.store.records("s"), jobs.counts()) == (before, {}, {"ready": 2})

    @pytest.mark.parametrize(
        ("job", "error"),
        [
            (new("b", task="u", custom_id=True), JobIdTaken),
            (new("c", max_size=1), QueueFull),
            (new("c", needs=("a",)), JobNotFound),
        ],
    )
    def test_a_change_whose_job_is_refused_writes_nothing(
        self, jobs: Driver, job: NewJob, error: type[Exception]
    ) -> None:
        jobs.add("a", "b")
        before = jobs.listed()
        with pytest.raises(error):
            jobs.store.apply(Change([Patch("a", jobs["a"].version, None)], [Put("s", "n", "v")], [job]))
        assert (jobs.listed(), jobs.store.records("s")) == (before, {})

    def test_patches_land_before_new_jobs(self, jobs: Driver) -> None:
        key = Dedupe("key", "finished")
        jobs.add("a", dedupe=key)
        batch = [new("b", dedupe=key, max_size=1), new("c", dedupe=key)]
        change = Change([Patch("a", jobs["a"].version, {"state": "cancelled"})], [Put("s", "n", "v")], batch)
        assert jobs.store.apply(change) == [Enqueued("b", True), Enqueued("b", False)]
        assert (ids(jobs.listed()), jobs.store.records("s")) == (["b", "a"], {"n": "v"})

    @pytest.mark.parametrize("value", [None, "", "new"])
    @pytest.mark.parametrize("old", [None, "", "old"])
    def test_a_put_lands_only_on_what_it_expects(self, jobs: Driver, old: str | None, value: str | None) -> None:
        for expect in (Expect.ANYTHING, None, "", "old", "anything"):
            jobs.put("s", "n", old)
            lands = expect is Expect.ANYTHING or expect == old
            assert jobs.store.apply(Change(puts=[Put("s", "n", value, expect)])) == ([] if lands else None)
            assert jobs.store.lookup([("s", "n")]) == [value if lands else old]

    def test_lookup_answers_in_the_order_asked(self, jobs: Driver) -> None:
        jobs.store.apply(Change(puts=[Put("a", "b:c", "1"), Put("a:b", "c", "2")]))
        assert jobs.store.lookup([("a:b", "c"), ("a", "c"), ("a", "b:c"), ("a:b", "c")]) == ["2", None, "1", "2"]
        assert jobs.store.lookup([]) == []

    def test_records_come_in_code_point_order(self, jobs: Driver) -> None:
        names = ["B", "a", "a b", "a%", "a%b", "a_", "ab", "aé", "a\uffee", "a🧵", "a\U0010ffff", "a\U0010ffffz", "b"]
        jobs.store.apply(Change(puts=[Put("s2", "a", "x"), *(Put("s", name, name * 2) for name in reversed(names))]))
        for prefix in ("", "a", "A", "a%", "a_", "a\U0010ffff", "c"):
            for after in ("", "a", "a%", "ac", "a\uffee", "z"):
                expected = [(name, name * 2) for name in names if name.startswith(prefix) and name > after]
                assert list(jobs.store.records("s", prefix, after).items()) == expected
                assert list(jobs.store.records("s", prefix, after, 2).items()) == expected[:2]
