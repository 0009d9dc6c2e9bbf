"""The task ids and stamps that were revoked. They are records, since a message may be sent after its revocation."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any

from celery.utils.functional import maybe_list
from kombu.utils import json

from treadle import App, JobInfo, State
from treadle.contrib.celery.messages import META, Message
from treadle.extensions import local_now
from treadle.stores import Change, Put

_SCOPE = "celery:revoked"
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
    now = local_now(app).isoformat()
    app.store.apply(Change(puts=[Put(_SCOPE, key, now) for key in keys]))


def revoked_at(app: App, message: Message) -> datetime | None:
    """When the message was last revoked, if it was."""
    found = app.store.lookup([(_SCOPE, key) for key in keys_of_message(message)])
    return max((datetime.fromisoformat(each) for each in found if each), default=None)


def messages_in(app: App, states: list[State]) -> Iterator[tuple[JobInfo[Any], Message]]:
    """The jobs in these states that hold a message, each with its message."""
    return ((job, Message(**job.args)) for job in app.jobs.filter(state=states, meta=META))


def prune_revocations(app: App) -> None:
    """Deletes the old revocations. It first cancels the jobs that they cover, which may be due much later."""
    stored: dict[str, str] = {}
    while page := app.store.records(_SCOPE, after=next(reversed(stored), "")):
        stored |= page
    for job, message in messages_in(app, UNSTARTED):
        if not keys_of_message(message).isdisjoint(stored):
            app.job(job.id).cancel()
    oldest = local_now(app) - KEPT
    for key, at in stored.items():
        if datetime.fromisoformat(at) <= oldest:
            app.store.apply(Change(puts=[Put(_SCOPE, key, None, expect=at)]))
