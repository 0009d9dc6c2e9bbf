"""What a person can do to a job. Each function gives the patch for one job, or None if it does not apply."""

from treadle.jobs.first_start import with_first_start
from treadle.jobs.outcomes import add_error
from treadle.jobs.spec import read_spec, with_options, with_workflow
from treadle.stores.types import FINISHED, Fields, Micros, Patch, StopRequest, StoredJob
from treadle.workflows.inbox import signal_wait


def cancel(job: StoredJob) -> Patch | None:
    """Cancels a job, or asks its worker to if it is running."""
    if job.state in ("completed", "cancelled") or job.request:
        return None
    return _stop(job, "cancel", {})


def fail(job: StoredJob, reason: str, now: Micros) -> Patch | None:
    """Fails an unfinished job with this reason, or asks its worker to if it is running."""
    if job.state in FINISHED or job.request:
        return None
    return _stop(job, "fail", {"errors": add_error(job.errors, job.attempt, now, "Fail", reason)})


def remove(job: StoredJob) -> Patch | None:
    """Deletes a job. One that is running, or whose dependants must first be notified, gets a stop request instead."""
    if job.request == "remove":
        return None
    if job.state == "running" or job.needs_followup or (job.has_followup and job.state not in FINISHED):
        return _stop(job, "remove", {})
    return Patch(job.id, job.version, None)


def retry(job: StoredJob, now: Micros, queue: str | None = None) -> Patch | None:
    """Runs a job now, on another queue if one is given. A finished job starts afresh."""
    if job.state == "running" or (job.state == "waiting" and not signal_wait(job)) or job.request:
        return None
    fields: Fields = {"state": "ready", "run_at": now}
    if queue is not None:
        fields["queue"] = queue
    spec = read_spec(job.spec)
    if job.state in FINISHED:
        text = with_workflow(reopened_spec(job), ended_by=None, retried=spec.workflow.retried + 1)
        if job.state == "completed" or spec.workflow.has_undo:
            text = with_workflow(text, run=spec.workflow.run + 1, has_undo=False, wait_token=None)
        if job.state == "completed":  # a failed job keeps the values that it was sent, even if it was undone
            text = with_workflow(text, inbox=spec.workflow.inbox + 1)
        fields |= {"attempt": 0, "result": None, "progress": None, "spec": text, "keep": read_spec(text).retention}
        # The job's follow-up revives the dependants that it ended, and checks its own dependencies again.
        fields |= {
            "state": "waiting" if spec.workflow.unresolved or spec.workflow.undoing is not None else "ready",
            "needs_followup": job.has_followup or spec.workflow.unresolved,
        }
    elif job.state == "scheduled" and job.started_at is not None:
        fields["spec"] = with_workflow(job.spec, wakes=spec.workflow.wakes + 1)
    return Patch(job.id, job.version, with_first_start(job, fields))


def move(job: StoredJob, queue: str) -> Patch | None:
    """Puts a job that is not running in another queue. `moves.py` adds that queue's keys."""
    if job.state == "running" or job.request or job.queue == queue:
        return None
    return Patch(job.id, job.version, {"queue": queue})


def archive(job: StoredJob) -> Patch | None:
    """Keeps a finished job for ever, and dismisses its failure."""
    if job.state not in FINISHED or is_dismissed(job):
        return None
    spec = with_options(job.spec, archived=True, reopened=False)
    return Patch(job.id, job.version, {"spec": spec, "keep": read_spec(spec).retention})


def is_archived(job: StoredJob) -> bool:
    """Whether a person archived the job, or it completed with the `archive` option."""
    spec = read_spec(job.spec)
    return spec.archived or (spec.archive and job.state == "completed")


def is_dismissed(job: StoredJob) -> bool:
    """Whether the job is archived, and has not failed since."""
    return is_archived(job) and not (job.state in ("failed", "retrying") and read_spec(job.spec).reopened)


def reopened_spec(job: StoredJob) -> str:
    """The spec for a finished job's new run. One that its `archive` option filed stays archived, however that ends."""
    return with_options(job.spec, archived=True, reopened=True) if is_archived(job) else job.spec


def carry_out_stop(job: StoredJob, request: StopRequest) -> Fields:
    """The fields that carry out a stop request, on a job that no handler is running."""
    if request == "remove":
        # The job may have dependants. Its follow-up notifies them, and then deletes it.
        return {
            "state": job.state if job.state in FINISHED else "cancelled",
            "request": "remove",
            "needs_followup": True,
        }
    return {"state": "failed" if request == "fail" else "cancelled", "request": None}


def _stop(job: StoredJob, request: StopRequest, fields: Fields) -> Patch:
    """Stops a job now, or leaves the request on it if it is running."""
    if read_spec(job.spec).workflow.ended_by:  # a person ends it now, so no other job's retry may revive it
        fields["spec"] = with_workflow(job.spec, ended_by=None)
    fields.update({"request": request} if job.state == "running" else carry_out_stop(job, request))
    return Patch(job.id, job.version, fields)
