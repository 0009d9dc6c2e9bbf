"""Celery's result backend on a store: states, groups, expiry, and the backend that the project had before."""

import threading
from contextlib import closing
from datetime import timedelta

import pytest
from celery import Celery, states
from celery.app.task import Context
from celery.backends.base import BaseBackend
from celery.exceptions import TimeoutError as CeleryTimeoutError

from treadle import App, StoreUnavailable
from treadle.app import context_of
from treadle.contrib.celery.backend import store_results
from treadle.contrib.celery.records import DUE, PAGE, RESULTS
from treadle.jobs.maintenance import run_maintenance
from treadle.model.logs import flush_logs
from treadle.stores import Contents

on_sqlite = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)


def celery_on(app, **settings):
    celery_app = Celery(set_as_current=False, broker="memory://", fixups=[])
    celery_app.conf.update(settings)
    store_results(celery_app, app)
    return celery_app


def maintain(app):
    return run_maintenance(context_of(app), lambda: True).more


@pytest.mark.parametrize(
    ("settings", "value"),
    [
        ({}, {"text": "a\0\n\ud800é"}),
        ({"result_compression": "gzip"}, [1, None]),
        ({"result_serializer": "pickle", "result_accept_content": ["pickle"]}, {1: {b"\xff"}}),
    ],
)
def test_values_errors_and_groups_come_back(app, settings, value):
    celery_app = celery_on(app, result_extended=True, **settings)
    good, bad = celery_app.AsyncResult("odd id\0" * 99), celery_app.AsyncResult("bad")
    assert (good.state, celery_app.backend.task_result_exists(good.id)) == (states.PENDING, False)
    celery_app.backend.mark_as_done(good.id, value, Context(task="add", args=[1], _children=[bad]))
    celery_app.backend.mark_as_failure(bad.id, KeyError("k"), "the traceback")
    assert (good.get(), good.name, good.args, good.children) == (value, "add", [1], [bad])
    with pytest.raises(KeyError, match="k"):
        bad.get()
    assert bad.traceback == "the traceback"

    celery_app.GroupResult("group", [good, celery_app.AsyncResult("bad")]).save()
    group = celery_app.backend.restore_group("group")
    assert group.get(propagate=False)[0] == value
    group.forget()
    group.delete()
    assert not celery_app.backend.task_result_exists(good.id)
    assert celery_app.backend.restore_group("group") is None
    assert app.store.records(RESULTS) == app.store.records(DUE) == {}


@on_sqlite
@pytest.mark.parametrize(
    ("writes", "final"),
    [
        ([("STARTED", 1), ("RETRY", 0)], "STARTED"),
        ([("FAILURE", 1), ("RETRY", 0)], "FAILURE"),
        ([("STARTED", 1), ("PROGRESS", None), ("RETRY", 0)], "PROGRESS"),
        ([("SUCCESS", 0), ("FAILURE", 1)], "SUCCESS"),
        ([("FAILURE", 0), ("REVOKED", None)], "FAILURE"),
        ([("FAILURE", 2), ("STARTED", 2)], "STARTED"),
        ([("FAILURE", 2), ("SUCCESS", 0)], "SUCCESS"),
    ],
)
def test_which_state_stands(app, writes, final):
    results = celery_on(app).backend
    for state, retries in writes:
        results.store_result(
            "id",
            ValueError() if state in states.EXCEPTION_STATES else 1,
            state,
            request=None if retries is None else Context(retries=retries),
        )
    assert results.get_state("id") == final


def test_a_state_written_between_the_read_and_the_write_is_not_overwritten(app, monkeypatch):
    results, apply = celery_on(app).backend, app.store.apply

    def overtaken(change):
        monkeypatch.undo()
        results.mark_as_done("id", 3, Context(retries=1))
        return apply(change)

    monkeypatch.setattr(app.store, "apply", overtaken)
    results.mark_as_retry("id", ValueError(), request=Context(retries=0))
    assert results.get_result("id") == 3


@on_sqlite
def test_a_write_and_a_wait_try_again_in_an_outage_as_often_as_the_settings_ask(app, monkeypatch):
    lookup, faults = app.store.lookup, []

    def unless_down(keys):
        if faults:
            raise faults.pop()
        return lookup(keys)

    def despite(number, call, *args):
        faults[:] = [StoreUnavailable("It is down.")] * number
        return call(*args)

    monkeypatch.setattr(app.store, "lookup", unless_down)
    patient = celery_on(
        app,
        result_backend_always_retry=True,
        result_backend_max_retries=2,
        result_backend_max_sleep_between_retries_ms=0,
    )
    despite(2, patient.backend.mark_as_done, "id", 3)
    assert despite(2, patient.AsyncResult("id").get) == 3
    for number, celery_app in (3, patient), (1, celery_on(app)):
        with pytest.raises(StoreUnavailable):
            despite(number, celery_app.backend.mark_as_done, "other", 3)


@on_sqlite
def test_get_reports_states_times_out_and_raises_the_error_of_a_parent(app):
    celery_app = celery_on(app)
    results, seen = celery_app.backend, []
    child = celery_app.AsyncResult("child", parent=celery_app.AsyncResult("parent"))
    with pytest.raises(CeleryTimeoutError):
        child.get(timeout=0, interval=60)

    def fail_both():
        results.mark_as_failure("parent", KeyError("the cause"))
        results.mark_as_failure("child", ValueError())

    results.store_result("child", {"done": 1}, "PROGRESS")
    failing = threading.Timer(0.05, fail_both)
    with pytest.raises(KeyError, match="the cause"):
        child.get(
            timeout=30, interval=60, on_message=lambda meta: seen.append(meta["status"]) or seen[1:] or failing.start()
        )
    failing.join()
    assert seen == ["PROGRESS", "FAILURE"]


def test_maintenance_deletes_expired_results_a_page_at_a_time(app, clock):
    results = celery_on(app, result_expires=timedelta(seconds=60), result_failure_expires=600).backend
    for number in range(PAGE + 1):
        results.mark_as_done(f"old-{number}", number)
    results.mark_as_failure("failed", ValueError())
    results.mark_as_started("renewed")
    celery_on(App(app.store), result_expires=None).backend.mark_as_done("kept", 1)
    clock.advance(59)
    results.mark_as_done("renewed", 1)
    assert not maintain(app)
    clock.advance(2)
    assert maintain(app)
    assert len(app.store.records(RESULTS)) == 4
    maintain(app)
    assert [name.rpartition("-")[2] for name in app.store.records(RESULTS)] == ["failed", "kept", "renewed"]
    assert len(app.store.records(DUE)) == 2


def test_results_move_to_another_store_and_expire_there(app, clock):
    celery_on(app, result_expires=60).backend.mark_as_done("id", 3)
    with closing(App("memory://")) as target:
        target.store.clock = clock
        target.store.restore(Contents(records=app.store.dump_records(None, 100)))
        results = celery_on(target).backend
        assert results.get_result("id") == 3
        clock.advance(61)
        maintain(target)
        assert results.get_state("id") == states.PENDING


@on_sqlite
def test_results_of_celerys_own_workers_are_read_from_the_former_backend(app, tmp_path):
    old = Celery(set_as_current=False, broker="memory://", backend=f"file://{tmp_path}", fixups=[])
    new = celery_on(app, result_backend=f"file://{tmp_path}")
    old.backend.mark_as_done("old", 1)
    old.GroupResult("group", [old.AsyncResult("old")]).save()
    new.backend.mark_as_done("new", 2)
    assert new.backend.restore_group("group").get(timeout=5) == [1]
    assert old.AsyncResult("new").state == states.PENDING
    new.AsyncResult("old").forget()
    assert new.AsyncResult("old").state == states.PENDING


@on_sqlite
def test_states_are_copied_to_a_former_backend_that_has_tables(app, monkeypatch):
    rows = []

    class Table(BaseBackend):
        def _store_result(self, task_id, result, status, traceback=None, request=None):
            rows.append((task_id, status, result))

    monkeypatch.setitem(globals(), "Table", Table)
    results = celery_on(app, result_backend=f"{__name__}:Table").backend
    results.mark_as_done("id", 3)
    results.mark_as_retry("id", ValueError())
    assert rows == [("id", "SUCCESS", 3)]


@on_sqlite
def test_a_former_backend_that_is_gone_is_named_once_and_fails_nothing(app, caplog, tmp_path):
    celery_app = celery_on(app, result_backend=f"file://{tmp_path}/gone")
    assert [celery_app.AsyncResult("id").state for _ in range(2)] == [states.PENDING] * 2
    flush_logs()
    assert caplog.text.count("Could not read the backend that result_backend names") == 1
    celery_app.backend.mark_as_done("id", 3)
    assert celery_app.AsyncResult("id").get() == 3
