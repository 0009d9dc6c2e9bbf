"""Runs on versions 2 and 3 of sentry-sdk. Events go to a transport of the test's own."""

import asyncio
import json
import logging
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from contextvars import Context
from pathlib import Path

import pytest
import sentry_sdk
from celery import Celery
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.integrations.logging import LoggingIntegration

from treadle import App, Backoff, Retry, current_job
from treadle.contrib.celery import adopt
from treadle.contrib.sentry import TreadleIntegration

IS_VERSION_2 = sentry_sdk.VERSION.startswith("2.")
TRACE = "7" * 32


class Sent(sentry_sdk.Transport):
    def __init__(self):
        super().__init__()
        self.events, self._spans = [], []

    def capture_envelope(self, envelope):
        for item in envelope.items:
            body = json.loads(item.get_bytes())
            if item.type == "event":
                self.events.append(body)
            elif item.type == "transaction":
                trace = body["contexts"]["trace"]
                self._spans.append((body["transaction"], trace["trace_id"], trace["status"] == "ok"))
            elif item.type == "span":
                self._spans += [
                    (each["name"], each["trace_id"], each["status"] == "ok")
                    for each in body["items"]
                    if each["is_segment"]
                ]

    def spans(self):
        sentry_sdk.flush()
        return sorted(self._spans)

    def summary(self):
        return sorted(map(summary, self.events))


def summary(event):
    return event["transaction"], event["exception"]["values"][-1]["type"], event["level"]


@pytest.fixture
def start():
    def start(*integrations, **options):
        integrations = [*(integrations or [TreadleIntegration()]), LoggingIntegration(event_level=logging.ERROR)]
        sentry_sdk.init(transport=(sent := Sent()), integrations=integrations, default_integrations=False, **options)
        return sent

    yield start
    sentry_sdk.get_client().close()
    sentry_sdk.get_global_scope().set_client(None)


@pytest.fixture
def app():
    return App("memory://", defaults={"attempts": 1, "backoff": Backoff.fixed(0)})


def leave_traces(name):
    sentry_sdk.set_user({"id": name})
    sentry_sdk.set_tag(name, "yes")
    sentry_sdk.add_breadcrumb(message=name)
    raise ValueError(name)


@pytest.mark.parametrize("has_async_middleware", [False, True])
def test_each_failure_is_one_event_with_only_its_own_data(app, start, has_async_middleware):
    sent = start()

    @app.task(name="after")
    def after(job_id: str) -> None:
        leave_traces("after")

    @app.task(name="plain", on_failure=after, queue="mail")
    def plain() -> None:
        leave_traces("plain")

    @app.task(name="async")
    async def on_loop() -> None:
        leave_traces("async")

    @app.batch(2, wait=5, name="batch")
    def batch(items: list[int]) -> None:
        leave_traces("batch")

    @app.task(name="logged")
    def logged() -> None:
        try:
            leave_traces("logged")
        except ValueError:
            logging.getLogger("shop").exception("It failed")
            raise

    if has_async_middleware:

        @app.middleware
        async def nothing(job):
            yield

    job = plain.enqueue()
    on_loop.enqueue(), batch.enqueue(1), batch.enqueue(2), logged.enqueue()
    app.worker(concurrency=1).drain(30)

    names = ["after", "async", "batch", "logged", "plain"]
    assert sent.summary() == [(name, "ValueError", "error") for name in names]
    for event in sent.events:
        name = event["transaction"]
        assert event["user"] == {"id": name}
        assert [tag for tag in event["tags"] if tag in names] == [name]
        assert [crumb["message"] for crumb in event["breadcrumbs"]["values"]] == [name]
    tags = next(event["tags"] for event in sent.events if event["transaction"] == "plain")
    assert (tags["treadle.job_id"], tags["treadle.queue"], str(tags["treadle.attempt"])) == (job.id, "mail", "1")
    assert len({event["contexts"]["trace"]["trace_id"] for event in sent.events}) == 1


@pytest.mark.parametrize("retries", [False, True])
def test_what_retries_timeouts_and_control_flow_send(app, start, retries):
    sent = start(TreadleIntegration(retries=retries))

    @app.task(name="flaky", attempts=2)
    def flaky() -> None:
        raise KeyError

    @app.task(name="slow", attempts=2, timeout=0.02)
    async def slow() -> None:
        await asyncio.sleep(30)

    @app.task(attempts=3)
    async def calm() -> None:
        if (job := current_job()).attempt == 1:
            raise Retry
        await app.job(job.id).acancel()
        await asyncio.sleep(30)

    @app.task(attempts=2)
    def sleepy() -> None:
        current_job().sleep("nap", 0.01)

    jobs = [task.enqueue() for task in (flaky, slow, calm, sleepy)]
    with app.worker():
        while any(job.info().finished_at is None for job in jobs):
            time.sleep(0.02)
    assert [job.info().state for job in jobs] == ["failed", "failed", "cancelled", "completed"]
    assert sent.summary() == [
        ("flaky", "KeyError", "error"),
        *[("flaky", "KeyError", "warning")] * retries,
        ("slow", "TimeoutError", "error"),
        ("slow", "TimeoutError", "warning"),
    ]


def test_the_trace_goes_through_retries_children_chains_and_on_failure(app, start):
    sent = start(traces_sample_rate=1.0)

    @app.task(name="leaf")
    async def leaf(job_id: str) -> None: ...

    @app.task(name="root", attempts=2, on_failure=leaf)
    def root() -> None:
        if current_job().attempt == 1:
            leaf.using(after=[leaf.prepare("first")]).enqueue("second")
        raise ValueError

    def request():
        sentry_sdk.continue_trace({"sentry-trace": f"{TRACE}-{'1' * 16}-1"})
        root.enqueue()

    Context().run(request)
    app.worker().drain(30)
    assert sent.spans() == [("leaf", TRACE, True)] * 3 + [("root", TRACE, False)] * 2
    assert [event["contexts"]["trace"]["trace_id"] for event in sent.events] == [TRACE]


def test_jobs_with_no_trace_each_start_one(app, start):
    @app.task
    def fail() -> None:
        raise ValueError

    fail.enqueue(), fail.enqueue()
    sent = start()
    app.worker().drain(30)
    assert len({event["contexts"]["trace"]["trace_id"] for event in sent.events}) == 2


@pytest.mark.parametrize("allowed", [False, True])
def test_arguments_are_sent_only_if_sentry_allows_it(app, start, allowed):
    if IS_VERSION_2:
        sent = start(send_default_pii=allowed, include_local_variables=False)
    else:
        sent = start(data_collection={"queues": allowed, "stack_frame_variables": False})

    @app.task
    def mail(to: str) -> None:
        raise ValueError

    mail.enqueue(address := "ada@" + "example.com")
    app.worker().drain(30)
    (event,) = sent.events
    assert (address in json.dumps(event)) == allowed


def test_a_lost_job_is_reported_by_whoever_recovers_it(app, start):
    sent = start()

    @app.task(name="lost")
    def lost() -> None: ...

    lost.enqueue()
    assert lost.fetch(lease=0.01)
    time.sleep(0.05)
    app.worker().drain(30)
    assert sent.summary() == [("lost", "WorkerLost", "error")]


def test_with_no_integration_a_job_gets_the_lifespans_scope_and_not_the_last_jobs():
    @contextmanager
    def lifespan(app):
        with sentry_sdk.isolation_scope() as scope:
            scope.set_tag("region", "eu")
            yield

    app = App("memory://", lifespan=lifespan)

    @app.task
    def tag(name: str) -> list[str]:
        sentry_sdk.set_tag(name, "yes")
        return sorted(sentry_sdk.get_isolation_scope().apply_to_event({}, {})["tags"])

    jobs = [tag.enqueue(name) for name in "ab"]
    app.worker(concurrency=1).drain(30)
    assert [job.result() for job in jobs] == [["a", "region"], ["b", "region"]]


def test_a_real_worker_reports_a_crash_and_flushes_before_its_child_exits(tmp_path):
    shutil.copy(Path(__file__).with_name("sentry_app.py"), tmp_path)
    producer = App(f"sqlite:///{tmp_path}/jobs.db")
    producer.task(name="crash", attempts=1)(lambda: None).enqueue()

    @producer.task(name="fail", attempts=1)
    def fail(user: str | None) -> None: ...

    fail.enqueue("ada"), fail.enqueue(None)
    command = [sys.executable, "-m", "treadle", "worker", "sentry_app:app", "--until-empty", "--processes", "1"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    producer.close()
    assert (tmp_path / "events").exists(), done.stderr
    events = [json.loads(line) for line in (tmp_path / "events").read_text().splitlines()]
    assert sorted((*summary(event), str(event.get("user"))) for event in events) == [
        ("crash", "WorkerLost", "error", "None"),
        ("fail", "ValueError", "error", "None"),
        ("fail", "ValueError", "error", "{'id': 'ada'}"),
    ]


def test_an_adopted_celery_task_is_reported_once_beside_sentrys_own_integration(app, start):
    sent = start(TreadleIntegration(), CeleryIntegration(), traces_sample_rate=1.0)
    celery_app = Celery(broker="memory://", set_as_current=False)
    adopt(celery_app, app, isolated=False)

    @celery_app.task(name="divide", throws=(TypeError,), shared=False)
    def divide(by):
        return 1 / by

    @celery_app.task(name="slow", time_limit=0.02, shared=False)
    def slow():
        current_job().wait_for_stop(30)
        raise asyncio.CancelledError  # as an isolated task would get

    divide.delay(0), divide.delay("expected"), slow.delay()
    app.worker().drain(30)
    assert sent.summary() == [("divide", "ZeroDivisionError", "error"), ("slow", "TimeoutError", "error")]
    assert [name for name, _, _ in sent.spans()].count("slow") == 1
