"""Where a page of jobs ended, in a form that outlasts the page's last job."""

import re
from weakref import WeakKeyDictionary

from treadle.model.errors import JobNotFound
from treadle.model.names import check_name
from treadle.stores.protocol import Store
from treadle.stores.types import StoredJob

_CURSOR = re.compile(r"before~([0-9]{1,18})")
_REMEMBERED = 1000

# `take` is continued from a bare id, so the seq of each recent page's last job is kept here.
_page_ends: WeakKeyDictionary[Store, dict[str, int]] = WeakKeyDictionary()


def cursor_after(job: StoredJob) -> str:
    """The `after` for the jobs that are older than this one."""
    return f"before~{job.seq}"


def remember_page_end(store: Store, job: StoredJob) -> None:
    """Lets this process go on from the job's id even once the job is deleted."""
    ends = _page_ends.setdefault(store, {})
    ends[job.id] = job.seq
    if len(ends) > 2 * _REMEMBERED:
        _page_ends[store] = dict(list(ends.items())[-_REMEMBERED:])


def read_position(store: Store, after: str | None) -> int | None:
    """The seq that a job's id or a cursor stands for. Raises JobNotFound for an id that it cannot place."""
    if after is None:
        return None
    after = check_name(after, "after")
    if job := store.get([after], payloads=False).get(after):
        return job.seq
    if cursor := _CURSOR.fullmatch(after):
        return int(cursor[1])
    if (seq := _page_ends.get(store, {}).get(after)) is None:
        raise JobNotFound.of(after)
    return seq
