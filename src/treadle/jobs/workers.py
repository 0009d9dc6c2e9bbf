"""The live workers, as they describe themselves."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from treadle.context import AppContext
from treadle.model.names import check_name
from treadle.model.stored import parsed, shaped
from treadle.model.times import to_datetime
from treadle.stores.protocol import Store
from treadle.stores.types import SECOND, Micros, WorkerRecord

_ABOUT = {
    **dict.fromkeys(("pid", "since", "lease", "slots"), int),
    **dict.fromkeys(("tasks", "cursors"), list),
    "host": str,
    "queues": list | None,
}


@dataclass(frozen=True)
class WorkerInfo:
    """A live worker, as `App.workers` lists it."""

    id: str
    host: str
    pid: int
    queues: Sequence[str] | None
    tasks: Sequence[str]
    running: int
    seen_at: datetime
    slots: int = 0  # the most handlers that it runs at once; 0 if it does not say
    slots_in_use: int = 0  # its running jobs up to `slots`, so each member of a batch counts


class LiveWorker(NamedTuple):
    """A worker's record in the store, with its description parsed."""

    id: str
    running: int
    seen_at: Micros
    host: str
    pid: int
    queues: list[str] | None  # None is all
    tasks: list[str]
    since: Micros
    lease: Micros = 60 * SECOND  # a generous guess, for a description that does not say
    cursors: list[str] | None = None  # the cursor ids of the declared schedules that it ticks
    slots: int = 0


def read_workers(context: AppContext) -> list[WorkerInfo]:
    """Lists the live workers in their public form."""
    return [
        WorkerInfo(
            each.id,
            each.host,
            each.pid,
            each.queues,
            each.tasks,
            each.running,
            to_datetime(each.seen_at),
            each.slots,
            min(each.running, each.slots),
        )
        for each in live_workers(context.store)
    ]


def live_workers(store: Store) -> list[LiveWorker]:
    """Lists the workers whose leases have not run out, by id. A worker with a corrupt description is left out."""
    return [worker for each in sorted(store.workers()) if (worker := parse_worker(each))]


def parse_worker(record: WorkerRecord) -> LiveWorker | None:
    """Parses a worker's description. None if it is corrupt."""
    return parsed(record.about, partial(_worker, record))


def _worker(record: WorkerRecord, about: Any) -> LiveWorker:
    worker = LiveWorker(record.id, record.running, record.seen_at, **shaped(about, _ABOUT))
    worker.host.encode()  # a lone surrogate could not be shown
    for name in (*worker.tasks, *(worker.queues or ())):
        check_name(name, "A name")
    return worker
