"""The roster: a record for each worker that has begun and has not left. One that outlasts its lease is a lost worker's.

A store forgets a lease owner once its lease and its jobs are gone, so this is all that remains of a killed worker.
"""

import os
import socket
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.model.stored import parsed, shaped, to_text
from treadle.stores.protocol import Store
from treadle.stores.records import all_records
from treadle.stores.types import SECOND, Change, Micros, Put, Record, StoredJob

ROSTER = "roster"  # the scope; a record is named by its worker's id
RENEWAL_SECONDS = 60.0  # seldom, since each write wakes the idle workers
MAX_LOST = 50
KEEP_LOST: Micros = 7 * 86_400 * SECOND

_SHAPE = {"host": str, "pid": int, "seen_at": int, "recovered": int}


class RosterEntry(NamedTuple):
    """What the roster keeps of one worker."""

    host: str
    pid: int
    seen_at: Micros  # the last time that it is known to have been alive
    recovered: int = 0  # jobs that maintenance has taken back from it


def join_roster(store: Store, id: str) -> None:
    """Writes or renews this process's entry for a worker that has a lease, and deletes the lost that are too old."""
    now, absent = store.now(), _absent(store)
    kept = {name for name, entry in _newest(absent) if entry.seen_at > now - KEEP_LOST}
    puts = [Put(ROSTER, name, None) for name in absent.keys() - kept - {id}]
    store.apply(Change(puts=[*puts, _put(id, RosterEntry(socket.gethostname(), os.getpid(), now))]))


def leave_roster(store: Store, id: str) -> None:
    """Deletes a worker's entry. Call it before the worker gives up its lease, so that it never reads as lost."""
    store.apply(Change(puts=[Put(ROSTER, id, None)]))


def note_recovered(store: Store, jobs: Sequence[StoredJob]) -> None:
    """Adds jobs, as they were before their recovery, to the entries of the workers that lost them."""
    for id, count in Counter(job.holder for job in jobs if job.holder).items():
        started = max(job.started_at or 0 for job in jobs if job.holder == id)
        while entry := parsed(text := store.lookup([(ROSTER, id)])[0], _entry):
            entry = entry._replace(seen_at=max(entry.seen_at, started), recovered=entry.recovered + count)
            if store.apply(Change(puts=[_put(id, entry)._replace(expect=text)])) is not None:
                break


def read_absent(store: Store) -> dict[str, RosterEntry]:
    """Reads the entries of the workers whose leases have run out, by id, the most recent first."""
    return dict(_newest(_absent(store)))


def stays_behind(record: Record) -> bool:
    """Whether a move leaves this record out. Leases do not move, so a live worker's entry would arrive as lost."""
    return record.scope == ROSTER and not ((entry := parsed(record.value, _entry)) and entry.recovered)


def _absent(store: Store) -> dict[str, RosterEntry | None]:
    listed = all_records(store, ROSTER)
    ids = list(listed.keys() - {worker.id for worker in store.workers()}) if listed else []
    # Read again, since a worker may have left between the two reads.
    texts = store.lookup([(ROSTER, id) for id in ids]) if ids else []
    return {id: parsed(text, _entry) for id, text in zip(ids, texts, strict=True) if text is not None}


def _newest(entries: dict[str, RosterEntry | None]) -> list[tuple[str, RosterEntry]]:
    sound = [(id, entry) for id, entry in entries.items() if entry]
    return sorted(sound, key=lambda pair: -pair[1].seen_at)[:MAX_LOST]


def _entry(fields: Any) -> RosterEntry:
    return RosterEntry(**shaped(fields, _SHAPE))


def _put(id: str, entry: RosterEntry) -> Put:
    return Put(ROSTER, id, to_text(entry._asdict()))
