"""Direct jobs: that a lane's head loses none and repeats none, and that many lanes cost few pages."""

import random
from contextlib import closing
from itertools import count

import pytest

from treadle.stores.sqlite import SqliteStore
from treadle.stores.types import Change, ClaimRequest, JobTemplate, LeaseOwner, NewJob, Outcome, Patch, Selection

OWNER = LeaseOwner("w", 10**9)


@pytest.mark.parametrize("seed", range(4))
def test_claims_and_listings_agree_with_the_rows(seed):
    pick, store, numbers = random.Random(seed), SqliteStore.memory("treadle"), count(1)
    running = []
    for _ in range(60):
        for size in pick.choices([1, 1, 5, 20], k=2):
            template = JobTemplate(pick.choice("tuv"), priority=pick.choice([0] * 6 + [-1, 1]) * (seed % 2))
            store.enqueue([NewJob(f"job{next(numbers)}", "{}", template) for _ in range(size)])
        job = pick.choice(store.page(Selection(), None, 30))
        fields = pick.choice([None, {"state": "cancelled"}, {"args": "[]"}])
        store.apply(Change([Patch(job.id, job.version, fields)]))

        jobs = store.page(Selection(), None, 10_000)
        for state in "ready", "completed":
            listed = store.page(Selection("t", None, [state]), None, 10_000)
            assert listed == [job for job in jobs if (job.task, job.state) == ("t", state)]
        ready = sorted((job.priority, job.seq, job.id, job.task) for job in jobs if job.state == "ready")
        requests = [ClaimRequest(pick.sample("tuv", pick.choice([1, 2])), None, pick.randrange(9)) for _ in range(2)]
        expected = []
        for request in requests:
            expected += [id for *_, id, task in ready if task in request.tasks and id not in expected][: request.limit]
        outcomes = [Outcome(claim.id, claim.token, "completed") for claim in running]
        running = store.exchange(OWNER, next(numbers), outcomes, requests).claims
        assert [claim.id for claim in running] == expected


def test_an_exchange_writes_about_as_many_pages_for_many_tasks_as_for_one(tmp_path):
    def logged(size):
        tasks = [f"task{number}" for number in range(size)]
        with closing(SqliteStore.file(tmp_path / f"{size}.db", "treadle")) as store:
            store.enqueue([NewJob(f"job{at}", "{}", JobTemplate(tasks[at % size])) for at in range(4000)])
            log, requests = tmp_path / f"{size}.db-wal", [ClaimRequest(tasks, None, 50)]
            claims = store.exchange(OWNER, 1, [], requests).claims
            before = log.stat().st_size
            store.exchange(OWNER, 2, [Outcome(claim.id, claim.token, "completed") for claim in claims], requests)
            return log.stat().st_size - before

    assert 0 < logged(20) < 1.25 * logged(1)
