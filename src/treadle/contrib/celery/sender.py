"""Stores Celery's messages as jobs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict
from datetime import UTC, datetime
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
from treadle.contrib.celery.messages import META, Message
from treadle.contrib.celery.once import next_job_id
from treadle.contrib.celery.outages import despite_outage
from treadle.contrib.celery.sent_jobs import note_job
from treadle.contrib.celery.stopping import refuse_if_stopped
from treadle.extensions import enqueue_as_continuation, for_enqueue_only, is_in_transaction, new_id

_AT_ONCE = 1e-6  # seconds; the least that `expires` takes
_held: ContextVar[list[tuple[Message, Sequence[str]]] | None] = ContextVar("treadle_celery_held_retries", default=None)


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
        if job and (held := _held.get()) is not None and is_in_transaction(self._app):
            held.append((message, queues))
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

    @contextmanager
    def keeping_retries(self) -> Iterator[None]:
        """Holds back a retry that the block's task sends inside a transaction, and sends it after the block.

        `self.retry` raises, which rolls that transaction back, and would take the retry with it.
        """
        held: list[tuple[Message, Sequence[str]]] = []
        token = _held.set(held)
        try:
            yield
        finally:
            _held.reset(token)
        for message, queues in held:
            self.send(message, queues)

    def _job_carried_on_by(self, message: Message) -> RunningJob | None:
        """The running job, if it is a tick of beat, or if the message is its retry or its replacement."""
        try:
            job = current_job()
        except TreadleError:  # no handler is running
            return None
        return job if job.correlation_id == message.id or job.task == tick_task_name(self._celery_app) else None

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
