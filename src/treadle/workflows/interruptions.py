"""Tells a framework of each job that ended with no word from its handler, so that it can settle its own state."""

from dataclasses import asdict, dataclass
from typing import Literal

from treadle.jobs.attempt import Attempt
from treadle.jobs.outcomes import LEASE_RAN_OUT, OUTCOME_LOST, TIMED_OUT, ErrorInfo, read_errors
from treadle.jobs.spec import OnFailure
from treadle.jobs.updates import expect_unchanged
from treadle.model.constants import WORKER_LOST
from treadle.model.names import new_id
from treadle.model.stored import to_text
from treadle.model.times import to_datetime
from treadle.stores.protocol import Store
from treadle.stores.types import Change, Micros, NewJob, Put, StoredJob, job_scope
from treadle.tasks.manifest import TaskManifest
from treadle.tasks.settings import FailureHandler, stored_form
from treadle.workflows.own_jobs import child_of

# "crash" is the death of the job's process alone. "lost" is the death of its worker, or the end of a stop's grace.
Cause = Literal["cancel", "expiry", "timeout", "crash", "lost", "fail"]

_SEEN = "The task's framework has recorded this error."
_BEGUN = "begun"  # a record in the job's scope, whose value is the `started_at` of the run that began


@dataclass(frozen=True)
class Interruption:
    """How a job ended. It has a copy of the arguments, since the job may have been removed."""

    job_id: str
    task: str
    args: str  # as JSON
    started_at: Micros | None  # None if this run of the job never started
    cause: Cause
    message: str
    has_begun: bool  # whether this run called `mark_as_begun`


class InterruptionHandler(FailureHandler):
    """An `on_failure` whose task takes an Interruption."""

    def __init__(self, task: FailureHandler) -> None:
        self._task = task

    def _as_on_failure(self) -> OnFailure:
        stored = stored_form(self._task)
        return {"recipe": stored["recipe"], "interruption": stored["parameter"]}


def mark_as_seen(error: BaseException) -> None:
    """Notes on an error that its handler has dealt with it, so that raising it is no interruption."""
    vars(error).setdefault("__notes__", []).append(_SEEN)  # a frozen dataclass would refuse `add_note`


def mark_as_begun(attempt: Attempt) -> None:
    """Stores that the job's work begins, since a worker that dies may have claimed jobs that it never began."""
    store = attempt.context.store
    while True:
        job = attempt.held_job(store)
        if (
            store.apply(Change(expect_unchanged(job), [Put(job_scope(job.id), _BEGUN, str(job.started_at))]))
            is not None
        ):
            return


def interruption_jobs(store: Store, job: StoredJob, handler: OnFailure) -> list[NewJob]:
    """The job that tells of this failed or cancelled job's end, unless its handler saw that end."""
    # An error from before `run_at` is of an earlier run, which a person has retried since.
    errors = [each for each in read_errors(job.errors)[-1:] if job.state == "failed" or _is_of_this_run(job, each)]
    if not (cause := _cause(job, errors[0]) if errors else "cancel"):
        return []
    if not (whole := store.get([job.id]).get(job.id)):
        return []  # another process has done this follow-up, and removed the job
    message = "".join(f"{each.type}: {each.message}" if each.traceback else each.message for each in errors)
    has_begun = store.lookup([(job_scope(job.id), _BEGUN)]) == [str(job.started_at)]
    ended = Interruption(
        job.id, job.task, whole.args, job.started_at if job.attempt else None, cause, message, has_begun
    )
    manifest = TaskManifest(**handler["recipe"]).using({"queue": job.queue})
    return [child_of(store, job, manifest, new_id(), to_text({handler["interruption"]: asdict(ended)}))]


def _is_of_this_run(job: StoredJob, error: ErrorInfo) -> bool:
    return error.attempt == job.attempt and error.at >= to_datetime(job.run_at)


def _cause(job: StoredJob, error: ErrorInfo) -> Cause | None:
    if job.state == "cancelled":  # with any other error, the job had failed before it was cancelled
        return "expiry" if error.type == "Expired" else None
    if error.type == "TimeoutError" and error.message.startswith(TIMED_OUT):
        return "timeout"
    if error.traceback:
        return None if _SEEN in error.traceback else "fail"
    if error.type == WORKER_LOST:
        return "lost" if error.message in (LEASE_RAN_OUT, OUTCOME_LOST) else "crash"
    return "lost" if error.type == "Interrupted" else "fail"
