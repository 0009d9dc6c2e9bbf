"""Whether a worker has anything left to wait for."""

from collections.abc import Collection, Iterator

from treadle.model.records import PAUSED, Selection, StoredJob
from treadle.stores.protocol import Store

_PAGE = 200


def pages(
    store: Store, selection: Selection, before: int | None = None, *, payloads: bool, size: int = _PAGE
) -> Iterator[list[StoredJob]]:
    """Newest first, so a job that is stored meanwhile is never met."""
    while page := store.page(selection, before, size, payloads=payloads):
        yield page
        before = page[-1].seq


def paused_among(store: Store, queues: Collection[str]) -> set[str]:
    marks = store.lookup([(PAUSED, queue) for queue in queues]) if queues else []
    return {queue for queue, mark in zip(queues, marks, strict=True) if mark is not None}


def is_empty(store: Store, tasks: Collection[str], queues: Collection[str] | None) -> bool:
    snapshot = store.stats()
    if snapshot.attention:
        return False
    lanes = [lane for lane in snapshot.lanes if lane.task in tasks and (queues is None or lane.queue in queues)]
    paused = paused_among(store, {lane.queue for lane in lanes})
    return not any(
        lane.counts.get("running")
        or (lane.queue not in paused and (lane.counts.get("ready") or lane.counts.get("retrying")))
        for lane in lanes
    )
