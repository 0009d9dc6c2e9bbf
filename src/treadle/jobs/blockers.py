"""Why a job is not running, in words."""

from collections.abc import Sequence

from treadle.jobs.backlog import jobs_ahead, paused_among
from treadle.jobs.workers import live_workers
from treadle.limits.reasons import explain_limits
from treadle.limits.rules import describe_gate
from treadle.model.times import to_datetime
from treadle.stores.protocol import PortableStore, Store
from treadle.stores.types import StoredJob
from treadle.workflows import links
from treadle.workflows.inbox import signal_wait


def explain_seal(store: Store) -> str | None:
    """Says why the store starts no job, if a move has sealed it."""
    seal = store.sealed() if isinstance(store, PortableStore) else None
    return seal and f"the store is sealed: {seal.reason}"


def explain_blockers(store: Store, jobs: Sequence[StoredJob]) -> dict[str, str]:
    """Says what holds each job back, by job id. A job that nothing holds back is left out."""
    ready = [job for job in jobs if job.state == "ready"]
    reasons = {job.id: wait.describe() for job in jobs if (wait := signal_wait(job))}
    dependants = [job for job in jobs if job.state == "waiting" and job.id not in reasons]
    reasons |= {job.id: _describe_dependencies(store, job) for job in dependants}
    for job in jobs:
        # A gather with a timeout leaves its job scheduled for the deadline.
        if job.state == "scheduled" and job.has_followup and job.id not in reasons and links.first_unmet(store, job.id):
            until = f"{to_datetime(job.run_at):%Y-%m-%d %H:%M:%S} UTC"
            reasons[job.id] = f"{_describe_dependencies(store, job)}, until {until}"
    if not ready:
        return reasons
    if sealed := explain_seal(store):
        return reasons | {job.id: sealed for job in ready}
    paused = paused_among(store, {job.queue for job in ready})
    workers = live_workers(store)
    ahead, limits = jobs_ahead(store, ready), explain_limits(store, ready)
    for job in ready:
        able = [worker for worker in workers if job.task in worker.tasks]
        if job.queue in paused:
            reasons[job.id] = f"queue {job.queue!r} is paused"
        elif ahead[job.id]:
            gate, front = next(iter(ahead[job.id].items()))
            reasons[job.id] = f"{describe_gate(gate)}: job {front.id} is ahead, and is {front.state}"
        elif not able:
            reasons[job.id] = f"no worker runs task {job.task!r}"
        elif not any(worker.queues is None or job.queue in worker.queues for worker in able):
            reasons[job.id] = f"no worker for task {job.task!r} serves queue {job.queue!r}"
        elif job.id in limits:
            reasons[job.id] = limits[job.id]
    return reasons


def _describe_dependencies(store: Store, job: StoredJob) -> str:
    """Names the first dependency that a job waits for. Reading two shows whether there are others."""
    unmet = next(links.unmet(store, job.id, 2), [])
    ids = [link.dependency for link in unmet] or list(dict.fromkeys(job.needs))
    if not ids or not (dependency := store.get(ids[:1], payloads=False).get(ids[0])):
        return "other jobs, which a worker has yet to look at"
    others = ", and others" if len(ids) > 1 else ""
    return f"job {dependency.id} of {dependency.task}, which is {dependency.state}{others}"
