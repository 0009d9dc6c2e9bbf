"""Stores Celery's messages as jobs."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from typing import Any

from celery import Celery

from treadle import (
    App,
    Call,
    EnqueueOptions,
    JobOptions,
    RunningJob,
    Task,
    TreadleError,
    UnknownTask,
    current_job,
    task,
)
from treadle.contrib.celery.beat import tick_task_name
from treadle.contrib.celery.held_sends import hold
from treadle.contrib.celery.messages import META, Message
from treadle.contrib.celery.once import next_job_id
from treadle.contrib.celery.outages import despite_outage
from treadle.contrib.celery.sent_jobs import note_job
from treadle.contrib.celery.stopping import refuse_if_stopped
from treadle.extensions import enqueue_as_continuation, for_enqueue_only, new_id

_AT_ONCE = 1e-6  # seconds; the least that `expires` takes


class Sender:
    """Makes a new job of each message, under its task's name. `options` are those that every such job has."""

    def __init__(self, celery_app: Celery, app: App, options: JobOptions) -> None:
        self._celery_app = celery_app
        self._app = app
        self._options = options
        self._unknown: dict[str, Task[..., Any]] = {}

    def send(self, message: Message, queues: Sequence[str]) -> None:
        """Stores a job in each of the queues, all or none."""
        refuse_if_stopped()
        job = self._job_carried_on_by(message)
        if job and hold(self._app, partial(self.send, message, queues)):
            return
        ids = {queue: next_job_id() or new_id() for queue in queues}  # so that another try stores no second job

        def enqueue() -> None:
            calls = [self._prepare(message, self._options_of(message, queue, id)) for queue, id in ids.items()]
            if job:
                enqueue_as_continuation(self._app, job, calls)
            else:
                self._app.enqueue_many(calls)

        despite_outage(self._app, enqueue)
        for id in ids.values():
            note_job(message.id, id)

    def _job_carried_on_by(self, message: Message) -> RunningJob | None:
        """The running job, if it is a tick of beat, or if the message is its retry or its replacement's next task."""
        try:
            job = current_job()
        except TreadleError:  # no handler is running
            return None
        is_replacement = message.headers.get("replaced_task_nesting") and not message.headers.get("group")
        is_tick = job.task == tick_task_name(self._celery_app)
        return job if job.correlation_id == message.id or is_replacement or is_tick else None

    def _prepare(self, message: Message, options: EnqueueOptions) -> Call[Any]:
        name = message.headers["task"]
        try:
            return self._app.prepare(name, asdict(message), **options)
        except UnknownTask:  # the job waits for a worker that has the task
            if name not in self._unknown:
                self._unknown[name] = for_enqueue_only(self._app, task(_parameters, name=name, **self._options))
            return self._unknown[name].using(**options).prepare(**asdict(message))

    def _options_of(self, message: Message, queue: str, id: str) -> EnqueueOptions:
        celery_app, headers, now = self._celery_app, message.headers, datetime.now(UTC)
        options = EnqueueOptions(
            id=id,
            queue=queue,
            priority=-message.priority if _runs_highest_first(celery_app) else message.priority,
            correlation_id=message.id,
            meta=META | {"celery_retries": str(headers.get("retries") or 0)},
        )
        # Celery made a countdown into a time by this machine's clock, which need not be the store's or a sandbox's.
        due = max(message.time("eta", celery_app) or now, now)
        if due > now:
            options["delay"] = due - now
        if expires := message.time("expires", celery_app):
            options["expires"] = max((expires - due).total_seconds(), _AT_ONCE)
        if limit := (headers.get("timelimit") or [None])[0]:
            options["timeout"] = limit
        return options


def _runs_highest_first(celery_app: Celery) -> bool:
    """Whether the configured broker is RabbitMQ, which is Celery's default. On Redis, 0 runs first."""
    conf = celery_app.conf
    urls = conf.broker_transport or conf.broker_write_url or "amqp"
    return str(urls if isinstance(urls, str) else urls[0]).startswith(("amqp", "pyamqp", "librabbitmq"))


def _parameters(body: str, envelope: str) -> None:
    """The signature of an adopted task, for a process that lacks its code."""
