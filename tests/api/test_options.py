import math
import runpy
from contextlib import closing
from datetime import UTC, datetime

import pytest

from treadle import App, Backoff, InvalidArguments, InvalidOption

from .handlers import add

FOR_ANY_JOB = [
    ({"priorty": 1}, "Did you mean 'priority'"),
    ({"max_retries": 1}, "Did you mean 'attempts'"),
    ({"queue": ""}, "queue"),
    ({"queue": "a\0b"}, "control"),
    ({"priority": 1.5}, "whole number"),
    ({"priority": 2**31}, "whole number"),
    ({"attempts": 0}, "from 1"),
    ({"attempts": True}, "whole number"),
    ({"backoff": 5}, "Backoff.fixed"),
    ({"timeout": 0}, "more than 0"),
    ({"timeout": "5s"}, "seconds or a timedelta"),
    ({"expires": math.nan}, "expires"),
    ({"keep": -1}, "0 or more"),
    ({"archive": "yes"}, "True or False"),
]
FOR_ONE_JOB = [
    ({"at": datetime(2030, 1, 1)}, "naive"),
    ({"at": datetime(2030, 1, 1, tzinfo=UTC), "delay": 1}, "not both"),
    ({"delay": math.inf}, "delay"),
    ({"id": 7}, "string"),
    ({"id": "x" * 1000}, "characters"),
    ({"meta": {"a": 1}}, "strings"),
    ({"retry_on": (OSError,)}, "where the task is declared"),
]


def test_a_bad_option_is_caught_by_the_usual_names():
    assert {InvalidArguments, ValueError, TypeError} <= set(InvalidOption.__mro__)


@pytest.mark.parametrize(("options", "message"), [*FOR_ANY_JOB, ({"delay": 1}, "using"), ({"retry_on": 3}, "classes")])
def test_bad_options_fail_where_they_are_declared(local, options, message):
    with pytest.raises(InvalidOption, match=message):
        local.task(**options)(add)
    with pytest.raises(InvalidOption):
        App("memory://", defaults=options)
    assert not local.tasks


@pytest.mark.parametrize(("options", "message"), FOR_ANY_JOB + FOR_ONE_JOB)
def test_bad_options_fail_at_the_call(local, options, message):
    with pytest.raises(InvalidOption, match=message):
        local.task(add).using(**options)
    with pytest.raises(InvalidOption, match=message):
        local.enqueue("add", {"a": 1}, **options)
    assert local.jobs.count() == 0


@pytest.mark.parametrize("options", [{"delay": -1}, {"max": "1h"}, {"jitter": 1.5}, {"jitter": math.nan}])
def test_a_bad_backoff_is_refused(options):
    with pytest.raises(InvalidOption, match=next(iter(options))):
        Backoff.exponential(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concurrency": 0}, "concurrency"),
        ({"lease": 0}, "lease"),
        ({"poll": -1}, "poll"),
        ({"grace": "long"}, "grace"),
        ({"queues": [""]}, "queue"),
    ],
)
def test_bad_worker_options_are_refused(local, options, message):
    local.task(add)
    with pytest.raises(InvalidOption, match=message):
        local.worker(**options)


@pytest.mark.parametrize(
    ("store", "options", "message"),
    [
        ("sqlit:///jobs.db", {}, "Did you mean 'sqlite'"),
        ("jobs.db", {}, "sqlite:///jobs.db"),
        ("sqlite://jobs.db", {}, "relative path"),
        ("broadcast://", {}, "NAME"),
        ("mongo://ann:hunter2@db/jobs", {}, "no store 'mongo'"),
        (42, {}, "URL"),
        ("memory://", {"namespace": "a; b"}, "namespace"),
        ("memory://", {"max_payload": 0}, "max_payload"),
    ],
)
def test_a_bad_app_is_refused(store, options, message):
    with pytest.raises(InvalidOption, match=message) as caught:
        App(store, **options)
    assert "hunter2" not in str(caught.value)


def test_the_environment_names_the_store_which_opens_at_first_use(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_URL", f"sqlite:///{tmp_path}/named.db")
    with closing(App()) as app:
        declared = app.task(add)
        assert not list(tmp_path.iterdir())
        declared.enqueue(1)
    assert (tmp_path / "named.db").stat().st_mode & 0o077 == 0


def make_default_app(folder):
    folder.mkdir()
    (folder / "jobs.py").write_text("from treadle import App\napp = App()\napp.stats()\napp.close()\n")
    runpy.run_path(str(folder / "jobs.py"))


def test_the_default_store_is_beside_the_module(tmp_path, monkeypatch):
    monkeypatch.delenv("TREADLE_URL", raising=False)
    monkeypatch.chdir(tmp_path)
    make_default_app(tmp_path / "project")
    assert list(tmp_path.rglob("treadle.db")) == [tmp_path / "project" / "treadle.db"]


def test_an_installed_module_has_no_default_store(tmp_path, monkeypatch):
    monkeypatch.delenv("TREADLE_URL", raising=False)
    with pytest.raises(InvalidOption, match="TREADLE_URL"):
        make_default_app(tmp_path / "site-packages")
