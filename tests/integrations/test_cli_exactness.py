"""A command does what was typed, to the jobs that were counted, or refuses."""

import sys
from decimal import Decimal
from typing import Any

import click
import pytest
from click.testing import CliRunner

from treadle.cli import main

on_one_store = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
on_each_engine = pytest.mark.parametrize("backend", ["sqlite", "postgres", "redis"], indirect=True)


def run(*words, code=0, input=None, **env):
    result = CliRunner().invoke(main, words, input=input, env=env, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


@pytest.fixture
def charge(app, backend, monkeypatch, tmp_path):
    """A task of the app that TREADLE_APP names."""

    @app.task(name="charge", attempts=1)
    def charge(amount: Decimal = Decimal(0), count: int = 0, rate: float = 0, note: Any = None) -> None:
        if note == "bad":
            raise ConnectionError

    module = type(sys)("shop")
    module.app = app
    monkeypatch.setitem(sys.modules, "shop", module)
    monkeypatch.setattr(app, "close", lambda: None)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("TREADLE_APP", "shop:app")
    monkeypatch.delenv("TREADLE_URL", raising=False)
    monkeypatch.chdir(tmp_path)
    yield charge
    monkeypatch.delattr(app, "close")


@on_each_engine
def test_a_bulk_action_takes_only_the_jobs_that_it_counted_as_they_were(app, charge, monkeypatch):
    for id in "same", "ended", "reused":
        charge.using(id=id).enqueue()

    def answer_slowly(question, **options):
        assert "Remove 3 jobs?" in question
        app.job("ended").fail("meanwhile")
        app.job("reused").remove()
        for id in "reused", "later":
            charge.using(id=id).enqueue()

    monkeypatch.setattr(click, "confirm", answer_slowly)
    said = run("jobs", "remove", "--task", "charge")
    assert ("Removed 1 job." in said, "Left 2 jobs" in said) == (True, True)
    assert [job.id for job in app.jobs] == ["later", "reused", "ended"]
    monkeypatch.setattr(click, "confirm", lambda question, **options: click.echo(question))
    assert "Archive 1 job? (1 failed)" in run("jobs", "archive", "--all")


@on_each_engine
def test_an_action_of_the_api_takes_no_job_that_came_after_it_began(app, charge, monkeypatch):
    app.enqueue_many([app.prepare("charge", id=f"j{n}") for n in range(201)])

    def meanwhile(done):
        app.job("j200").remove()
        charge.using(id="j200", delay=60).enqueue()

    assert app.jobs.reporting(meanwhile).retry(queue="moved") == 200
    assert app.job("j200").info().queue == "default"
    assert app.jobs.reporting(lambda done: charge.enqueue()).remove() == 201
    assert app.jobs.count() == 2


@on_each_engine
def test_a_bulk_retry_takes_completed_jobs_only_by_state_or_id(app, charge):
    mended, cancelled, failed = (charge.enqueue() for _ in range(3))
    app.jobs.fail("down")
    mended.retry()
    cancelled.cancel()
    app.worker().run_once()
    said = run("jobs", "retry", "--error", "Fail", "--yes")
    assert ("Retried 2 jobs." in said, "give --state completed" in said) == (True, True)
    assert app.jobs.retry() == 2
    assert [job.info().state for job in (mended, cancelled, failed)] == ["completed", "ready", "ready"]
    assert app.jobs.filter(state="completed").retry() == 1
    app.worker().run_once()
    for answer in "n\n", "":
        assert "erases its result" in run("jobs", "retry", mended.id, input=answer, code=1)
    assert mended.info().state == "completed"
    assert "Retried 1 job." in run("jobs", "retry", mended.id, input="y\n")


@on_one_store
def test_a_retry_by_id_leaves_a_job_that_ran_again_during_the_question(app, charge, monkeypatch):
    job = charge.enqueue()
    app.worker().run_once()
    monkeypatch.setattr(click, "confirm", lambda question, **options: (job.retry(), app.worker().run_once()))
    assert "has changed meanwhile, and is now completed" in run("jobs", "retry", job.id, code=1)


@on_each_engine
def test_an_archived_job_stays_archived_whatever_becomes_of_it(clock, app, charge):
    by_hand, by_option = charge.enqueue(note="bad"), charge.using(archive=True).enqueue()
    dependant, plain = charge.using(after=[by_hand]).enqueue(), charge.enqueue()
    app.worker().run(until_empty=True)
    assert [by_hand.archive(), dependant.archive(), by_option.retry(), by_option.cancel()] == [True] * 4
    assert (by_hand.retry(), dependant.info().state, by_hand.cancel()) == (True, "waiting", True)
    clock.advance(400 * 86_400)
    app.worker().run_once()
    assert {job.id for job in app.jobs if job.archived_on} == {by_hand.id, by_option.id, dependant.id}
    assert plain.id not in [job.id for job in app.jobs]


@on_one_store
@pytest.mark.parametrize(
    ("words", "env", "message"),
    [
        ("jobs remove --all -y", {"TREADLE_NAMESPACE": "staging"}, "TREADLE_NAMESPACE would be ignored"),
        ("jobs remove --all -y", {"TREADLE_URL": "sqlite:///other.db"}, "TREADLE_URL would be ignored"),
        ("jobs remove --all -y", {"TREADLE_NAMESPCE": "staging"}, "TREADLE_NAMESPCE would be ignored"),
        ("jobs remove --all -y", {"TREADLE_STORE": "sqlite:///other.db"}, "TREADLE_STORE would be ignored"),
        ("stats --store memory://", {"TREADLE_NAMESPCE": "staging"}, "Set TREADLE_NAMESPACE"),
        ("jobs remove --all -y --namespace staging", {}, "--namespace would be ignored"),
        ("jobs remove --all -y --store=", {}, "--store is empty"),
        ("--app other jobs remove --all -y --app shop", {}, "--app is given twice"),
        ("jobs remove -y --task other --task charge", {}, "only once"),
        ("jobs remove -y --archived --not-archived", {}, "only once"),
        ("jobs remove -y --all --task charge", {}, "either job ids"),
        ("jobs remove -y --arg a=1 --arg a=2", {}, "given twice"),
        ("jobs remove -y --until 6M", {}, "6m for minutes, or days, such as 180d"),
        ("jobs remove -y --until 0.5", {}, "no unit"),
        ("jobs remove -y --until 6mo", {}, "such as 180d"),
        ("enqueue charge --delay 1M", {}, "minutes or months"),
        ("worker shop --app other", {}, "--app is given twice"),
        ("worker --reload --until-empty", {}, "--reload takes none"),
        ("worker --queue=", {}, "It is empty"),
        ("worker --max-memory 536870912", {}, "bytes or megabytes"),
    ],
)
def test_what_would_be_ignored_or_misread_is_refused(app, charge, words, env, message):
    charge.enqueue()
    assert message in run(*words.split(), code=2, **env)
    assert app.jobs.count() == 1


@on_each_engine
def test_a_value_that_agrees_with_the_app_is_harmless(app, backend, charge):
    assert app.namespace == backend.namespace  # though the app was given only a Store
    run("stats", TREADLE_URL=backend.url, TREADLE_NAMESPACE=backend.namespace, TREADLE_PORT="80")
    run("stats", TREADLE_STORE=backend.url)
    run("--app", "shop", "stats", "--store", backend.url, "--namespace", backend.namespace)


@on_one_store
def test_a_variable_that_the_app_reads_for_another_purpose_is_refused(charge, tmp_path):
    source = "import os, treadle\nlabel = os.environ['TREADLE_NAMESPACE']\napp = treadle.App('memory://')"
    (tmp_path / "derived.py").write_text(source)
    try:
        assert "rename it" in run("health", code=2, TREADLE_APP="derived", TREADLE_NAMESPACE="staging")
    finally:
        sys.modules.pop("derived")


@on_one_store
@pytest.mark.parametrize("number", ["12345678901234567.89", "19.90", "1E+400", "1.5E-7", "0.1", str(10**30 + 1)])
def test_a_decimal_keeps_every_digit(charge, number):
    run("enqueue", "charge", "--arg", f"amount={number}")
    run("enqueue", "charge", f'{{"amount": {number}, "rate": 0.50}}')
    run("enqueue", "-f", "-", input=f'[{{"task": "charge", "args": {{"amount": {number}}}, "delay": 1.50}}]')
    assert [str(job.args["amount"]) for job in charge.jobs] == [number] * 3


@on_one_store
def test_other_numbers_are_kept_or_refused(app, backend, charge):
    run("enqueue", "charge", '{"count": 1.2345678901234567891e19, "note": [1.50, 1e3], "rate": 0.10000000000000001}')
    assert (
        charge.jobs.take(1)[0].args.items()
        >= {"count": 12345678901234567891, "note": [1.5, 1000.0], "rate": 0.1}.items()
    )
    for given in "note=12345678901234567.89", "rate=1e400":
        assert "more digits than a float" in run("enqueue", "charge", "--arg", given, code=1)
    run("migrate")
    where = "--store", backend.url, "--namespace", backend.namespace
    assert "double quotes" in run("enqueue", "charge", "--arg", "amount=12345678901234567.89", *where, code=1)
    run("enqueue", "charge", "--arg", f"amount={10**30 + 1}", *where)
    assert app.tasks["charge"].jobs.filter(args={"amount": Decimal(10**30 + 1)}).count() == 1


@on_one_store
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", ['\r\n[\r\n {"count": 1},\r\n {"count": 2}\r\n]\r\n', '{\n "count": 1\n}\n\n{"count": 2}']
)
def test_a_file_is_read_as_people_save_it(charge, text, encoding):
    assert run("enqueue", "charge", "-f", "-", input=text.encode(encoding)) == "Enqueued 2.\n"
    assert [job.args["count"] for job in charge.jobs] == [2, 1]


@on_one_store
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{}\n{"count": 1, "count": 2}', "line 2: An object has the key 'count' twice"),
        ('[{"rate": NaN}]', "NaN is not a JSON number"),
        ('[{}, {"cuont": 1}]', "Item 2 of"),
        ("[{}]\n[{}]", "Line 1 of"),
        ('{}\n\n{"count": 1\n{}', "line 3 is not JSON"),
    ],
)
def test_a_bad_file_stores_nothing(charge, text, message):
    assert message in run("enqueue", "charge", "-f", "-", input=text, code=1)
    assert charge.jobs.count() == 0
