"""A job as users see it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from functools import cached_property
from typing import Any, Generic, TypeVar

from treadle.jobs.controls import is_archived
from treadle.jobs.first_start import first_start
from treadle.jobs.outcomes import ErrorInfo, read_errors
from treadle.jobs.spec import read_spec
from treadle.jobs.unstored import ResultNotStored, why_unstored
from treadle.model.errors import InvalidArguments, TreadleError
from treadle.model.stored import parsed
from treadle.model.times import to_datetime
from treadle.stores.protocol import Reader
from treadle.stores.types import Micros, NewJob, State, StoredJob
from treadle.tasks.signature import Signature
from treadle.workflows.step_info import StepInfo, read_step_infos

R = TypeVar("R", covariant=True)


class JobInfo(Generic[R]):
    """A read-only snapshot of a job. `args` and `result` are typed when reached through a task, else JSON values."""

    id: str
    task: str
    queue: str
    state: State
    attempt: int
    attempts: int
    priority: int
    progress: float | None  # 0 to 100
    progress_message: str | None
    blocked_by: str | None  # why it is not running, in words
    lost: bool  # its state is "running", but its worker has stopped sending heartbeats
    enqueued_at: datetime
    run_at: datetime
    started_at: datetime | None  # of its latest attempt
    finished_at: datetime | None
    archived_on: date | None
    parent: str | None  # the job that enqueued it
    needs: Sequence[str]  # the ids of the jobs that it was enqueued to wait for
    correlation_id: str | None
    trace_id: str | None
    meta: Mapping[str, str]
    _job: StoredJob
    _signature: Signature | None
    _store: Reader | None

    def __init__(
        self,
        job: StoredJob,
        signature: Signature | None = None,
        blocked_by: str | None = None,
        *,
        store: Reader | None = None,
    ) -> None:
        spec = read_spec(job.spec)
        progress, message = parsed(job.progress, _progress) or (None, None)
        finished_at = None if job.finished_at is None else to_datetime(job.finished_at)
        vars(self).update(
            _job=job,
            _signature=signature,
            _store=store,
            id=job.id,
            task=job.task,
            queue=job.queue,
            state=job.state,
            attempt=job.attempt,
            attempts=spec.attempts,
            priority=job.priority,
            progress=progress,
            progress_message=message,
            blocked_by=blocked_by,
            lost=job.state == "running" and blocked_by is not None,
            enqueued_at=to_datetime(job.enqueued_at),
            run_at=to_datetime(job.run_at),
            started_at=None if job.started_at is None else to_datetime(job.started_at),
            finished_at=finished_at,
            archived_on=finished_at.date() if finished_at and is_archived(job) else None,
            parent=spec.parent,
            needs=list(dict.fromkeys(job.needs)),
            correlation_id=spec.correlation_id,
            trace_id=spec.trace_id,
            meta=dict(spec.meta),
        )

    @cached_property
    def args(self) -> Mapping[str, Any]:
        """The arguments, by parameter name. Those that no longer fit the task stay JSON values, to be looked at."""
        if self._signature:
            with suppress(InvalidArguments):
                return self._signature.decode(self._job.args)
        values: dict[str, Any] | None = parsed(self._job.args, lambda found: {**found})
        if values is None:
            raise TreadleError(f"The stored arguments of job {self.id} are corrupt.")
        return values

    @property
    def result(self) -> R | None:
        """What the handler returned, or None until the job has completed. Raises ResultNotStored."""
        if (text := self._job.result) is None:
            return None
        if reason := self.result_error:
            raise ResultNotStored(reason)
        if (boxed := parsed(text, lambda found: [found])) is None:
            raise TreadleError(f"The stored result of job {self.id} is corrupt.")
        value: R = self._signature.result.decode(text) if self._signature else boxed[0]
        return value

    @property
    def result_error(self) -> str | None:
        """Why the job has no result though it completed: what its handler returned could not be stored."""
        return why_unstored(self._job.result, f"Job {self.id}")

    @cached_property
    def errors(self) -> Sequence[ErrorInfo]:
        """The last ten errors, oldest first."""
        return read_errors(self._job.errors)

    @property
    def first_started_at(self) -> datetime | None:
        """When its first attempt began. One that was given back with no step stored and no error does not count."""
        return None if (started := first_start(self._job)) is None else to_datetime(started)

    @cached_property
    def steps(self) -> Sequence[StepInfo]:
        """Its stored steps, in the order that they began. Unless `Job.info` has read them, the first use does."""
        return read_step_infos(self._store, self._job) if self._store and self.started_at else []

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("A JobInfo is a read-only snapshot. Change the job through app.job(id).")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JobInfo) and self._job == other._job

    def __hash__(self) -> int:
        return hash(self.id)

    def __reduce__(self) -> tuple[Any, ...]:
        # The copy has no store. Storing any step notes the first start, so a plain job needs no read.
        has_steps = "steps" in vars(self) or read_spec(self._job.spec).workflow.first_started_at
        return JobInfo, (self._job, None, self.blocked_by), {"steps": self.steps if has_steps else []}

    def __repr__(self) -> str:
        return f"<JobInfo {self.id} of {self.task}: {self.state}, attempt {self.attempt} of {self.attempts}>"


def _progress(found: Any) -> tuple[float | None, str | None]:
    percent, message = found
    return percent if isinstance(percent, int | float) else None, message if isinstance(message, str) else None


def as_stored(job: NewJob, now: Micros) -> StoredJob:
    """What a store makes of a new job, but for the seq and the version that it gives it."""
    template = job.template
    run_at = now + template.delay if template.at is None else template.at
    state: State = "waiting" if template.needs else "ready" if run_at <= now else "scheduled"
    return StoredJob(
        id=job.id,
        seq=0,
        version=0,
        task=template.task,
        queue=template.queue,
        state=state,
        priority=template.priority,
        spec=template.spec,
        attempt=0,
        errors=None,
        progress=None,
        enqueued_at=now,
        run_at=run_at,
        started_at=None,
        finished_at=None,
        expires_at=None if template.expires is None else run_at + template.expires,
        holder=None,
        token=None,
        request=None,
        has_followup=template.has_followup,
        needs_followup=bool(template.needs),
        parked_on=None,
        keys=template.keys,
        ordered_gates=template.ordered_gates,
        args=job.args,
        needs=template.needs,
    )


def stored_job_of(info: JobInfo[Any]) -> StoredJob:
    """The job that a snapshot was made from."""
    return info._job


class JobFailed(TreadleError):
    """The job failed for good. `info.errors` says why."""

    def __init__(self, info: JobInfo[Any]) -> None:
        super().__init__(info)
        self.info = info

    def __str__(self) -> str:
        cause = "".join(f": {last.type}: {last.message}" for last in self.info.errors[-1:])
        return f"Job {self.info.id} of {self.info.task} failed{cause}"
