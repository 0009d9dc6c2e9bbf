"""Records that expire, which hold Celery's results and chords.

Each has one entry in the DUE scope, which is written and deleted with it. Entries sort by time, so maintenance reads
only what is due.
"""

import base64
import hashlib
import json
import random
import re
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from celery import current_task

from treadle import App, StoreUnavailable
from treadle.extensions import local_now
from treadle.stores import SECOND, Change, Micros, Put

RESULTS = "celery:results"
CHORDS = "celery:chords"
DUE = "celery:due"

PAGE = 500

_PLAIN_NAME = re.compile(r"[\w.:-]{1,150}", re.ASCII)
_LONGEST_BACKOFF = 0.05
_OUTAGE_PAUSE = 1.0


class Entry(NamedTuple):
    """A record's value: fields of Treadle's own, and what one of Celery's serializers made."""

    fields: dict[str, Any]
    payload: str | bytes = ""
    due: Micros | None = None  # when maintenance deals with the record

    def to_text(self) -> str:
        """The text to store."""
        is_binary = isinstance(self.payload, bytes)
        body = base64.b64encode(self.payload).decode() if isinstance(self.payload, bytes) else self.payload
        return f"{json.dumps([self.fields, is_binary, self.due])}\n{body}"


class Due(NamedTuple):
    """A record whose time has come."""

    scope: str
    name: str
    at: Micros
    deletion: Put  # of its entry in DUE; stale once the record has another time


def read_entry(text: str) -> Entry:
    """Reverses `Entry.to_text`."""
    head, _, body = text.partition("\n")
    fields, is_binary, due = json.loads(head)
    return Entry(fields, base64.b64decode(body) if is_binary else body, due)


def name_for(id: object) -> str:
    """The record's name for one of Celery's ids or keys, which may be any text."""
    text = id.decode() if isinstance(id, bytes) else str(id)
    if _PLAIN_NAME.fullmatch(text):
        return text
    return "#" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def time_after(app: App, seconds: float) -> Micros:
    """The time that many seconds from now."""
    return int((local_now(app).timestamp() + seconds) * SECOND)


def replacement(scope: str, name: str, old: str | None, new: Entry | None) -> list[Put]:
    """The writes that replace or delete a record, if it still has the text `old`."""
    puts = [Put(scope, name, new.to_text() if new else None, expect=old)]
    was_due, due = read_entry(old).due if old else None, new.due if new else None
    if was_due != due:
        times = [(was_due, None), (due, "due")]
        puts += [Put(DUE, f"{at:020d} {scope} {name}", value) for at, value in times if at is not None]
    return puts


def write(app: App, decide: Callable[[], Sequence[Put]]) -> bool:
    """Applies what `decide` returns, and asks again while that is stale. False if it chose to write nothing.

    In a task it waits out an outage of the store, since a state that is dropped would leave the result pending.
    """
    backoff = 0.001
    while True:
        try:
            if not (puts := decide()):
                return False
            if app.store.apply(Change(puts=list(puts))) is not None:
                return True
        except StoreUnavailable as error:
            if not current_task or current_task.request.called_directly or current_task.request.is_eager:
                raise
            app.logger.warning("Waiting to store the state of Celery task %s: %s", current_task.request.id, error)
            time.sleep(_OUTAGE_PAUSE)
        time.sleep(random.uniform(0, backoff))
        backoff = min(backoff * 2, _LONGEST_BACKOFF)


def update(app: App, scope: str, name: str, change: Callable[[Entry | None], Entry | None]) -> bool:
    """Replaces a record with what `change` makes of it, where None is no record. False if nothing changed."""

    def decide() -> list[Put]:
        [text] = app.store.lookup([(scope, name)])
        old = read_entry(text) if text else None
        return [] if (new := change(old)) is old else replacement(scope, name, text, new)

    return write(app, decide)


def look_up(app: App, scope: str, keys: Sequence[object]) -> list[Entry | None]:
    """The record, if any, for each of these keys of Celery's."""
    pages = ([(scope, name_for(key)) for key in keys[start : start + PAGE]] for start in range(0, len(keys), PAGE))
    return [read_entry(text) if text else None for page in pages for text in app.store.lookup(page)]


def due_records(app: App) -> list[Due]:
    """The first page of records whose time has come."""
    now = time_after(app, 0)
    first = app.store.records(DUE, limit=1)  # most calls find nothing due, and so read no page
    if not first or int(next(iter(first)).partition(" ")[0]) > now:
        return []
    due = []
    for key, value in app.store.records(DUE, limit=PAGE).items():
        at, scope, name = key.split(" ")
        if int(at) <= now:
            due.append(Due(scope, name, int(at), Put(DUE, key, None, expect=value)))
    return due
