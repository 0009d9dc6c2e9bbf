"""Whether a worker has anything left to wait for."""

from collections.abc import Collection, Iterator, Sequence

from treadle.model.records import PAUSED, Lane, Selection, State, StoredJob
from treadle.stores.protocol import Store

_PAGE = 200
_QUEUED: tuple[State, ...] = ("ready", "retrying")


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


def jobs_ahead(store: Store, jobs: Sequence[StoredJob]) -> dict[str, dict[str, StoredJob]]:
    """For each job, by the gate of each line where it is not in front, the job that is."""
    names = list({line.gate for job in jobs for line in job.lines})
    fronts = {gate.name: gate.first for gate in store.gates(names) if gate.first} if names else {}
    found = store.get(list(set(fronts.values())), payloads=False) if fronts else {}
    return {
        job.id: {
            line.gate: found[first]
            for line in job.lines
            if (first := fronts.get(line.gate)) in found and first != job.id
        }
        for job in jobs
    }


def is_empty(store: Store, tasks: Collection[str], queues: Collection[str] | None) -> bool:
    def lanes_of(lanes: list[Lane]) -> list[Lane]:
        return [lane for lane in lanes if lane.task in tasks and (queues is None or lane.queue in queues)]

    before = store.stats()
    lanes = lanes_of(before.lanes)
    if before.attention or any(lane.counts.get("running") for lane in lanes):
        return False
    paused = paused_among(store, {lane.queue for lane in before.lanes})
    left = [lane for lane in lanes if lane.queue not in paused and any(map(lane.counts.get, _QUEUED))]
    for lane in left:
        for page in pages(store, Selection(lane.task, lane.queue, _QUEUED), payloads=False, size=50):
            if _any_can_run(store, page, paused):
                return False
    if not left:
        return True
    after = store.stats()  # the pages were read one by one, and a job may have moved between them
    return not after.attention and lanes_of(after.lanes) == lanes


def _any_can_run(store: Store, jobs: list[StoredJob], paused: set[str]) -> bool:
    ahead = jobs_ahead(store, jobs)
    return any(not any(_is_stuck(store, front, paused) for front in ahead[job.id].values()) for job in jobs)


def _is_stuck(store: Store, front: StoredJob, paused: set[str]) -> bool:
    """Whether it holds up its line until a person acts."""
    seen, fronts = set(), [front]
    while fronts:
        job = fronts.pop()
        if job.state == "failed" or (job.queue in paused and job.state != "running"):
            return True
        if job.id not in seen and len(job.lines) > 1:
            seen.add(job.id)
            fronts += jobs_ahead(store, [job])[job.id].values()
    return False
