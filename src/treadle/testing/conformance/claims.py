"""Claiming: what a claim writes, its order, and how queues share a request."""

from collections import Counter
from typing import Any

import pytest

from treadle.stores.types import SECOND, STATES, Claim, ClaimRequest, Dedupe, OrderedGate, State
from treadle.testing.conformance.driver import OTHER, START, TASKS, Driver, ids, new, numbered, rule


def shares(claimed: list[str]) -> dict[str, int]:
    return dict(Counter(id[0] for id in claimed))


def fill(jobs: Driver, **sizes: int) -> None:
    for queue, size in sizes.items():
        jobs.add(*numbered(size, queue), queue=queue)


class ClaimTests:
    """Tests claims."""

    def test_a_claim_starts_the_job(self, jobs: Driver) -> None:
        jobs.add("a", args="args", spec="spec", queue="q", delay=5, expires=60 * SECOND)
        before = jobs["a"]
        jobs.clock.advance(1)
        reply = jobs.store.exchange(OTHER, 1, [], [ClaimRequest(["t"], ["q"], 1)])
        assert reply.claims == [Claim("a", "other:1", "t", "q", "args", "spec", 1, None, START, START + 5)]
        assert (reply.now, reply.overruled, reply.needs_followup) == (jobs.now, {}, False)
        job = jobs["a"]
        assert job.version > before.version
        assert job._replace(version=before.version) == before._replace(
            state="running", attempt=1, started_at=jobs.now, expires_at=None, holder="other", token="other:1"
        )

    @pytest.mark.parametrize("state", STATES)
    def test_only_a_ready_job_is_claimed(self, jobs: Driver, state: State) -> None:
        jobs.add_as(state, "a")
        assert jobs.claim(holder=OTHER) == (["a"] if state == "ready" else [])

    @pytest.mark.parametrize("size", [1, 2, 100])
    def test_jobs_go_by_lowest_priority_then_seq_whatever_their_task(self, jobs: Driver, size: int) -> None:
        priorities = {"z": 0, "y": -(2**31), "x": 2**31 - 1, "w": 0, "v": 5, "u": 0, "t": -1, "s": 5, "r": 2**31 - 1}
        jobs.store.enqueue([new(id, task=TASKS[n % 2], priority=priorities[id]) for n, id in enumerate(priorities)])
        assert [id for _ in priorities for id in jobs.claim(size)] == list("ytzwuvsxr")

    @pytest.mark.parametrize(
        "unfit",
        [
            {"expires": 60 * SECOND},
            {"dedupe": Dedupe("key", "started")},
            {"spec": '{"attempts":1}'},
            {"keys": (("gate", "x"),)},
            {"ordered_gates": (OrderedGate("ordered", False),)},
            {"task": "u"},
            {"task": "named"},
        ],
        ids=lambda options: next(iter(options)),
    )
    def test_a_claim_ahead_ends_at_a_job_that_is_unfit_to_wait(self, jobs: Driver, unfit: dict[str, Any]) -> None:
        jobs.limit(rule(5), on="task:u")
        jobs.add("a", spec='{"attempts":2}', priority=-1)
        jobs.add("b", dedupe=Dedupe("kept", "finished"))
        jobs.add("c")
        jobs.add("unfit", **unfit)
        jobs.add("behind")
        jobs.add("elsewhere", queue="q")
        before = jobs["unfit"]
        request = ClaimRequest([*TASKS, "named"], None, 20, ahead=True, unfit_tasks=["named", "tt"])
        for expected in ["a", "b", "c"], []:
            assert ids(jobs.exchange(requests=[request]).claims) == expected
        assert jobs["unfit"] == before
        assert ids(jobs.exchange(requests=[ClaimRequest(request.tasks, ["default"], 20)]).claims) == ["unfit", "behind"]

    def test_a_claim_ahead_is_shared_among_queues_and_leaves_a_last_attempt(self, jobs: Driver) -> None:
        fill(jobs, p=5, q=1)
        request = ClaimRequest(TASKS, None, 4, ahead=True)
        assert shares(ids(jobs.exchange(requests=[request]).claims)) == {"p": 3, "q": 1}
        assert jobs.claim() == ["p3", "p4"]
        jobs.add_as("ready", "tried", spec='{"attempts":2}')
        assert (jobs.exchange(requests=[request]).claims, jobs.claim()) == ([], ["tried"])

    def test_many_busy_tasks_of_others_change_nothing(self, jobs: Driver) -> None:
        jobs.store.enqueue([new(task, task=task, queue="pq"[n % 2]) for n, task in enumerate(numbered(200, "other"))])
        jobs.pause("paused")
        jobs.add("idle", queue="paused")
        for id, task, priority in ("a", "t", 0), ("b", "u", 0), ("c", "u", -1), ("d", "t", 1):
            jobs.store.enqueue([new(queue + id, task=task, queue=queue, priority=priority) for queue in "pq"])
        assert jobs.claim(3, queues=["q"]) == ["qc", "qa", "qb"]
        assert jobs.claim(1, turn=1) == ["qd"]
        assert jobs.claim() == ["pc", "pa", "pb", "pd"]

    def test_large_arguments_keep_their_place_among_small_ones(self, jobs: Driver) -> None:
        args = {id: f"{id}é\n" * size for id, size in zip("abcde", (1, 30_000, 1, 400, 20_000), strict=True)}
        jobs.store.enqueue([new(id, text) for id, text in args.items()])
        for _ in range(2):  # the second is a repeat
            claims = jobs.store.exchange(OTHER, 1, [], [ClaimRequest(TASKS, None, 9)]).claims
            assert [(claim.id, claim.args) for claim in claims] == list(args.items())

    def test_run_at_does_not_order_ready_jobs(self, jobs: Driver) -> None:
        jobs.store.enqueue([new("a", delay=SECOND), new("b"), new("c", at=START - SECOND)])
        jobs.clock.advance(1)
        assert jobs.claim() == ["a", "b", "c"]

    def test_a_job_that_comes_back_keeps_its_place(self, jobs: Driver) -> None:
        jobs.add_as("running", "a")
        jobs.add("b")
        jobs.settle("a", "retrying")
        assert jobs.claim() == ["a", "b"]

    @pytest.mark.parametrize(
        ("asked", "claimed"),
        [
            (ClaimRequest(["t"], None, 9), {"tp", "tq"}),
            (ClaimRequest(["t", "u"], ["q"], 9), {"tq", "uq"}),
            (ClaimRequest(["u", "unknown"], ["p", "unknown"], 9), {"up"}),
            (ClaimRequest([], None, 9), set()),
            (ClaimRequest(["t"], [], 9), set()),
            (ClaimRequest(["t"], None, 0), set()),
        ],
    )
    def test_a_request_takes_only_what_it_names(self, jobs: Driver, asked: ClaimRequest, claimed: set[str]) -> None:
        jobs.store.enqueue([new(task + queue, task=task, queue=queue) for task in "tu" for queue in "pq"])
        assert set(ids(jobs.fill(asked).claims)) == claimed
        assert {job.id for job in jobs.listed() if job.attempt} == claimed

    def test_each_request_has_its_own_limit(self, jobs: Driver) -> None:
        jobs.add(*numbered(5, "t"))
        jobs.add(*numbered(5, "u"), task="u")
        reply = jobs.exchange(
            [], [ClaimRequest(["t"], None, 1), ClaimRequest(["u"], None, 2), ClaimRequest(["t"], None, 2)]
        )
        assert sorted(ids(reply.claims)) == ["t0", "t1", "t2", "u0", "u1"]

    @pytest.mark.parametrize(
        ("limit", "turn", "expected"),
        [
            (6, 1, {"a": 2, "b": 2, "c": 2}),
            (1, 0, {"a": 1}),
            (1, 1, {"b": 1}),
            (1, 5, {"c": 1}),
            (4, 1, {"a": 1, "b": 2, "c": 1}),
            (5, 2, {"a": 2, "b": 1, "c": 2}),
        ],
    )
    def test_queues_share_a_request_by_turns(
        self, jobs: Driver, limit: int, turn: int, expected: dict[str, int]
    ) -> None:
        fill(jobs, c=9, a=9, b=9)
        assert shares(jobs.claim(limit, queues=["b", "c", "a"], turn=turn)) == expected

    def test_a_turn_counts_only_queues_with_work(self, jobs: Driver) -> None:
        jobs.add_as("completed", "done", queue="a")
        jobs.add("later", queue="b", delay=SECOND)
        jobs.add("foreign", queue="c", task="unknown")
        fill(jobs, d=9, e=9)
        assert [jobs.claim(1, turn=turn) for turn in range(4)] == [["d0"], ["e0"], ["d1"], ["e1"]]

    def test_what_one_queue_cannot_use_goes_to_the_others(self, jobs: Driver) -> None:
        fill(jobs, a=20, b=1, c=20, d=20)
        jobs.pause("d")
        claimed = jobs.claim(11)
        assert [[id for id in claimed if id[0] == queue] for queue in "abcd"] == [
            numbered(5, "a"),
            ["b0"],
            numbered(5, "c"),
            [],
        ]

    def test_priority_does_not_reach_across_queues(self, jobs: Driver) -> None:
        jobs.add("a0", "a1", queue="a", priority=-9)
        fill(jobs, b=2)
        assert shares(jobs.claim(2)) == {"a": 1, "b": 1}

    def test_a_paused_queue_keeps_its_jobs(self, jobs: Driver) -> None:
        jobs.pause()
        jobs.add("a")
        assert jobs.claim() == jobs.claim(queues=["default"]) == []
        assert jobs["a"].state == "ready"
        jobs.resume()
        assert jobs.claim() == ["a"]

    @pytest.mark.parametrize("state", ["scheduled", "retrying"])
    def test_an_exchange_makes_due_jobs_ready(self, jobs: Driver, state: State) -> None:
        jobs.add_as(state, "a")
        before = jobs["a"]
        jobs.clock.now = before.run_at - 1
        assert jobs.next_at() == before.run_at
        assert jobs["a"] == before
        jobs.clock.now += 1
        jobs.exchange()
        assert jobs["a"].state == "ready"
        assert jobs["a"].version > before.version

    def test_next_at_is_the_earliest_time_to_come(self, jobs: Driver) -> None:
        assert jobs.next_at() is None
        jobs.store.enqueue([new("a", delay=9), new("b", delay=3), new("c", delay=5)])
        assert jobs.next_at() == START + 3
        jobs.patch("b", state="cancelled")
        assert jobs.next_at() == START + 5

    @pytest.mark.parametrize(("elapsed", "claimed"), [(9, ["a", "b"]), (10, ["b", "c"])])
    def test_an_expired_job_is_never_claimed(self, jobs: Driver, elapsed: int, claimed: list[str]) -> None:
        jobs.add("a", expires=10)
        jobs.add("b", "c")
        jobs.clock.now += elapsed
        assert jobs.claim(2) == claimed

    def test_a_job_that_has_started_cannot_expire(self, jobs: Driver) -> None:
        jobs.add_as("ready", "a", expires=10)
        jobs.clock.advance(1)
        assert jobs.sweep().expired == []
        assert jobs.claim() == ["a"]
