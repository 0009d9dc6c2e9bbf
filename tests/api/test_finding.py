"""Typed searches, ranges of time, paging past deleted jobs, and the failures of large graphs."""

import json
from datetime import timedelta

import pytest

from treadle import App, InvalidOption
from treadle.jobs.terms import Terms

on_sqlite = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)


def echo(value=None):
    if value == "bad":
        raise ValueError(value)
    return value


@pytest.mark.parametrize(
    ("typed", "matches", "misses"),
    [
        ("customer=4711", [{"customer": 4711}, {"customer": "4711"}, {"kwargs": {"customer": 4711}}], [{"x": 4711}]),
        ("ids=7", [{"ids": [6, 7]}, {"ids": ["7"]}], [{"ids": [6, 77]}]),
        ('{"ids": 7}', [{"ids": 7}], [{"ids": [7]}]),
        ('zip="123"', [{"zip": "123"}], [{"zip": 123}]),
        ("on=1", [{"on": 1}], [{"on": True}]),
        ("a.b = New York, c=2", [{"a": {"b": "New York"}, "c": 2}, {"a.b": "New York", "c": 2}], [{"c": 2}]),
        ('q="a b=c" n=1', [{"q": "a b=c", "n": 1}], [{"q": "a", "b": "c", "n": 1}]),
        ("items.sku=7 items.0.sku=6", [{"items": [{"sku": 6}, {"sku": 7}]}], [{"items": [{"sku": 7}]}]),
        ('{"a": {"b": 1}}', [{"a": {"b": 1, "c": 2}}], [{"a": {"b": "1"}}]),
        ("n=0.10000000000000000001", [{"n": "0.10000000000000000001"}], [{"n": 0.1}]),
    ],
)
def test_terms_match_as_typed(typed, matches, misses):
    terms = Terms.parse(typed, "It")
    assert [each for each in matches + misses if terms.match(each)] == matches


@pytest.mark.parametrize("typed", ["4711", "[1]", "{oops", "a=1 a=2", "", "a=" + " " * 5000 + "b"])
def test_unreadable_terms_are_refused(typed):
    with pytest.raises(InvalidOption, match="The filter"):
        Terms.parse(typed, "The filter")


def test_terms_find_meta_and_the_keywords_in_a_celery_message():
    app = App("memory://")
    task = app.task(lambda body, envelope: None, name="adopted").using(meta={"framework": "celery", "shard": "7"})
    wanted = task.enqueue(json.dumps([[], {"customer": 4711}, {}]), "{}")
    task.enqueue("gASVCg==", "{}")
    assert [job.id for job in app.jobs.filter(args=Terms.parse("customer=4711", ""))] == [wanted.id]
    assert app.jobs.filter(meta=Terms.parse("shard=7", "")).count() == 2


def test_paging_goes_on_after_its_last_job_is_deleted(app):
    task = app.task(echo)
    ids = [task.enqueue(n).id for n in range(5)][::-1]
    _, cursor = app.jobs.search(2)
    page = app.jobs.take(3)
    app.job(ids[1]).remove()
    app.job(ids[2]).remove()
    assert [job.id for job in app.jobs.search(9, after=cursor)[0]] == ids[3:]
    assert [job.id for job in app.jobs.take(9, after=page[-1].id)] == ids[3:]


@on_sqlite
def test_times_narrow_what_is_read(app, clock):
    task = app.task(echo)
    app.enqueue_many(task.prepare() for _ in range(700))
    clock.advance(60)
    wanted = task.enqueue().info()
    clock.advance(60)
    app.enqueue_many(task.prepare() for _ in range(700))
    query = app.jobs.filter(since=wanted.enqueued_at, until=wanted.enqueued_at + timedelta(seconds=1))
    assert query.search(5, within=300) == ([wanted], None)


@on_sqlite
@pytest.mark.parametrize("shape", ["wide", "long"])
def test_a_large_graph_keeps_its_failed_job(app, shape):
    task = app.task(echo, attempts=1)
    task.enqueue("bad")  # of no graph
    jobs = []
    for n in range(30):
        jobs.append(task.using(after=jobs[-1:] if shape == "long" else []).enqueue("bad" if n == 20 else n))
    last = task.using(after=jobs[-1:] if shape == "long" else jobs).enqueue()
    app.worker().drain()
    for root in jobs[0], last:
        graph = root.graph(limit=4)
        assert {root.id, jobs[20].id} <= {job.id for job in graph.jobs} <= {job.id for job in (*jobs, last)}
        assert len(graph.jobs) == 4 and not graph.is_whole


@on_sqlite
def test_newer_failures_do_not_hide_a_graphs_failed_job(app):
    task = app.task(echo, attempts=1)
    first = task.enqueue()
    rest = app.enqueue_many(task.using(after=[first]).prepare("bad" if n == 240 else n) for n in range(250))
    app.enqueue_many(task.prepare("bad") for _ in range(320))
    app.worker().drain()
    assert [job.id for job in first.graph(limit=4).jobs if job.state == "failed"] == [rest[240].id]
