"""The overview, the command line and `blocked_by` never say that all is well when it is not."""

import html
import json
import re
import shutil
import subprocess
import sys
import threading
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner
from support.waiting import until

from treadle import App, ErrorInfo, Ordered
from treadle.cli import main
from treadle.jobs import failures, roster
from treadle.jobs.error_groups import error_group
from treadle.jobs.lost import Attendance
from treadle.stores.types import SECOND, ClaimRequest, LeaseOwner
from treadle.transfer.contents import Namespace, read_all_but_jobs

from .conftest import mounted, on_each_store, on_sqlite

GREEN = "Nothing needs attention"
WORKER = """
import sys, time, treadle
app = treadle.App(sys.argv[1], namespace=sys.argv[2])
app.task(lambda: time.sleep(60), name="slow")
app.worker(lease=30).run()
"""


def nothing(key: str = "") -> None: ...


def treadle(backend, *words):
    return CliRunner().invoke(main, [*words, "--store", backend.url, "--namespace", backend.namespace]).output


def pretend_worker(store, id, claim=0):
    """Leaves in the store what a worker does that is killed after it claims."""
    about = {"host": "there", "pid": 7, "queues": None, "tasks": ["nothing"], "since": 0, "lease": 30 * SECOND}
    owner = LeaseOwner(id, 30 * SECOND, json.dumps(about))
    store.heartbeat(owner)
    roster.join_roster(store, id)
    if claim:
        store.exchange(owner, 1, [], [ClaimRequest(["nothing"], None, claim)])


@on_sqlite
def test_a_killed_worker_is_raised_before_its_lease_ends_and_leaves_a_trace(app, backend):
    job, client = app.task(lambda: None, name="slow").enqueue(), mounted(app)
    with subprocess.Popen([sys.executable, "-c", WORKER, backend.url, backend.namespace]) as process:
        try:
            until(lambda: job.info().state == "running")
            assert GREEN in client.get("/").text and not job.info().lost
        finally:
            process.kill()
    killed_at = app.store.now()
    app.store.clock = lambda: killed_at + 6 * SECOND
    assert len(app.workers()) == 1  # its lease stands
    assert [queue.workers for queue in app.queues()] == [0]
    text = client.get("/").text
    assert f"(pid {process.pid}) was lost" in text and "It holds 1 job" in text and "+ 1 lost" in text
    assert "no worker is running to take it back" in job.info().blocked_by
    for path in "/jobs", f"/jobs/{job.id}", "/workers":
        assert 'class="badge lost"' in (text := client.get(path).text) and 'class="badge running"' not in text

    app.store.clock = lambda: killed_at + 40 * SECOND
    with app.worker():
        job.result(timeout=30)
    assert "Other workers took back 1 job" in client.get("/").text
    app.store.clock = lambda: killed_at + 7200 * SECOND
    assert GREEN in client.get("/").text
    assert client.get("/workers").text.count("badge lost") == 1  # the worker that shut down left no trace


@on_each_store
def test_the_command_line_shows_lost_workers_and_jobs(app, backend):
    job, then = app.task(nothing).enqueue(), app.store.now() - 60 * SECOND
    app.store.clock = lambda: then + 60 * SECOND
    pretend_worker(app.store, "busy", claim=1)
    app.store.clock = lambda: then
    pretend_worker(app.store, "busy")
    pretend_worker(app.store, "idle")
    app.store.clock = None
    said = treadle(backend, "status")
    assert "It holds 1 job" in said and "It held no job" in said and "No worker is running" in said
    assert re.search(r"default +lost ", treadle(backend, "jobs", "list"))
    assert re.search(r"state +lost\n", treadle(backend, "jobs", "show", job.id))
    assert re.search(r"Lost workers:.*busy .* 1 +0 ", treadle(backend, "workers"), re.DOTALL)
    assert "was lost" in treadle(backend, "health")


@on_sqlite
def test_an_idle_worker_is_lost_only_once_its_slower_heartbeat_is_overdue(app, clock):
    task, client = app.task(nothing), mounted(app)
    pretend_worker(app.store, "idle")
    clock.advance(9)
    job = task.enqueue()
    app.store.exchange(LeaseOwner("idle", 30 * SECOND), 1, [], [ClaimRequest(["nothing"], None, 1)])
    assert GREEN in client.get("/").text and not job.info().lost
    clock.advance(7)
    assert "was lost" in client.get("/").text


@on_sqlite
def test_the_trace_of_lost_workers_is_bounded(store, clock):
    for number in range(roster.MAX_LOST + 5):
        pretend_worker(store, f"worker-{number}")
        clock.advance(31)
    assert len(store.records(roster.ROSTER)) == roster.MAX_LOST + 1
    clock.advance(8 * 86_400)
    pretend_worker(store, "last")
    assert list(store.records(roster.ROSTER)) == ["last"]


@on_sqlite
def test_a_fetched_job_is_not_lost_for_want_of_heartbeats(app, clock):
    task = app.task(nothing)
    job = task.enqueue()
    task.fetch(1, lease=600)
    clock.advance(60)
    assert not job.info().lost and GREEN in mounted(app).get("/").text


@on_sqlite
def test_an_overdue_schedule_is_a_problem(app, clock):
    app.task(nothing, schedule="0 * * * *")
    app.worker().run_once()
    assert "is overdue" not in mounted(app).get("/").text
    clock.advance(7200)
    assert "Schedule nothing is overdue" in mounted(App(app.store)).get("/").text


@on_sqlite
def test_archived_failures_hide_no_older_one(app, monkeypatch):
    task, client = app.task(nothing), mounted(app)
    app.enqueue_many(task.using(queue="old").prepare() for _ in range(150))
    app.enqueue_many(task.prepare() for _ in range(400))
    app.jobs.fail("broken")
    app.jobs.filter(queue="default").archive()
    assert "nothing: 150 jobs failed" in client.get("/").text

    monkeypatch.setattr(failures, "MAX_SCANNED", 400)
    text = client.get("/").text
    assert "Older failed jobs may need attention" in text and GREEN not in text
    text = client.get("/failures").text
    assert "No failed jobs" not in text
    assert "at least 150 jobs failed" in client.get("/failures?" + re.search(r"before=\d+", text)[0]).text
    assert client.get("/failures?before=x").status_code == 400


@on_each_store
def test_the_overview_reads_past_archived_failures_and_starts_again_at_a_new_one(app, backend, monkeypatch):
    monkeypatch.setattr(failures, "MAX_SCANNED", 2)
    task, client = app.task(nothing), mounted(app)
    oldest, *newer = app.enqueue_many(task.prepare() for _ in range(6))
    app.jobs.fail("broken")
    for job in newer:
        job.archive()

    def updates(count):
        texts = [client.get("/").text for _ in range(count)]
        return [re.search(rf"{GREEN}|1 job failed|Only the newest \d", text)[0] for text in texts]

    assert updates(4) == ["Only the newest 2", "Only the newest 4", "1 job failed", "1 job failed"]
    assert "1 job failed" in treadle(backend, "status")
    oldest.archive()
    assert updates(2) == [GREEN, GREEN] and GREEN in treadle(backend, "status")
    (new := task.enqueue()).fail("broken")
    assert updates(1) == ["1 job failed"]
    new.remove()
    assert updates(3) == ["Only the newest 2", "Only the newest 4", GREEN]


@on_each_store
def test_an_archived_job_that_fails_again_is_a_problem_until_it_is_archived_again(app):
    @app.task(attempts=1)
    def broken() -> None:
        raise ValueError("still")

    cause, left, client = broken.enqueue(), broken.enqueue(), mounted(app)
    dependant = broken.using(after=[cause]).enqueue()
    app.worker().drain()
    assert app.jobs.archive() == 3 and GREEN in client.get("/").text

    cause.retry()
    app.worker().drain()
    text = client.get("/").text
    assert "1 job failed with ValueError" in text and "1 job failed with DependencyFailed" in text
    redrive = html.unescape(re.search(r'href="/ops/queue([^"]*)">Redrive<', text)[1])
    assert "Retry 1 job?" in client.get(redrive).text
    assert [">Archive<" in client.get(f"/jobs/{job.id}").text for job in (cause, left)] == [True, False]
    assert {job.id for job in app.jobs.filter(archived=True, dismissed=False)} == {cause.id, dependant.id}
    assert app.jobs.archive() == 2 and GREEN in client.get("/").text


@on_sqlite
def test_the_overview_never_reads_past_an_archived_job_that_blocks_a_key(app, monkeypatch):
    monkeypatch.setattr(failures, "MAX_SCANNED", 2)
    task, ordered = app.task(nothing), app.task(nothing, name="ordered", limits=[Ordered(per="key")])
    app.enqueue_many([task.prepare(), task.prepare(), ordered.prepare("a"), task.prepare(), task.prepare()])
    app.jobs.fail("broken")
    app.jobs.archive()
    client = mounted(app)
    assert ["A failed job blocks" in client.get("/").text for _ in range(3)] == [False, True, True]


@on_sqlite
def test_each_error_has_its_own_group_and_redrive(app):
    task = app.task(nothing)
    for reason in "order 17 has no address", "order 4711 has no address", "the card was declined":
        task.enqueue().fail(reason)
    text = mounted(app).get("/failures").text
    assert "2 jobs failed with Fail" in text and "1 job failed with Fail" in text
    larger, smaller = re.findall(r'href="[^"]*/confirm\?([^"]*error_group=(\w+)[^"]*)"', text)
    assert "Retry 1 job?" in mounted(app).get("/confirm?" + html.unescape(smaller[0])).text
    assert app.jobs.filter(error_group=larger[1]).retry() == 2
    assert [job.errors[-1].message for job in app.jobs.filter(state="failed")] == ["the card was declined"]


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("took 1.5 s", "took 20 s", True),
        ("no user 550e8400-abcd-41d4-a716-446655440000", "no user 123e4567-e89b-12d3-beef-426614174000", True),
        ("no such customer: cus_Nf8rFeUf", "no such customer: cus_9s6XKzkN", True),
        ("ada@example.com bounced", "bo.b@example.org bounced", True),
        ("<Row at 0x7f3a> of [1, 2]", "<Row at 0xffff01> of [-3]", True),
        ("7 " * 3000, "4711 " * 3000, True),
        ("'address1'", "'surname1'", False),
        ("bad \ud800", "", False),
        ("HTTP 404 for customer 7", "HTTP 503 for customer 7", False),
        ("Error code: 429", "Error code: 401", False),
        ("HTTP Error 503 for customer 404", "HTTP Error 503 for customer 500", True),
        ("no zip code 40210", "no zip code 50667", True),
    ],
    ids=range(12),
)
def test_messages_that_differ_only_in_ids_and_numbers_are_one_error(one, other, is_same):
    first, second = (error_group([ErrorInfo(1, datetime.now(UTC), "KeyError", text, "")]) for text in (one, other))
    assert (first == second) is is_same


@on_each_store
def test_healthy_backlogs_hide_no_blocked_key(app):
    task = app.task(nothing, limits=[Ordered(per="key")])
    front = task.enqueue("stuck")
    task.enqueue("stuck")
    front.fail("broken")
    front.archive()
    app.enqueue_many(task.prepare(str(key)) for key in range(55) for _ in range(3))
    assert len(task.fetch(100)) == 55
    assert re.search("A failed job blocks .*stuck", mounted(app).get("/").text)


@on_sqlite
def test_a_due_job_says_what_keeps_it_from_starting(app, clock):
    job = app.task(nothing).using(delay=10).enqueue()
    assert job.info().blocked_by is None
    clock.advance(30)
    assert job.info().blocked_by == "no worker runs task 'nothing'"
    app.queue("default").pause()
    text = html.unescape(mounted(app).get(f"/jobs/{job.id}").text)
    assert "queue 'default' is paused" in text and "It is due" not in text


@on_sqlite
def test_a_dependant_names_the_cause_and_never_a_finished_job(app):
    task = app.task(nothing)
    first, second = task.enqueue(), task.enqueue()
    last = task.using(after=[first, second]).enqueue()
    one, other = task.fetch(2)
    one.complete(None)
    assert last.info().blocked_by == f"job {other.id} of nothing, which is running"
    other.complete(None)
    assert last.info().blocked_by == "a worker to follow up on the jobs that it waited for, and no worker is running"
    behind = task.using(after=[task.enqueue()]).enqueue()
    assert behind.info().blocked_by.endswith("which is ready (no worker runs task 'nothing')")


@on_sqlite
def test_a_ready_job_says_that_all_slots_are_busy(app):
    release = threading.Event()
    task = app.task(lambda: release.wait(30), name="hold")
    first, second = task.enqueue(), task.enqueue()
    with app.worker(concurrency=1):
        until(lambda: first.info().state == "running")
        reason = second.info().blocked_by
        release.set()
    assert reason.startswith("all slots are busy")


@on_sqlite
def test_a_store_that_is_nearly_full_is_a_problem(app, backend, tmp_path, monkeypatch):
    app.migrate()
    usage = shutil.disk_usage(tmp_path)._replace(total=1 << 40, free=30 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "The store needs attention" in mounted(app).get("/").text
    assert "The store needs attention" in treadle(backend, "status")


def test_a_copy_takes_the_trace_of_recovered_jobs_and_makes_no_live_worker_lost():
    old, new = App("memory://"), App("memory://")
    job = old.task(nothing).enqueue()
    pretend_worker(old.store, "dead", claim=1)
    pretend_worker(old.store, "live")
    roster.note_recovered(old.store, [old.store.get([job.id])[job.id]])
    for part in read_all_but_jobs(Namespace(old.store, "old")):
        new.store.restore(part)
    assert [(each.id, each.recovered) for each in Attendance(new.store).lost_workers()] == [("dead", 1)]


@on_sqlite
def test_redrive_is_offered_for_the_cause_and_not_for_its_dependants(app):
    task = app.task(nothing)
    cause = task.enqueue()
    task.using(after=[cause]).enqueue()
    cause.fail("broken")
    app.worker().drain()
    text = mounted(app).get("/").text
    assert "failed with DependencyFailed" in text and text.count(">Redrive<") == 1
    assert "error=DependencyFailed" not in re.search(r'href="([^"]*)">Redrive<', text)[1]
