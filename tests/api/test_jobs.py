"""Job and Jobs: finding jobs and acting on them."""

from datetime import UTC, datetime
from uuid import UUID

import pytest
from pydantic import BaseModel

from treadle import InvalidOption, JobNotFound

from .handlers import add, drain, explode


class Order(BaseModel):
    id: UUID
    total: int


def ids(jobs):
    return "".join(info.id for info in jobs)


@pytest.fixture
def mixed(app):
    """A job in each state that needs no worker, with that state as its id."""
    sums, bombs = app.task(add), app.task(explode)
    sums.using(id="completed").enqueue(1)
    bombs.using(id="failed", attempts=1).enqueue()
    bombs.using(id="retrying").enqueue()
    app.worker().run_once()
    sums.using(id="cancelled").enqueue(1).cancel()
    sums.using(id="scheduled", delay=600).enqueue(1)
    sums.using(id="ready").enqueue(1)
    assert all(info.id == info.state for info in app.jobs)
    return app


ACTIONS = [
    ("cancel", (), "ready scheduled retrying failed", "cancelled"),
    ("fail", ("by hand",), "ready scheduled retrying", "failed"),
    ("retry", (), "ready scheduled retrying completed failed cancelled", "ready"),
    ("remove", (), "ready scheduled retrying completed failed cancelled", None),
]


@pytest.mark.parametrize("bulk", [False, True])
@pytest.mark.parametrize(("action", "args", "changes", "becomes"), ACTIONS, ids=[each[0] for each in ACTIONS])
def test_each_action_changes_the_states_that_it_applies_to(clock, mixed, action, args, changes, becomes, bulk):
    before = [info.id for info in mixed.jobs]
    if bulk:
        jobs = mixed.jobs.filter(state=before) if action == "retry" else mixed.jobs  # or it leaves two states out
        assert getattr(jobs, action)(*args) == len(changes.split())
    else:
        assert {id for id in before if getattr(mixed.job(id), action)(*args)} == set(changes.split())
    after = {info.id: info.state for info in mixed.jobs}
    assert [after.get(id) for id in before] == [becomes if id in changes else id for id in before]


def test_a_missing_job_raises_when_read_and_is_false_when_acted_on(app):
    job = app.job("nobody")
    for read in job.info, job.result:
        with pytest.raises(JobNotFound, match="nobody"):
            read()
    assert [job.cancel(), job.retry(), job.fail("x"), job.archive(), job.remove()] == [False] * 5


def test_waiting_for_a_result_times_out_and_says_why(app):
    job = app.task(add).enqueue(1)
    with pytest.raises(TimeoutError, match="no worker"):
        job.result(0.01)


def test_redrive_gives_fresh_attempts_in_another_queue(app):
    job = app.task(add).enqueue(1)
    job.fail("looks wrong")
    assert job.info().errors[-1].message == "looks wrong"
    assert app.jobs.filter(state="failed").retry(queue="second") == 1
    drain(app, queues=["second"])
    assert (job.result(0), job.info().queue, job.info().attempt) == (1, "second", 1)


def test_filters_narrow_and_chain(app, clock):
    sums, bombs = app.task(add), app.task(explode)
    sums.using(id="a", queue="x", meta={"tenant": "acme", "plan": "pro"}).enqueue(1, 5)
    clock.advance(10)
    middle = datetime.fromtimestamp(clock.now / 1e6 - 5, UTC)
    sums.using(id="b", correlation_id="c1", delay=60).enqueue(2)
    bombs.using(id="c", queue="x", correlation_id="c1").enqueue().cancel()
    for criteria, expected in [
        ({}, "cba"),
        ({"task": "add"}, "ba"),
        ({"queue": "x"}, "ca"),
        ({"state": "ready"}, "a"),
        ({"state": ["scheduled", "cancelled"]}, "cb"),
        ({"state": []}, ""),
        ({"args": {"a": 1}}, "a"),
        ({"args": {"a": 1, "b": 6}}, ""),
        ({"meta": {"tenant": "acme"}}, "a"),
        ({"correlation_id": "c1"}, "cb"),
        ({"parent": "a"}, ""),
        ({"since": middle}, "cb"),
        ({"until": middle}, "a"),
        ({"archived": False}, "cba"),
    ]:
        found = app.jobs.filter(**criteria)
        assert (ids(found), found.count()) == (expected, len(expected)), criteria
    assert ids(sums.jobs.filter(queue="x")) == ids(app.queue("x").jobs.filter(task="add")) == "a"
    assert ids(sums.jobs.filter(args={"b": 0})) == "b"
    assert sums.jobs.filter(task="explode").remove() == 0
    assert app.jobs.filter(state="ready").filter(state="scheduled").remove() == 0


@pytest.mark.parametrize("typed", [False, True])
def test_an_argument_filter_takes_typed_values_and_parts_of_them(local, typed):
    @local.task
    def ship(order: Order) -> None: ...

    orders = [Order(id=UUID(int=n), total=n) for n in range(2)]
    local.enqueue_many(ship.using(id=str(each.total)).prepare(each) for each in orders)
    jobs = ship.jobs if typed else local.jobs
    for wanted in orders[1], {"total": 1}, {"id": UUID(int=1)}, {"id": str(UUID(int=1))}:
        assert ids(jobs.filter(args={"order": wanted})) == "1", wanted


@pytest.mark.parametrize(
    ("criteria", "message"),
    [
        ({"state": "faild"}, "Did you mean 'failed'"),
        ({"since": datetime(2025, 1, 1)}, "naive"),
        ({"args": 3}, "args"),
        ({"archived": "today"}, "archived"),
        ({"queue": None}, "queue"),
        ({"stat": "failed"}, "stat"),
    ],
)
def test_a_bad_filter_is_refused(local, criteria, message):
    with pytest.raises((InvalidOption, TypeError), match=message):
        local.jobs.filter(**criteria)


def test_paging_and_bulk_actions_cover_every_job_once(app):
    declared = app.task(add)
    newest_first = [job.id for job in app.enqueue_many(declared.prepare(n, n % 2) for n in range(1100))][::-1]
    assert [info.id for info in app.jobs] == newest_first
    odd = app.jobs.filter(args={"b": 1})
    page = odd.take(300)
    assert [info.id for info in page + odd.take(300, after=page[-1].id)] == newest_first[::2]
    assert [odd.cancel(), app.jobs.filter(state="ready").count(), app.jobs.remove()] == [550, 550, 1100]


def test_a_bulk_action_covers_the_jobs_that_existed_when_it_began(local):
    declared = local.task(add)
    local.enqueue_many(declared.prepare(n) for n in range(600))
    local.on("cancelled", lambda info: declared.enqueue(0))
    assert local.jobs.cancel() == 600
    assert local.jobs.filter(state="ready").count() == 600
