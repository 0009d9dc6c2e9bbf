"""Whether a worker has anything left to wait for."""

from collections.abc import Collection, Iterator, Sequence

from treadle.limits.stored_limits import JobGates, read_pauses
from treadle.stores.protocol import Store
from treadle.stores.types import PAUSED, UNTIL_RESUMED, Lane, Selection, State, StoredJob
from treadle.workflows import links
from treadle.workflows.inbox import signal_wait

_PAGE = 200
_QUEUED: tuple[State, ...] = ("ready", "retrying")
_PENDING: tuple[State, ...] = (*_QUEUED, "waiting")


def read_pages(
    store: Store, selection: Selection, before: int | None = None, *, payloads: bool, size: int = _PAGE
) -> Iterator[list[StoredJob]]:
    """Reads the selected jobs in pages, newest first, so a job that is stored meanwhile is never met."""
    while page := store.page(selection, before, size, payloads=payloads):
        yield page
        before = page[-1].seq


def paused_among(store: Store, queues: Collection[str]) -> set[str]:
    """Those of the queues that are paused."""
    records = store.lookup([(PAUSED, queue) for queue in queues]) if queues else []
    return {queue for queue, record in zip(queues, records, strict=True) if record is not None}


def jobs_ahead(store: Store, jobs: Sequence[StoredJob]) -> dict[str, dict[str, StoredJob]]:
    """For each job's id, the jobs in front of it, by the name of the ordered gate that they hold."""
    names = list({ordered.gate for job in jobs for ordered in job.ordered_gates})
    fronts = {gate.name: gate.first for gate in store.gates(names) if gate.first} if names else {}
    found = store.get(list(set(fronts.values())), payloads=False) if fronts else {}
    return {
        job.id: {
            ordered.gate: found[first]
            for ordered in job.ordered_gates
            if (first := fronts.get(ordered.gate)) in found and first != job.id
        }
        for job in jobs
    }


def _without_endless_pause(store: Store, jobs: list[StoredJob]) -> list[StoredJob]:
    """Leaves out the jobs under a limit that is paused until someone resumes it."""
    rules = JobGates(store, jobs)
    pauses = read_pauses(store, {gate for job in jobs for gate in rules.gates(job)})
    return [job for job in jobs if UNTIL_RESUMED not in map(pauses.get, rules.gates(job))]


def is_empty(
    store: Store, tasks: Collection[str], queues: Collection[str] | None, unserved: Collection[str] = ()
) -> bool:
    """Whether no job of these tasks and queues is running, or will run with no help.

    A job that is scheduled for later, paused, waiting for a signal, or stuck behind a failed job does not count. Nor
    does a job that waits for such a job, or for a job of the `unserved` tasks.
    """

    def lanes_of(lanes: list[Lane]) -> list[Lane]:
        return [lane for lane in lanes if lane.task in tasks and (queues is None or lane.queue in queues)]

    before = store.stats()
    lanes = lanes_of(before.lanes)
    if before.needs_followup or any(lane.counts.get("running") for lane in lanes):
        return False
    check = _ProgressCheck(store, paused_among(store, {lane.queue for lane in before.lanes}), unserved)
    left = [lane for lane in lanes if lane.queue not in check.paused and any(map(lane.counts.get, _PENDING))]
    for states in _QUEUED, ("waiting",):
        for lane in (lane for lane in left if any(map(lane.counts.get, states))):
            found = read_pages(store, Selection(lane.task, lane.queue, states), payloads=False, size=50)
            if any(map(check.any_will_run, found)):
                return False
    if not left:
        return True
    after = store.stats()  # the pages were read one by one, and a job may have moved between them
    return not after.needs_followup and lanes_of(after.lanes) == lanes


class _ProgressCheck:
    """Finds whether jobs can make progress, by following each to what it waits on. It looks at no job twice."""

    def __init__(self, store: Store, paused: set[str], unserved: Collection[str]) -> None:
        self._unserved = unserved
        self.paused = paused
        self._store = store
        self._seen: set[str] = set()

    def any_will_run(self, jobs: list[StoredJob]) -> bool:
        """Whether any is running or can start, or waits on one that is or can."""
        while jobs := [job for job in jobs if job.id not in self._seen and job.task not in self._unserved]:
            self._seen.update(job.id for job in jobs)
            queued = [job for job in jobs if job.state in _QUEUED and job.queue not in self.paused]
            queued = _without_endless_pause(self._store, queued)
            ahead = jobs_ahead(self._store, queued)
            if any(job.state == "running" or job.needs_followup for job in jobs) or any(
                not any(map(self._may_block, ahead[job.id].values())) for job in queued
            ):
                return True
            waiting = [job for job in jobs if job.state == "waiting"]
            ids = {link.dependency for job in waiting for page in links.unmet(self._store, job.id) for link in page}
            jobs = list(self._store.get(list(ids - self._seen), payloads=False).values()) if ids else []
            jobs += [front for fronts in ahead.values() for front in fronts.values()]
        return False

    def _may_block(self, front: StoredJob) -> bool:
        """Whether the front job of an ordered gate may never move. Following that job finds out whether it will."""
        if front.task in self._unserved or signal_wait(front):
            return True
        if front.state == "running":
            return False
        return front.state != "scheduled" or front.queue in self.paused
