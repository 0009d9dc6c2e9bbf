"""Repeatable job ids, so that sending the same messages again after a crash stores no second job."""

import itertools
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_ids: ContextVar[Iterator[str] | None] = ContextVar("treadle_celery_job_ids", default=None)


@contextmanager
def sending_once(key: uuid.UUID) -> Iterator[None]:
    """Gives the messages that the block sends the same job ids as in any other block with this key."""
    token = _ids.set(str(uuid.uuid5(key, str(number))) for number in itertools.count())
    try:
        yield
    finally:
        _ids.reset(token)


def next_job_id() -> str | None:
    """The id for the next message's job, or None outside `sending_once`."""
    ids = _ids.get()
    return next(ids) if ids else None
