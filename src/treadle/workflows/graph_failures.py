"""Finds the failed jobs of a graph that is too large to read whole."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from treadle.jobs.spec import read_spec
from treadle.stores.protocol import Store
from treadle.stores.types import Selection, StoredJob

_FAILED = Selection(states=["failed"])
_CANDIDATES = 100  # failed jobs read from each place
_AHEAD = 10_000  # how many jobs after the root its workflow may reach
_PROBES, _PROBE = 24, 50  # reads that look for the first failures after the root, and jobs in each
_ROUNDS, _READS, _WIDTH = 100, 600, 5  # bounds on following jobs back


def predecessors(job: StoredJob) -> list[str]:
    """The ids of the job's dependencies and of its parent."""
    return list(dict.fromkeys(filter(None, (*job.needs, read_spec(job.spec).parent))))


def connected_failures(store: Store, root: StoredJob, known: Mapping[str, StoredJob]) -> list[StoredJob]:
    """The failed jobs that are connected to `root`, those that failed by themselves first.

    It starts from the store's failed jobs, which are indexed, and follows each back, so a wide graph costs no more.
    """
    jobs = dict(known)
    for before in root.seq, root.seq + _AHEAD, None:
        jobs |= {job.id: job for job in store.page(_FAILED, before, _CANDIDATES)}
    if sum(job.state == "failed" and job.seq > root.seq for job in jobs.values()) >= _CANDIDATES:
        jobs |= {job.id: job for job in _first_failures_after(store, root.seq)}
    frontier, left = sorted(jobs.values(), key=lambda job: (job.id not in known, abs(job.seq - root.seq))), _READS
    for _ in range(_ROUNDS):
        ids = [id for job in frontier for id in _leads(job)[:_WIDTH] if id not in jobs]
        if not (ids := list(dict.fromkeys(ids))[:left]):
            break
        frontier, left = list(store.get(ids).values()), left - len(ids)
        jobs |= {job.id: job for job in frontier}
    failed = [jobs[id] for id in _reachable(root.id, jobs) if id in jobs and jobs[id].state == "failed"]
    return sorted(failed, key=lambda job: (read_spec(job.spec).workflow.ended_by is not None, job.seq))


def _first_failures_after(store: Store, seq: int) -> Iterator[StoredJob]:
    """The failed jobs stored soonest after `seq`, and some later ones.

    A store pages only towards older jobs. So the range doubles while one read covers it, and halves when it does not.
    """
    covered, step = seq, _PROBE
    for _ in range(_PROBES):
        page = store.page(_FAILED, covered + step + 1, _PROBE)
        fresh = [job for job in page if job.seq > covered]
        yield from fresh
        if len(fresh) == len(page) > 0 and (unread := page[-1].seq - covered - 1):
            step = max(unread // 2, min(unread, _PROBE))
        else:
            covered, step = covered + step, step * 2
        if covered > seq + _AHEAD:
            return


def _leads(job: StoredJob) -> list[str]:
    """The jobs that this one comes from, starting with the dependency that ended it."""
    spec = read_spec(job.spec)
    return [id for id in (spec.workflow.ended_by, spec.parent, *job.needs) if id]


def _reachable(start: str, jobs: Mapping[str, StoredJob]) -> set[str]:
    neighbours = defaultdict(list)
    for job in jobs.values():
        for id in _leads(job):
            neighbours[job.id].append(id)
            neighbours[id].append(job.id)
    seen, frontier = {start}, {start}
    while frontier := {other for id in frontier for other in neighbours[id]} - seen:
        seen |= frontier
    return seen
