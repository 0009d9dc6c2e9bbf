"""Jobs that were stored in any format so far can still be read, and run to their end."""

import json
import re
import sqlite3
from contextlib import closing

import psycopg
import pytest
import redis
from click.testing import CliRunner
from support.backends import fresh_backend

from treadle.app import context_of
from treadle.cli import main
from treadle.stores.formats import FORMAT
from treadle.stores.types import DECLARED, STATES
from treadle.tasks.declarations import declare

from . import raw
from .samples.make import HERE, NAMESPACE, fill
from .samples.workload import TEXT, sample_app

SAMPLES = [
    pytest.param(engine, path, id=path.stem)
    for engine in ("sqlite", "postgres", "redis")
    for path in sorted(HERE.glob(f"{engine}-*"))
]
JOBS = {state: state for state in STATES}
JOBS |= {"sleeping": "scheduled", "front": "scheduled", "behind": "ready", "parked": "ready", "keyed": "ready"}


def load(backend, path):
    text = path.read_text("utf-8").replace(NAMESPACE, backend.namespace)
    if backend.name == "sqlite":
        with closing(sqlite3.connect(backend.url.removeprefix("sqlite:///"))) as connection:
            connection.executescript(text)
    elif backend.name == "postgres":
        with psycopg.connect(backend.url) as connection:
            connection.execute(text.encode())
    else:
        with redis.Redis.from_url(backend.url) as client:
            for line in text.splitlines():
                client.execute_command(*(word.encode("latin-1") for word in json.loads(line)))


@pytest.mark.parametrize("backend, path", SAMPLES, indirect=["backend"])
def test_a_sample_opens_and_runs_to_its_end(backend, store, path):
    load(backend, path)
    sample = sample_app(store)
    assert all(job.parked_on for job in store.get(["parked", "behind"]).values())
    check_runs_to_its_end(*sample)


@pytest.mark.parametrize("path", sorted(HERE.glob("export-*")), ids=lambda path: path.stem)
def test_an_export_imports_and_runs_to_its_end(backend, store, path):
    done = CliRunner().invoke(main, ["import", str(path), "--store", backend.url, "--namespace", backend.namespace])
    assert done.exit_code == 0, done.output
    check_runs_to_its_end(*sample_app(store))


@pytest.mark.parametrize("backend, path", SAMPLES, indirect=["backend"])
def test_a_migrated_sample_is_laid_out_as_a_fresh_store_is(backend, store, path):
    load(backend, path)
    app = sample_app(store)[0]
    app.migrate()
    declare(store, context_of(app).declarations(app.tasks))
    with fresh_backend(backend.name) as fresh:
        fill(fresh.url, fresh.namespace)
        assert layout(backend) == layout(fresh)


def test_the_present_format_has_its_samples():
    found = {path.name.partition("-")[0] for path in HERE.glob(f"*-{FORMAT}.*")}
    assert found == {"sqlite", "postgres", "redis", "export"}


def layout(backend):
    """The tables and functions. Redis has none, so there it is the keys, and the members of each."""
    if backend.name != "redis":
        return raw.schema(backend)
    scopes = DECLARED, "history:reports"
    return {
        key: sorted(map(comparable, set(value) - set(map(str.encode, scopes)))) if type(value) in (dict, set) else None
        for key, value in raw.contents(backend).items()
        # Receipts are random and last a minute. The others show only whether a worker has run.
        if "receipt" not in key and not key.endswith((*(f":{scope}" for scope in scopes), ":limits_changed"))
    }


def comparable(member):
    """Without a worker's random id, or the tag that a due job may have."""
    return re.sub(rb"\x1f[0-9a-f]{8}$", b"", re.sub(rb"^[0-9a-f]{28}$", b"worker", member))


def check_runs_to_its_end(app, clock, ran):
    jobs = {info.id: info for info in app.jobs}
    assert {id: info.state for id, info in jobs.items()} == JOBS
    assert all(info.args == {"word": id} for id, info in jobs.items() if id not in ("completed", "waiting"))
    assert (jobs["completed"].result, jobs["completed"].meta) == (TEXT, {"kept": "yes"})
    assert [(each.attempt, each.message) for each in jobs["failed"].errors] == [(1, "too early")]
    assert (jobs["running"].progress, jobs["waiting"].needs) == (40, ["retrying"])
    assert (jobs["ready"].queue, jobs["ready"].priority) == ("other", 5)
    assert [app.jobs.filter(state=state).count() for state in STATES] == [*map([*JOBS.values()].count, STATES)]
    assert app.tasks["unique"].enqueue("keyed").id == "keyed"

    assert app.job("failed").retry()
    assert app.job("cancelled").retry()
    clock.advance(3600)
    app.worker(concurrency=1).drain(60)
    results = {id: id for id in JOBS} | {"completed": TEXT, "waiting": "retrying"}
    assert {id: app.job(id).result(0) for id in JOBS} == results
    assert sorted(ran) == sorted(["tick", *(word for word in results.values() if word != TEXT)])
    assert ran.index("front") < ran.index("behind")
    assert app.job("running").info().attempt == 2
