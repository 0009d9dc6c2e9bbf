"""Renaming a task, with the old code and the new on one store."""

import asyncio
from contextlib import ExitStack, closing
from datetime import date

import pytest

from treadle import App, Concurrency, Every, InvalidOption, Ordered, Unique, current_job, task
from treadle.app import context_of
from treadle.testing import isolate

in_memory = pytest.mark.parametrize("backend", ["memory"], indirect=True)


@pytest.fixture
def another(app):
    """Makes other versions of the app."""
    with ExitStack() as stack:

        def make():
            other = stack.enter_context(closing(App("memory://")))
            context_of(other).find_store = lambda: app.store
            return other

        yield make


def day(n: int) -> date:
    return date(2030, 1, n)


def versions(app, another, fn=day, **options):
    """A task as the old code declares it, and as the new code does."""
    return another().task(fn, name="old", **options), app.task(fn, name="new", aliases=["old"], **options)


def test_a_task_runs_and_lists_the_jobs_of_its_old_name(app, another):
    old, new = versions(app, another)
    jobs = [each.enqueue(n) for n, each in enumerate([old, new, old, old, new], 1)]
    app.worker(tasks=["old"]).run(until_empty=True)
    assert [new.job(job.id).result(0).day for job in jobs] == [1, 2, 3, 4, 5]
    assert [info.result.day for info in new.jobs] == [5, 4, 3, 2, 1]
    assert [info.result.day for info in new.jobs.take(2, after=jobs[3].id)] == [3, 2]
    assert [query.count() for query in (new.jobs, new.jobs.filter(task="old"), new.jobs.filter(task="x"))] == [5, 3, 0]
    assert new.jobs.remove() == 5


@pytest.mark.parametrize("limit", [Concurrency(1), Concurrency(1, per="n"), Ordered()], ids=["one", "per", "ordered"])
def test_both_names_share_a_limit(app, another, limit):
    old, new = versions(app, another, limits=[limit])
    waiting = [old.enqueue(1), new.enqueue(1), old.enqueue(1)]
    started = []
    for _ in waiting:
        [running] = new.fetch(3)
        assert old.fetch(3) == []
        started.append(running.id)
        running.complete(day(1))
    in_order = list if isinstance(limit, Ordered) else sorted
    assert in_order(started) == in_order(job.id for job in waiting)


def test_a_custom_id_of_the_old_name_makes_no_second_job(app, another):
    old, new = versions(app, another)
    old.using(id="once").enqueue(1)
    repeats = [new.using(id="once").enqueue(2), asyncio.run(new.using(id="once").aenqueue(3))]
    assert [(job.created, job.info().args) for job in repeats] == [(False, {"n": 1})] * 2


def test_both_names_share_a_dedupe_key(app, another):
    old, new = versions(app, another, dedupe=Unique(per="n"))
    app.worker().run_once()
    by_name = another()
    calls = [old.enqueue(1), new.enqueue(1), by_name.enqueue("old", {"n": 1}), by_name.enqueue("new", {"n": 1})]
    assert len({job.id for job in calls}) == 1


@in_memory
def test_old_and_new_workers_share_a_schedule_and_it_outlives_the_alias(app, another, clock):
    before, after, ticks = another(), another(), []
    for each, options in (before, {"name": "old"}), (app, {"aliases": ["old"]}), (after, {}):
        each.task(lambda: ticks.append(1), **{"name": "new", **options}, schedule=Every(10, times=4, key="k"))
    before.worker().run_once()
    for count, versions_up in zip(
        [1, 2, 3, 4, 4], [[app, before], [before, app], [app], [after], [after]], strict=True
    ):
        clock.advance(10)
        for each in versions_up:
            each.worker().run(until_empty=True)
        assert len(ticks) == count
    assert [(info.name, info.ticks) for info in app.schedules] == [("new:k", 4)]


@in_memory
def test_a_message_makes_one_job_at_each_stage_of_a_rename(app, another):
    before, after, publisher = another(), another(), another()
    before.topic("days", int).subscribe(day, name="old")
    app.topic("days", int).subscribe(day, name="new", aliases=["old"])
    after.topic("days", int).subscribe(day, name="new")
    for starting in before, app, before:
        starting.worker().run_once()
        ids = [job.id for each in (before, app, publisher) for job in each.topic("days", int).publish(1, id="m")]
        assert ids == [ids[0]] * 3
        assert (ids[0].startswith("m:days:old:"), app.jobs.count()) == (True, 1)
    after.worker().run_once()
    assert [job.info().task for each in (app, after, publisher) for job in each.topic("days", int).publish(2)] == [
        "new"
    ] * 3


@in_memory
def test_what_the_old_code_stored_for_later_is_run_by_the_new(app, another, clock):
    before, seen = another(), []

    def note(text: str) -> None:
        seen.append(current_job().task)

    def crash() -> None:
        raise ValueError

    old = before.task(note, name="old")
    before.schedules.add("later", old.prepare("tick"), Every(10, times=1))
    before.task(crash, attempts=1, on_failure=old).enqueue()
    waits = old.using(after=old.enqueue("first")).enqueue("second")
    app.task(crash)
    app.task(note, name="new", aliases=["old"])
    clock.advance(10)
    with app.worker() as worker:
        assert "old" in app.workers()[0].tasks
        worker.drain(8)
    assert (seen, waits.info().state) == (["new"] * 4, "completed")


@in_memory
def test_one_batch_takes_the_jobs_of_both_names(app, another):
    seen = []

    def handle(numbers: list[int]) -> None:
        seen.append(numbers)

    another().batch(2, name="old")(handle).enqueue(1)
    app.batch(2, name="new", aliases=["old"])(handle).enqueue(2)
    app.worker().run(until_empty=True)
    assert seen == [[1, 2]]


def test_aliases_take_the_prefix_and_may_not_clash(local):
    local.register(task(day, aliases=["old"]), prefix="shop.")
    with isolate(local) as sandbox:
        job = local.enqueue("shop.old", {"n": 1})
        assert (sandbox.drain(), job.info().task) == (1, "shop.day")
    for options, message in [
        ({"name": "shop.old"}, "an alias of 'shop.day'"),
        ({"aliases": ["shop.old"]}, "an alias of 'shop.day'"),
        ({"aliases": ["shop.day"]}, "another task's name"),
        ({"aliases": ["day"]}, "its own name"),
        ({"aliases": "old"}, "a list of names"),
    ]:
        with pytest.raises(InvalidOption, match=message):
            local.task(day, **options)
    assert list(local.tasks) == ["shop.day"]
