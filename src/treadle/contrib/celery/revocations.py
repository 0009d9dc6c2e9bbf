"""The task ids and stamps that were revoked. They are records, since a message may be sent after its revocation."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from celery.utils.functional import maybe_list
from kombu.utils import json

from treadle import App, JobInfo, RunningJob, State
from treadle.contrib.celery.messages import META, Message
from treadle.extensions import was_retried
from treadle.stores import Change, Micros, Put

_SCOPE = "celery:revoked"
_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
KEPT = timedelta(hours=3)  # as in Celery's workers
UNSTARTED: list[State] = ["scheduled", "ready"]


def keys_of(ids: Iterable[str], stamps: Mapping[str, Any]) -> set[str]:
    """The names of the records that revoke these ids and stamps."""
    pairs = [[header, value] for header, values in stamps.items() for value in maybe_list(values) or ()]
    return {hashlib.sha256(json.dumps(each).encode()).hexdigest()[:32] for each in [*map(str, ids), *pairs]}


def keys_of_message(message: Message) -> set[str]:
    """The names of the records of which any one revokes the message."""
    return keys_of([message.id], message.headers.get("stamps") or {})


def add_revocations(app: App, keys: Iterable[str]) -> None:
    """Stores revocations, with the time."""
    now = str(app.store.now())
    app.store.apply(Change(puts=[Put(_SCOPE, key, now) for key in keys]))


def revoked_at(app: App, message: Message) -> Micros | None:
    """When the message was last revoked by the store's clock, if it was."""
    found = app.store.lookup([(_SCOPE, key) for key in keys_of_message(message)])
    return max((int(each) for each in found if each), default=None)


def is_revoked(app: App, message: Message, job: RunningJob | JobInfo[Any]) -> bool:
    """Whether the job must not start. A retry of the job overrules an earlier revocation."""
    if (at := revoked_at(app, message)) is None:
        return False
    return not was_retried(job) or at > (job.run_at - _EPOCH) // _MICROSECOND


def messages_in(app: App, states: list[State]) -> Iterator[tuple[JobInfo[Any], Message]]:
    """The jobs in these states that hold a message, each with its message."""
    return ((job, Message(**job.args)) for job in app.jobs.filter(state=states, meta=META))


def cancel_revoked(app: App, states: list[State]) -> dict[str, str]:
    """Cancels the revoked jobs in these states, and returns the revocations that it went by."""
    stored: dict[str, str] = {}
    while page := app.store.records(_SCOPE, after=next(reversed(stored), "")):
        stored |= page
    for job, message in messages_in(app, states):
        if not keys_of_message(message).isdisjoint(stored) and is_revoked(app, message, job):
            app.job(job.id).cancel()
    return stored


def prune_revocations(app: App) -> None:
    """Deletes the old revocations. It first cancels the jobs that they cover, which may be due much later."""
    stored = cancel_revoked(app, UNSTARTED)
    oldest = app.store.now() - KEPT // _MICROSECOND
    for key, at in stored.items():
        if int(at) <= oldest:
            app.store.apply(Change(puts=[Put(_SCOPE, key, None, expect=at)]))
