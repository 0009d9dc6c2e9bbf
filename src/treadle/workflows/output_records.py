"""How a job's output is stored: a record for each batch of values, and a head that says where the last one ends."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from treadle.model.stored import to_text
from treadle.model.times import to_datetime
from treadle.stores.protocol import Reader
from treadle.stores.types import Micros, Put, job_scope

_BATCH = "output:"  # then the cursor of its last value
_BATCHES_IN_A_PAGE = 100


@dataclass(frozen=True)
class Emitted:
    """One value of a job's output."""

    cursor: int  # 1 for the job's first value; `output(after=cursor)` goes on from the next
    attempt: int  # rises whenever the job is tried again, by a person too, and stays the same across a wait
    at: datetime
    value: Any


class Head(NamedTuple):
    """Where a job's output ends."""

    cursor: int = 0
    attempt: int = 0
    wait: str | None = None  # the step at which the attempt that wrote last went on to wait, if it did
    history: str | None = None  # of the job's failures and retries, at that time


def head_key(id: str) -> tuple[str, str]:
    """The scope and name of a job's head record."""
    return job_scope(id), "output"


def read_head(text: str | None) -> Head:
    """The head that a record holds. A job that has emitted nothing has no such record."""
    return Head(*json.loads(text)) if text else Head()


def append(id: str, old_head: str | None, head: Head, values: Sequence[tuple[Micros, str]]) -> list[Put]:
    """The writes that add values, each with its time and its JSON, if the head record is still `old_head`."""
    puts = [Put(*head_key(id), to_text(head), expect=old_head)]
    if values:
        items = ",".join(f"[{at},{text}]" for at, text in values)
        puts.append(Put(*batch_key(id, head.cursor), f"[{head.attempt},[{items}]]"))
    return puts


def read_page(store: Reader, id: str, after: int) -> list[Emitted]:
    """The first values past a cursor. Only an empty page is the end."""
    batches = store.records(job_scope(id), _BATCH, _batch_name(after), _BATCHES_IN_A_PAGE)
    return [each for name, text in batches.items() for each in read_batch(text, int(name.removeprefix(_BATCH)), after)]


def read_stretch(store: Reader, id: str, count: int, last: int | None = None) -> tuple[list[Emitted], int]:
    """The `count` values that end at a cursor, or the latest; and how many the job has in all."""
    if not (total := read_head(store.lookup([head_key(id)])[0]).cursor):
        return [], 0
    after = max(min(last or total, total) - count, 0)
    values: list[Emitted] = []
    for name, text in store.records(job_scope(id), _BATCH, _batch_name(after), count).items():
        if len(values) < count:
            values += read_batch(text, int(name.removeprefix(_BATCH)), after)
    return values[:count], total


def batch_key(id: str, last: int) -> tuple[str, str]:
    """The scope and name of the batch that ends at a cursor."""
    return job_scope(id), _batch_name(last)


def read_batch(text: str, last: int, after: int) -> list[Emitted]:
    """The values past `after`, of the batch that ends at `last`."""
    attempt, values = json.loads(text)
    numbered = enumerate(values, last - len(values) + 1)
    return [Emitted(cursor, attempt, to_datetime(at), value) for cursor, (at, value) in numbered if cursor > after]


def _batch_name(cursor: int) -> str:
    return f"{_BATCH}{cursor:016}"
