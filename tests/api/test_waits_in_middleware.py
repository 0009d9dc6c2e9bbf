"""To middleware and providers, a wait is a clean end."""

import asyncio
from contextlib import closing

import psycopg
import pytest

from treadle import App, Depends, Fail, current_job
from treadle.testing import isolate


def sleeps():
    current_job().sleep("nap", 60)


async def sleeps_async():
    await current_job().asleep("nap", 60)


async def sleeps_in_a_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(sleeps_async())


def refuse():
    raise Fail("The commit failed.")


def add_middleware(app, kind, at_the_end):
    def blocking(job):
        yield
        at_the_end()

    async def awaiting(job):
        yield
        at_the_end()

    app.middleware(blocking if kind == "sync" else awaiting)


each_kind = pytest.mark.parametrize("kind", ["sync", "async"])
each_handler = pytest.mark.parametrize("handler", [sleeps, sleeps_async, sleeps_in_a_group])


@each_kind
@each_handler
def test_middleware_runs_to_its_end(kind, handler):
    app, ends = App("memory://"), []
    add_middleware(app, kind, lambda: ends.append("clean"))
    add_middleware(app, kind, lambda: current_job().step("too late", lambda: ends.append("step")))
    add_middleware(app, kind, lambda: ends.append("clean"))
    task = app.task(handler, name="sleeps")
    with isolate(app) as sandbox:
        job = task.enqueue()
        sandbox.drain()
        assert (ends, job.info().state, list(job.info().errors)) == (["clean", "clean"], "scheduled", [])


@each_kind
@each_handler
def test_an_error_at_the_end_of_middleware_calls_the_wait_off(kind, handler):
    app, ends = App("memory://"), []
    add_middleware(app, kind, lambda: ends.append("clean"))
    add_middleware(app, kind, refuse)
    job = app.task(handler, name="sleeps").enqueue()
    with closing(app):
        app.worker().run(until_empty=True)
        assert (ends, job.info().state, job.info().errors[0].type) == ([], "failed", "Fail")


def test_a_provider_runs_to_its_end_after_a_wait_in_a_group():
    app, ends = App("memory://"), []

    def provider():
        yield
        ends.append("clean")

    @app.task
    async def waits(*, _=Depends(provider)):
        await sleeps_in_a_group()

    with isolate(app) as sandbox:
        job = waits.enqueue()
        sandbox.drain()
        assert (ends, job.info().state) == (["clean"], "scheduled")


@pytest.mark.parametrize("backend", ["postgres"], indirect=True)
def test_the_row_of_a_step_outlasts_a_sleep(app, backend):
    table, opened = f"{backend.namespace}.rows", []

    @app.middleware
    def transaction(job):
        with psycopg.connect(backend.url) as connection:
            opened.append(connection)
            yield

    @app.task
    def books():
        current_job().step("insert", lambda: opened[-1].execute(f"CREATE TABLE {table} AS SELECT 7").rowcount)
        sleeps()

    job = books.enqueue()
    app.worker().run(until_empty=True)
    with psycopg.connect(backend.url) as connection:
        assert (job.info().state, connection.execute(f"TABLE {table}").fetchall()) == ("scheduled", [(7,)])
