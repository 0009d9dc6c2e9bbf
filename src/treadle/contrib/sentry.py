"""Sentry's integration: a scope and a transaction for each attempt, and an event for each failure."""

import json
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

try:
    import sentry_sdk
    from sentry_sdk.integrations import Integration
    from sentry_sdk.scope import Scope, add_global_event_processor
    from sentry_sdk.utils import event_from_exception
except ImportError as missing:
    raise ImportError("TreadleIntegration needs Sentry's SDK: install treadle[sentry].") from missing

from treadle import Fail, OutgoingJob, Retry, RunningJob
from treadle.extensions import LARGEST_META, AttemptError, add_observer, batch_meta, handler_of, is_observed, leaves

# Each header's name in a job's meta, where OpenTelemetry has "baggage".
_IN_META = {"sentry-trace": "sentry-trace", "baggage": "sentry-baggage"}
_LONGEST_HEADER = LARGEST_META // 4  # a client may have sent it, and must not be able to make an enqueue fail
_OP, _ORIGIN = "queue.process", "auto.queue.treadle"
_MECHANISM = {"type": "treadle", "handled": False}
_IS_VERSION_2 = sentry_sdk.VERSION.startswith("2.")


class TreadleIntegration(Integration):
    """Reports the jobs of every app in the process. With `retries`, an exception that will be retried is sent too."""

    identifier = "treadle"

    def __init__(self, *, retries: bool = False) -> None:
        self.retries = retries

    @staticmethod
    def setup_once() -> None:
        """Starts to observe jobs. Sentry calls it."""
        add_observer(_Observer())
        add_global_event_processor(_drop_repeat_from_log)


def _integration() -> Any:
    """The current client's TreadleIntegration. A later `init` may have none."""
    return sentry_sdk.get_client().get_integration(TreadleIntegration)


def _drop_repeat_from_log(event: Any, hint: Any) -> Any:
    if not (record := (hint or {}).get("log_record")) or not _integration():
        return event
    attempt = _ATTEMPT.get()
    # Celery logs an adopted task's crash or timeout too, in the job that tells it of them.
    is_celerys = attempt and (attempt.task, record.name) == ("celery.report_ending", "celery.worker.request")
    return None if is_celerys or is_observed(record) else event


@dataclass
class _Attempt:
    """What is known of the attempt that is running."""

    task: str
    is_celerys: bool  # Sentry's CeleryIntegration makes its transaction, and sends what its task raises
    has_erred: bool = False
    sent: deque[BaseException] = field(default_factory=lambda: deque(maxlen=10))  # by anyone, such as a log handler

    def note_event(self, event: Any, hint: Any) -> Any:
        """Remembers an event's exception."""
        if raised := (hint or {}).get("exc_info"):
            self.sent.append(raised[1])
        return event

    def has_sent(self, raised: BaseException) -> bool:
        """Whether Sentry has an event for this exception, or for the one that it was raised from."""
        if self.is_celerys and isinstance(raised, Exception) and not isinstance(raised, Fail):
            return True  # or the task expects it, in `throws`
        return any(each is raised or (each is not None and each is raised.__cause__) for each in list(self.sent))


_ATTEMPT: ContextVar[_Attempt | None] = ContextVar("treadle.sentry.attempt", default=None)


class _Observer:
    """Tells Sentry what Treadle's jobs do."""

    @contextmanager
    def sending(self, jobs: list[OutgoingJob]) -> Iterator[None]:
        if _integration():
            headers = dict(sentry_sdk.get_current_scope().iter_trace_propagation_headers())
            carried = {
                key: text for name, key in _IN_META.items() if 0 < len(text := headers.get(name, "")) <= _LONGEST_HEADER
            }
            for job in jobs:
                if "sentry-trace" not in job.meta:
                    job.meta.update(carried)
        yield

    @contextmanager
    def running(self, job: RunningJob) -> Iterator[None]:
        if not _integration():
            yield
            return
        _ATTEMPT.set(attempt := _Attempt(job.task, _is_celerys(job)))  # each attempt has context variables of its own
        with _job_scope(job) as scope, nullcontext() if attempt.is_celerys else _transaction(job, attempt):
            scope.add_event_processor(attempt.note_event)
            if batch := batch_meta(job):
                scope.set_tag("treadle.batch_size", len(batch))
            yield
        attempt.sent.clear()  # their frames would live as long as anything that kept this context

    def erred(self, failure: AttemptError) -> None:
        if not (integration := _integration()):
            return
        raised, attempt = failure.raised, _ATTEMPT.get()
        if raised is not None and not failure.is_final and all(isinstance(each, Retry) for each in leaves(raised)):
            return
        if attempt is None:  # the job's process is gone, or the store's answer came after the attempt
            if raised is None or failure.is_final or integration.retries:
                with _job_scope(failure):
                    _continue_trace(failure)
                    _send(failure)
            return
        is_repeat = attempt.has_erred if raised is None else attempt.has_sent(raised)  # a batch's members share one
        attempt.has_erred = True
        if not is_repeat and (raised is None or failure.is_final or integration.retries):
            with sentry_sdk.new_scope() as scope:
                _describe(scope, failure)  # a batch's scope describes its first job
                _send(failure)


def _is_celerys(job: RunningJob) -> bool:
    is_adopted = str(getattr(handler_of(job), "__module__", "")) == "treadle.contrib.celery.handler"
    return is_adopted and sentry_sdk.get_client().get_integration("celery") is not None


@contextmanager
def _job_scope(job: RunningJob | AttemptError) -> Iterator[Scope]:
    with sentry_sdk.isolation_scope() as scope:
        scope.clear_breadcrumbs()
        scope.set_new_propagation_context()  # or an untraced job would join the trace of the worker's start
        sentry_sdk.get_current_scope().span = None
        sentry_sdk.get_current_scope().set_transaction_name(job.task, "task")
        _describe(scope, job)
        yield scope


def _describe(scope: Scope, job: RunningJob | AttemptError) -> None:
    scope.set_tags({"treadle.job_id": job.id, "treadle.queue": job.queue, "treadle.attempt": job.attempt})


def _streams_spans() -> bool:
    """Whether the SDK has spans in place of transactions, as version 3 always does."""
    return not _IS_VERSION_2 or sentry_sdk.get_client().options.get("trace_lifecycle") == "stream"


def _continue_trace(job: RunningJob | AttemptError) -> Any:
    """Joins the enqueuer's trace. If the SDK has transactions, it returns one that has yet to start."""
    headers = {name: job.meta[key] for name, key in _IN_META.items() if key in job.meta}
    if _streams_spans():
        return import_module("sentry_sdk.traces").continue_trace(headers)
    sdk: Any = sentry_sdk
    return sdk.continue_trace(headers, op=_OP, name=job.task, source="task", origin=_ORIGIN)


@contextmanager
def _transaction(job: RunningJob, attempt: _Attempt) -> Iterator[None]:
    about: Mapping[str, str | int] = {
        "messaging.system": "treadle",
        "messaging.destination.name": job.queue,
        "messaging.message.id": job.id,
        "messaging.message.retry.count": job.attempt - 1,
    }
    transaction = _continue_trace(job)
    if _streams_spans():
        attributes = {**about, "sentry.op": _OP, "sentry.origin": _ORIGIN, "sentry.segment.name.source": "task"}
        with import_module("sentry_sdk.traces").start_span(job.task, attributes, parent_span=None) as span:
            yield
            span.status = "error" if attempt.has_erred else "ok"
    else:
        sdk: Any = sentry_sdk
        with sdk.start_transaction(transaction) as span:
            for name, value in about.items():
                span.set_data(name, value)
            yield
            span.set_status("internal_error" if attempt.has_erred else "ok")


def _send(failure: AttemptError) -> None:
    options, error = sentry_sdk.get_client().options, failure.error
    event: Any
    if failure.raised is not None:
        given: dict[str, Any] = {"client_options": options} if _IS_VERSION_2 else {}
        event, hint = event_from_exception(failure.raised, mechanism=_MECHANISM, **given)
    else:
        event, hint = (
            {"exception": {"values": [{"type": error.type, "value": error.message, "mechanism": _MECHANISM}]}},
            {},
        )
        event["fingerprint"] = ["treadle", error.type, failure.task]  # there is no stack to group by
        event["extra"] = {"traceback": error.traceback} if error.traceback else {}
    event["level"] = "error" if failure.is_final else "warning"
    # Version 3 has `data_collection` in place of `send_default_pii`, and a late 2 derives the one from the other.
    if failure.args and (options.get("data_collection") or {}).get("queues", options.get("send_default_pii")):
        with suppress(ValueError):  # corrupt arguments may be why the job failed
            event.setdefault("extra", {})["arguments"] = json.loads(failure.args)
    sentry_sdk.capture_event(event, hint=hint)
