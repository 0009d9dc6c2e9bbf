"""Cost follows the work. It is counted in SQLite's own instructions, which do not vary as time does."""

import json
from itertools import count
from uuid import uuid4

import pytest

from treadle.stores.sqlite import SqliteStore
from treadle.stores.types import (
    FAIR_MEMORY,
    LIMITS,
    OVERRIDES,
    PAUSED,
    SECOND,
    Change,
    ClaimRequest,
    Dedupe,
    JobTemplate,
    LeaseOwner,
    NewJob,
    OrderedGate,
    Outcome,
    Patch,
    Put,
)

BACKLOG = 10_000


class Bench:
    def __init__(self):
        self.now = 1_800_000_000 * SECOND
        self.store = SqliteStore.memory("treadle")
        self.store.clock = lambda: self.now
        self.numbers = count(1)

    def add(self, size, template):
        self.store.enqueue([NewJob(f"job{next(self.numbers)}", "{}", template) for _ in range(size)])

    def limit(self, task, *rules):
        rules = [{"keyed": False, "per": [], "period": None, "burst": None, **rule} for rule in rules]
        self.store.apply(Change(puts=[Put(LIMITS, f"task:{task}", json.dumps(rules))]))

    def exchange(self, limit=0, done=()):
        outcomes = [Outcome(claim.id, claim.token, "completed") for claim in done]
        requests = [ClaimRequest(["t", "u"], None, limit)]
        return self.store.exchange(LeaseOwner("w", SECOND), next(self.numbers), outcomes, requests)

    def claim_all(self):
        claims = []
        while True:
            reply = self.exchange(1000)
            claims += reply.claims
            if not reply.claims and reply.next_at != self.now:
                return claims

    def cost(self, work):
        steps = []
        self.store.client.set_progress_handler(lambda: steps.append(1), 1)
        work()
        self.store.client.set_progress_handler(None, 1)
        return len(steps)

    def cost_of_a_round(self):
        def work():
            self.add(10, JobTemplate("t", max_size=10 * BACKLOG))
            claims = self.exchange(20).claims
            assert len(claims) == 10
            self.exchange(20, claims)
            self.store.sweep(10)

        return self.cost(work)


def future(bench):
    bench.add(BACKLOG, JobTemplate("t", delay=3600 * SECOND))


def paused(bench):
    bench.store.apply(Change(puts=[Put(PAUSED, "idle", "")]))
    bench.add(BACKLOG, JobTemplate("t", "idle"))


def of_another_task(bench):
    bench.add(BACKLOG, JobTemplate("other"))


def finished(bench):
    bench.add(BACKLOG, JobTemplate("t"))
    bench.exchange(done=bench.claim_all())


def limited(bench):
    bench.limit("u", {"name": "one", "max": 1})
    bench.add(BACKLOG, JobTemplate("u"))
    bench.claim_all()


def in_an_ordered_gate(bench):
    bench.add(BACKLOG, JobTemplate("u", ordered_gates=(OrderedGate("line", False),)))
    bench.claim_all()


@pytest.mark.parametrize("backlog", [future, paused, of_another_task, finished, limited, in_an_ordered_gate])
def test_jobs_that_cannot_be_taken_cost_nothing(backlog):
    bench = Bench()
    backlog(bench)
    assert bench.cost_of_a_round() < 1.5 * Bench().cost_of_a_round()


def test_many_busy_tasks_of_other_workers_cost_no_more_than_a_few():
    def cost(tasks):
        bench = Bench()
        for number in range(tasks):
            bench.add(2, JobTemplate(f"other{number}"))
        bench.add(10, JobTemplate("t"))
        return bench.cost(lambda: bench.exchange(10))

    assert cost(500) < 1.5 * cost(5)


def test_many_busy_queues_of_other_workers_cost_no_more_than_a_few():
    def cost(queues):
        bench = Bench()
        bench.store.enqueue([NewJob(f"other{at}", "{}", JobTemplate("t", f"other{at}")) for at in range(queues)])
        bench.add(10, JobTemplate("t", "own"))
        claims, owner, requests = [], LeaseOwner("w", SECOND), [ClaimRequest(["t"], ["own"], 10)]
        steps = bench.cost(lambda: claims.extend(bench.store.exchange(owner, 1, [], requests).claims))
        assert len(claims) == 10
        return steps

    assert cost(2000) < 1.1 * cost(20)


def keyed(name):
    return lambda key: JobTemplate("t", keys=((name, key),))


FEATURES = {
    "tasks": ({}, JobTemplate),
    "unique": ({}, lambda key: JobTemplate("t", dedupe=Dedupe(uuid4().hex, "finished"))),
    "concurrency": ({"name": "each", "max": 1}, keyed("each")),
    "window": ({"name": "each", "max": 1, "period": SECOND}, keyed("each")),
    "bucket": ({"name": "each", "max": 3, "period": SECOND, "burst": 2}, keyed("each")),
    "fair": ({"name": "Fair", "max": 1, "kind": "fair"}, keyed("Fair")),
    "ordered": (
        {"name": "turn", "max": 1, "kind": "ordered"},
        lambda key: JobTemplate("t", ordered_gates=(OrderedGate(f"turn#{key}", False),)),
    ),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_an_exchange_runs_no_more_statements_for_more_jobs(feature):
    rule, template = FEATURES[feature]

    def statements(size):
        bench, keys = Bench(), [str(key) for key in range(size)]
        bench.store.apply(Change(puts=[Put(OVERRIDES, "another rule", "5")]))
        if rule:
            bench.limit("t", {"keyed": True, **rule})
        for key in keys * 2:
            bench.add(1, template(key))
        owner, requests = LeaseOwner("w", SECOND), [ClaimRequest(["t", *keys], None, size)]
        claims = bench.store.exchange(owner, 1, [], requests).claims
        bench.now += SECOND
        run = []
        bench.store.client.set_trace_callback(run.append)
        outcomes = [Outcome(claim.id, claim.token, "completed") for claim in claims]
        assert len(bench.store.exchange(owner, 2, outcomes, requests).claims) == len(claims) == size
        return len(run)

    assert statements(48) == statements(8)


def test_a_claim_reads_only_the_front_of_each_lane():
    def cost(size):
        bench = Bench()
        bench.add(size, JobTemplate("t"))
        bench.add(size, JobTemplate("u"))
        return bench.cost(lambda: bench.exchange(10))

    assert cost(BACKLOG) < 1.5 * cost(20)


def test_a_backlog_does_not_cross_between_two_gates_that_open_in_turn():
    def cost(size):
        bench = Bench()
        bench.limit("t", {"name": "one", "max": 1}, {"name": "rate", "max": 1, "period": SECOND})
        bench.add(size, JobTemplate("t"))
        running = bench.claim_all()

        def work():
            nonlocal running
            for _ in range(5):
                assert bench.exchange(10, running).claims == []
                bench.now += SECOND
                running = bench.claim_all()
                assert len(running) == 1

        return bench.cost(work)

    assert cost(BACKLOG) < 1.5 * cost(20)


def test_new_limits_do_not_wake_a_whole_ordered_gate():
    bench = Bench()
    in_an_ordered_gate(bench)
    bench.limit("t", {"name": "one", "max": 1})
    assert bench.cost(bench.claim_all) < BACKLOG / 5


def test_a_backlog_that_falls_due_together_delays_no_job_that_is_due_after_it():
    bench = Bench()
    bench.limit("t", {"name": "each", "keyed": True, "max": 1})
    bench.add(BACKLOG, JobTemplate("t", delay=SECOND, keys=(("each", "busy"),)))
    bench.add(1, JobTemplate("t", delay=2 * SECOND, keys=(("each", "free"),)))
    bench.now += 2 * SECOND
    assert [claim.id for claim in bench.exchange(10).claims] == ["job1", f"job{BACKLOG + 1}"]


def test_a_fair_claim_costs_the_same_for_any_number_of_keys_and_jobs():
    def cost(keys, each):
        bench = Bench()
        bench.limit("t", {"name": "Fair", "keyed": True, "max": 1, "kind": "fair"})
        for key in range(keys):
            bench.add(each, JobTemplate("t", keys=(("Fair", str(key)),)))
        return bench.cost(lambda: bench.exchange(10))

    assert max(cost(2000, 2), cost(2, 2000)) < 1.5 * cost(20, 2)


def test_a_claim_that_goes_down_one_line_costs_the_same_for_any_length():
    def cost(size):
        bench, claims = Bench(), []
        bench.limit("t", {"name": "each", "keyed": True, "max": 100})
        bench.add(size, JobTemplate("t", keys=(("each", "a"),)))
        steps = bench.cost(lambda: claims.extend(bench.exchange(60).claims))
        assert len(claims) == 60
        return steps

    assert cost(BACKLOG) < 1.1 * cost(100)


def test_one_plain_enqueue_writes_two_rows():
    bench = Bench()
    bench.add(1, JobTemplate("t"))
    before = bench.store.client.total_changes

    bench.add(1, JobTemplate("t"))

    assert bench.store.client.total_changes - before == 2


def test_a_seq_that_only_its_job_recorded_is_not_used_again():
    bench = Bench()
    bench.add(1, JobTemplate("t"))
    bench.add(1, JobTemplate("t"))
    last = bench.store.get(["job2"])["job2"]
    bench.store.apply(Change(patches=[Patch(last.id, last.version, None)]))
    listener = bench.store.listen()

    bench.add(1, JobTemplate("t"))

    assert bench.store.get(["job3"])["job3"].seq > last.seq
    assert listener.wait(0)


def test_a_sweep_keeps_a_rate_and_a_rank_that_were_used_again_and_prunes_them_later():
    bench = Bench()
    rules = {"name": "each", "max": 9, "period": FAIR_MEMORY}, {"name": "Fair", "max": 1, "kind": "fair"}
    bench.limit("t", *({"keyed": True, **rule} for rule in rules))

    def left_after(micros):
        bench.now += micros
        bench.store.sweep(1)
        counts = [f"SELECT count(*) FROM treadle_{table}" for table in ("gates", "starts", "ranks WHERE forget_at")]
        return [bench.store.client.execute(query).fetchone()[0] for query in counts]

    for starts in 1, 2:
        bench.add(1, JobTemplate("t", keys=(("each", "a"), ("Fair", "a"))))
        bench.exchange(done=bench.claim_all())
        assert left_after(FAIR_MEMORY - 1) == [1, starts, 1]
    assert left_after(1) == [0, 0, 0]
