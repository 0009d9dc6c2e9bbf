"""Why a job is not running, in words."""

from collections.abc import Sequence

from treadle.jobs.backlog import jobs_ahead, paused_among
from treadle.jobs.lost import Attendance
from treadle.limits.reasons import explain_limits
from treadle.limits.rules import describe_gate
from treadle.model.times import to_datetime
from treadle.stores.protocol import PortableStore, Store
from treadle.stores.types import FINISHED, StoredJob
from treadle.workflows import links
from treadle.workflows.inbox import signal_wait

_MAX_LINKS = 20  # of a job's dependencies, how many are read to find one that has not finished


def explain_seal(store: Store) -> str | None:
    """Says why the store starts no job, if a move has sealed it."""
    seal = store.sealed() if isinstance(store, PortableStore) else None
    return seal and f"the store is sealed: {seal.reason}"


def explain_blockers(store: Store, jobs: Sequence[StoredJob]) -> dict[str, str]:
    """Says what holds each job back, by job id. A job that nothing holds back is left out.

    A running job has a reason only if it is lost.
    """
    if not (jobs := [job for job in jobs if job.state not in FINISHED]):
        return {}
    attendance = Attendance(store)
    reasons = _explain_directly(store, attendance, jobs)
    dependants = [job for job in jobs if job.id not in reasons and _has_dependencies(store, job)]
    unmet = {job.id: _unmet_dependencies(store, job) for job in dependants}
    firsts = {found[0].id: found[0] for found in unmet.values() if found}
    causes = _explain_directly(store, attendance, list(firsts.values()))
    paused = paused_among(store, {job.queue for job in dependants})
    for job in dependants:
        if found := unmet[job.id]:
            reason = _describe_dependencies(found, causes.get(found[0].id))
        else:
            reason = "a worker to follow up on the jobs that it waited for"
            reason += "" if attendance.present else ", and no worker is running"
        reason += _until(job) if job.state == "scheduled" else ""
        reasons[job.id] = reason + (f"; also, queue {job.queue!r} is paused" if job.queue in paused else "")
    return reasons


def _explain_directly(store: Store, attendance: Attendance, jobs: Sequence[StoredJob]) -> dict[str, str]:
    """The reasons that involve no dependency."""
    due = [job for job in jobs if job.state in ("scheduled", "retrying") and job.run_at <= attendance.now]
    reasons = {job.id: wait.describe() for job in jobs if (wait := signal_wait(job))}
    # A job that has fallen due keeps its state until an exchange makes it ready.
    reasons |= {job.id: "it is due, and no worker has asked for a job since" for job in due}
    reasons |= _explain_ready(store, attendance, [*due, *(job for job in jobs if job.state == "ready")])
    for job in attendance.lost_among(jobs):
        if not attendance.present:
            reasons[job.id] = "its worker was lost, and no worker is running to take it back"
        else:
            reasons[job.id] = "its worker was lost, and another takes it back once the lease has run out"
    return reasons


def _explain_ready(store: Store, attendance: Attendance, ready: Sequence[StoredJob]) -> dict[str, str]:
    if not ready:
        return {}
    if sealed := explain_seal(store):
        return {job.id: sealed for job in ready}
    paused = paused_among(store, {job.queue for job in ready})
    ahead, limits = jobs_ahead(store, ready), explain_limits(store, ready)
    fronts = {front.id: front for found in ahead.values() for front in found.values()}
    lost = {front.id for front in attendance.lost_among(list(fronts.values()))}
    reasons = {}
    for job in ready:
        able = [worker for worker in attendance.present if job.task in worker.tasks]
        serving = [worker for worker in able if worker.queues is None or job.queue in worker.queues]
        is_busy = all(worker.slots and worker.running >= worker.slots for worker in serving)
        if job.queue in paused:
            reasons[job.id] = f"queue {job.queue!r} is paused"
        elif ahead[job.id]:
            gate, front = next(iter(ahead[job.id].items()))
            state = "lost" if front.id in lost else front.state
            reasons[job.id] = f"{describe_gate(gate)}: job {front.id} is ahead, and is {state}"
        elif not able:
            reasons[job.id] = f"no worker runs task {job.task!r}"
        elif not serving:
            reasons[job.id] = f"no worker for task {job.task!r} serves queue {job.queue!r}"
        elif job.id in limits:
            reasons[job.id] = limits[job.id] + ("; also, all slots are busy" if is_busy else "")
        elif is_busy:
            reasons[job.id] = f"all slots are busy on the workers that take it from queue {job.queue!r}"
    return reasons


def _has_dependencies(store: Store, job: StoredJob) -> bool:
    # A gather with a timeout leaves its job scheduled for the deadline.
    is_gathering = job.state == "scheduled" and job.has_followup and links.first_unmet(store, job.id)
    return job.state == "waiting" or bool(is_gathering)


def _unmet_dependencies(store: Store, job: StoredJob) -> list[StoredJob]:
    """Reads the first few unfinished jobs that a job waits for. A finished one only awaits follow-up."""
    ids = [link.dependency for link in next(links.unmet(store, job.id, _MAX_LINKS), [])]
    if not ids:  # follow-up has yet to write the links, and a read with no payloads has no `needs`
        whole = job if job.needs else store.get([job.id]).get(job.id, job)
        ids = list(dict.fromkeys(whole.needs))[:_MAX_LINKS]
    for part in filter(None, (ids[:2], ids[2:])):  # the first two are nearly always enough
        found = store.get(part, payloads=False)
        if unfinished := [found[id] for id in part if id in found and found[id].state not in FINISHED]:
            return unfinished
    return []


def _describe_dependencies(unmet: Sequence[StoredJob], cause: str | None) -> str:
    """Names the first dependency that a job waits for, with what holds that one back."""
    first = unmet[0]
    state = "lost" if first.state == "running" and cause else first.state
    others = ", and others" if unmet[1:] else ""
    return f"job {first.id} of {first.task}, which is {state}{f' ({cause})' if cause else ''}{others}"


def _until(job: StoredJob) -> str:
    return f", until {to_datetime(job.run_at):%Y-%m-%d %H:%M:%S} UTC"
