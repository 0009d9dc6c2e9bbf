"""An action does what it asked about, once."""

import threading

import pytest
from click.testing import CliRunner
from support.waiting import until

from treadle.cli import main

from .conftest import fields, mounted, on_each_store, on_sqlite


@pytest.fixture
def echo(app):
    return app.task(lambda: "done", name="echo", attempts=1)


def press(client, action, shown, **more):
    return client.post("/change/jobs", data={"action": action, "id": shown, **more})


def shown(client, job):
    return fields(client.get(f"/jobs/{job.id}"))["id"][0]


@on_each_store
@pytest.mark.parametrize(("action", "done"), [("remove", "Removed"), ("retry", "Retried")])
def test_a_bulk_action_takes_the_counted_jobs_once_in_any_process(app, clock, echo, action, done):
    # The clock stands still, so no time tells these jobs apart.
    same, again, reused, late = (echo.using(id=id).enqueue() for id in ("same", "again", "reused", "late"))
    for job in same, again, reused:
        job.fail("before")
    form = fields(mounted(app).get("/confirm", params={"action": action, "state": "failed"})) | {"action": action}
    again.retry()
    reused.remove()
    for job in again, late, echo.using(id="reused").enqueue():
        job.fail("after")
    assert f"{done} 1 job. Left 2 jobs" in mounted(app).post("/change/matching", data=form).text
    assert {job.id for job in app.jobs.filter(state="failed")} == {"again", "reused", "late"}
    same.fail("once more")
    assert "Nothing was changed. Left 3 jobs" in mounted(app).post("/change/matching", data=form).text
    assert not app.jobs.filter(state="ready").count()


@on_sqlite
def test_the_count_leaves_out_what_the_action_cannot_change(app, echo):
    client = mounted(app)
    echo.enqueue()
    app.worker().run_once()
    echo.enqueue()
    echo.using(queue="other").enqueue()
    assert "Cancel 2 jobs?" in client.get("/confirm?action=cancel").text
    assert "Retry 2 jobs?" in client.get("/confirm?action=retry").text
    assert "erases their results" in client.get("/confirm?action=retry&state=completed").text
    assert "which queue?" in client.get("/confirm?action=move").text
    assert "Move 1 job?" in client.get("/confirm?action=move&to=other").text


@on_sqlite
def test_a_button_acts_only_on_the_state_that_it_showed(app, clock, echo):
    client, job = mounted(app), echo.enqueue()
    job.fail("first")
    stale = shown(client, job)
    assert "Retried 1 job." in press(client, "retry", stale).text
    job.fail("second")
    assert "has changed since the page showed it, and is now failed" in press(client, "retry", stale).text
    job.retry()
    app.worker().run_once()
    assert "is now completed" in press(client, "retry", stale).text
    question = press(client, "retry", shown(client, job))
    assert "erases its result" in question.text and job.info().result == "done"
    assert "Retried 1 job." in client.post("/change/jobs", data=fields(question) | {"action": "retry"}).text
    job.remove()
    assert "no longer exists" in press(client, "cancel", stale).text


@on_sqlite
def test_a_job_that_only_fell_due_is_still_cancelled(app, clock, echo):
    client, job = mounted(app), echo.using(delay=5, queue="unserved").enqueue()
    before = shown(client, job)
    clock.advance(6)
    app.worker(queues=["default"]).run_once()
    assert job.info().state == "ready"
    assert "Cancelled 1 job." in press(client, "cancel", before).text


@on_sqlite
def test_a_running_job_is_only_asked_to_stop(app, backend):
    client, release = mounted(app), threading.Event()
    slow = app.task(lambda: release.wait(30), name="slow")
    jobs = [slow.using(id=id).enqueue() for id in "abc"]
    where = "--store", backend.url, "--namespace", backend.namespace
    with app.worker(concurrency=3):
        try:
            until(lambda: app.stats().counts["running"] == 3)
            text = press(client, "remove", shown(client, jobs[0])).text
            assert ">Asked 1 running job to stop.<" in text
            assert CliRunner().invoke(main, ["jobs", "cancel", "b", *where]).output == "Asked 1 running job to stop.\n"
            slow.using(delay=60).enqueue()
            said = CliRunner().invoke(main, ["jobs", "cancel", "--all", "--yes", *where]).output
            assert "Cancelled 1 job. Asked 1 running job to stop." in said
        finally:
            release.set()
    assert "Asked" not in client.get("/").text


@on_sqlite
@pytest.mark.parametrize(
    ("path", "form"),
    [("jobs", {"id": "a"}), ("matching", {}), ("matching", {"counted": "[]"}), ("matching", {"changed": "x"})],
)
def test_a_form_that_does_not_say_what_it_showed_changes_nothing(app, echo, path, form):
    echo.using(id="a").enqueue()
    assert mounted(app).post(f"/change/{path}", data={"action": "remove", **form}).status_code == 400
    assert app.jobs.count() == 1
