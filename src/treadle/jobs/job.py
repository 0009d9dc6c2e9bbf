"""A handle on one stored job."""

import json
import math
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from typing import Any, Generic, TypeVar, cast

from treadle.context import AppContext
from treadle.jobs import controls
from treadle.jobs.blockers import explain_blockers
from treadle.jobs.info import JobFailed, JobInfo, stored_job_of
from treadle.jobs.log_records import LogLine, read_lines, with_notes
from treadle.jobs.moves import apply_move
from treadle.jobs.outcomes import DEPENDENCY_CANCELLED
from treadle.jobs.spec import read_spec
from treadle.jobs.updates import UpdateRule
from treadle.jobs.waiting import Wait
from treadle.model.asynchronous import Stream, async_version
from treadle.model.call_threads import in_thread
from treadle.model.errors import JobCancelled, JobNotFound
from treadle.model.names import check_count, check_name
from treadle.model.times import Duration, to_seconds
from treadle.stores.types import FINISHED, StoredJob
from treadle.tasks.definition import TaskDefinition
from treadle.tasks.settings import Dependency
from treadle.workflows.awaited import read_awaited
from treadle.workflows.from_step import retry_from_step
from treadle.workflows.graph import Graph, read_graph
from treadle.workflows.output_reader import OutputStream
from treadle.workflows.output_records import Emitted
from treadle.workflows.placeholder import Placeholder
from treadle.workflows.signals import Sending, Signal, codec_of
from treadle.workflows.upstream import cancel_with_upstream

R = TypeVar("R", covariant=True)
S = TypeVar("S")

_LOG_PAUSE = 0.25


class Job(Dependency, Generic[R]):
    """A handle on one stored job.

    It holds no state of its own, so one made from an id in any process is as good as the first. The actions
    return whether they changed the job, and False for one that does not exist.
    """

    __slots__ = ("_context", "_definition", "created", "id")

    def __init__(
        self, context: AppContext, id: str, definition: TaskDefinition | None = None, created: bool = False
    ) -> None:
        self._context = context
        self._definition = definition
        self.id = id
        self.created = created  # False where an existing job absorbed the enqueue

    @property
    def future_result(self) -> R:
        """A placeholder for its result, as on a call."""
        return cast(R, Placeholder(self, self._definition.signature.returns if self._definition else Any))

    def result(self, timeout: Duration | None = None) -> R:
        """Waits for the job's result. Raises JobFailed, JobCancelled, JobNotFound or TimeoutError.

        A handler lends its slot to other jobs while it waits.
        """
        end = _end_of(timeout)
        with Wait(self._context, has_timeout=timeout is not None) as wait:
            status = self._read(payloads=False)
            while True:
                if status.state in FINISHED:
                    # The second read has the payloads. It can find the job unfinished again, after a retry.
                    if (info := self._snapshot()).state in FINISHED:
                        return _result_of(info)
                    status = stored_job_of(info)
                if time.monotonic() >= end:
                    raise self._overdue(timeout)
                status = self._checked(wait.until_changed(status, end))
                if time.monotonic() >= end:  # the job may have ended with no notification
                    status = self._read(payloads=False)

    async def aresult(self, timeout: Duration | None = None) -> R:
        """The async form of `result`. It takes no thread while it waits."""
        end = _end_of(timeout)
        async with Wait(self._context, has_timeout=timeout is not None) as wait:
            status = self._checked(await self._context.status_reads.submit(self.id))
            while True:
                if status.state in FINISHED:
                    if (info := await in_thread(self._snapshot)).state in FINISHED:
                        return await in_thread(_result_of, info)
                    status = stored_job_of(info)
                if time.monotonic() >= end:
                    raise await in_thread(self._overdue, timeout)
                status = self._checked(await wait.auntil_changed(status, end))
                if time.monotonic() >= end:
                    status = self._checked(await self._context.status_reads.submit(self.id))

    def info(self) -> JobInfo[R]:
        """A snapshot of the job as it is now."""
        info = self._snapshot()
        if read_spec(stored_job_of(info).spec).workflow.first_started_at:  # which storing any step sets
            _ = info.steps
        return info

    def _snapshot(self) -> JobInfo[R]:
        job = self._read(payloads=True)
        signature = self._definition.signature if self._definition else None
        return JobInfo(
            job, signature, explain_blockers(self._context.store, [job]).get(job.id), store=self._context.store
        )

    def watch(self) -> Stream[JobInfo[R]]:
        """Snapshots as the state and progress change, to the end. It may skip a change that another soon replaces."""
        return _Watch(self)

    def output(self, after: int = 0) -> Stream[Emitted]:
        """All that the job has emitted past this cursor, and then each new value, until the job has finished."""
        return OutputStream(self._context, self.id, check_count(after, "The cursor", 0, 2**53), self._checked)

    def logs(self) -> Sequence[LogLine]:
        """What its handler has logged so far, oldest first, if its task has `logs=True`. Raises JobNotFound."""
        self._read(payloads=False)
        return with_notes(read_lines(self._context.store, self.id))

    def graph(self, limit: int = 40) -> Graph:
        """Up to `limit` related jobs, nearest first: dependencies, dependants, parents and children."""
        return read_graph(self._context, self._read(payloads=True), check_count(limit, "The limit"))

    def cancel(self, *, upstream: bool = False) -> bool:
        """Cancels the job, and stops it if it is running. `upstream` also cancels the jobs that only it needs."""
        if not upstream:
            return self._control(controls.cancel)
        try:
            job = self._read(payloads=False)
        except JobNotFound:
            return False
        return cancel_with_upstream(self._context, job)

    def retry(self, *, queue: str | None = None, from_step: str | None = None) -> bool:
        """Runs the job now, a finished one with fresh attempts. With `queue`, it moves there.

        `from_step` forgets that stored step and those that began after it, and keeps the earlier ones.
        """
        queue = None if queue is None else check_name(queue, "The queue")
        if from_step is not None:
            name = check_name(from_step, "from_step")
            try:
                self._read(payloads=False)
            except JobNotFound:
                return False
            return retry_from_step(self._context, self.id, name, queue)
        return self._control(partial(controls.retry, now=self._context.store.now(), queue=queue), queue)

    def send(self, signal: Signal[S], value: S, *, id: str | None = None, tx: object = None) -> bool:
        """Gives the job a value for a `wait`, now or with `tx` if and when that commits. It never restarts a job.

        It returns False if `id` was sent to this job before, or if the job is completed or cancelled. A failed job
        keeps the value for its retry. Raises InvalidArguments or InboxFull.
        """
        return self._sending(signal, value, id).send(tx)

    async def asend(self, signal: Signal[S], value: S, *, id: str | None = None, tx: object = None) -> bool:
        """The async form of `send`, which also takes an async transaction."""
        return await self._sending(signal, value, id).asend(tx)

    def move(self, queue: str) -> bool:
        """Puts the job in another queue, and under that queue's limits. It keeps its state, due time and attempts.

        A running job is not moved. A full queue does not refuse the job, since `max_size` is for new ones.
        """
        queue = check_name(queue, "The queue")
        return self._control(partial(controls.move, queue=queue), queue)

    def fail(self, reason: str) -> bool:
        """Fails the job for good, which moves it to the dead-letter queue."""
        return self._control(partial(controls.fail, reason=str(reason), now=self._context.store.now()))

    def archive(self) -> bool:
        """Files a finished job under its UTC day, and keeps it."""
        return self._control(controls.archive)

    def remove(self) -> bool:
        """Deletes the job. A running one is stopped first."""
        return self._control(controls.remove)

    ainfo = async_version(info)
    alogs = async_version(logs)
    agraph = async_version(graph)
    acancel = async_version(cancel)
    aretry = async_version(retry)
    amove = async_version(move)
    afail = async_version(fail)
    aarchive = async_version(archive)
    aremove = async_version(remove)

    def _control(self, rule: UpdateRule, queue: str | None = None) -> bool:
        try:
            job = self._read(payloads=False)
        except JobNotFound:
            return False
        return bool(apply_move(self._context, [job], rule, queue))

    def _sending(self, signal: Signal[S], value: S, id: str | None) -> Sending:
        text = codec_of(signal).encode(value, self._context.max_payload)
        return Sending(self._context, self.id, self._checked, signal.name, text, id)

    def _read(self, *, payloads: bool) -> StoredJob:
        return self._checked(self._context.store.get([self.id], payloads=payloads).get(self.id))

    def _checked(self, job: StoredJob | None) -> StoredJob:
        if job is None or (job.request == "remove" and job.state in FINISHED):
            raise JobNotFound.of(self.id)
        if self._definition and job.task != self._definition.name and job.task not in self._definition.aliases:
            raise JobNotFound(f"Job {self.id!r} belongs to task {job.task!r}, not {self._definition.name!r}.")
        return job

    def _overdue(self, timeout: Duration | None) -> TimeoutError:
        job = self._read(payloads=False)
        why = explain_blockers(self._context.store, [job]).get(job.id, f"it is {job.state}")
        seconds = to_seconds(timeout, "The timeout")
        return TimeoutError(f"Job {self.id} did not finish within {seconds:g} s: {why}. It has not been cancelled.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Job {self.id}{f' of {self._definition.name}' if self._definition else ''}>"


def send_json(job: Job[Any], signal: str, text: str, id: str | None, *, wait: str | None = None) -> bool:
    """Sends JSON as it is written, for a caller that has no Signal to check it by. Raises InvalidArguments.

    With `wait`, a token of the job's, it sends only while the job is in the wait that that claim began.
    """
    context = job._context
    codec_of(Signal(signal, Any)).encode(json.loads(text), context.max_payload)  # checks its size and depth

    def checked(found: StoredJob | None) -> StoredJob:
        stored = job._checked(found)
        awaited = read_awaited(context.store, stored)
        if awaited and awaited.name == signal and wait in (None, str(stored.token)):
            awaited.check(text)
        elif wait is not None:
            raise JobNotFound.of(job.id)  # for which a send returns False
        return stored

    return Sending(context, job.id, checked, signal, text, id).send()


def follow_logs(job: Job[Any]) -> Iterator[LogLine]:
    """A job's log lines, and then each new one, until the job has finished."""
    last = 0
    while True:
        has_finished = job._read(payloads=False).state in FINISHED
        lines = read_lines(job._context.store, job.id)
        yield from with_notes(lines, last)
        if has_finished:
            return
        last = lines[-1].number if lines else last
        time.sleep(_LOG_PAUSE)


def snapshot_of(job: Job[R]) -> JobInfo[R]:
    """As `Job.info`, but it reads no steps until they are asked for."""
    return job._snapshot()


def _end_of(timeout: Duration | None) -> float:
    return math.inf if timeout is None else time.monotonic() + to_seconds(timeout, "The timeout")


_CANCELLED_BY = ("Expired", DEPENDENCY_CANCELLED)


def _result_of(finished: JobInfo[R]) -> R:
    if finished.state == "failed":
        raise JobFailed(finished)
    if finished.state == "cancelled":
        cause = "".join(f" {last.message}" for last in finished.errors[-1:] if last.type in _CANCELLED_BY)
        raise JobCancelled(f"Job {finished.id} of {finished.task} was cancelled.{cause}")
    return cast(R, finished.result)


class _Watch(Stream[JobInfo[R]]):
    """Follows one job, and yields a snapshot whenever it has changed."""

    def __init__(self, job: Job[R]) -> None:
        self._job = job

    def __iter__(self) -> Iterator[JobInfo[R]]:
        job, shown = self._job, None
        while True:
            status = stored_job_of(info := job.info())
            if shown != (shown := _visible(status)):
                yield info
            if info.state in FINISHED:
                return
            with Wait(job._context) as wait:
                while _visible(status) == shown:
                    status = job._checked(wait.until_changed(status, math.inf, sees_all=True))

    async def __aiter__(self) -> AsyncIterator[JobInfo[R]]:
        job, shown = self._job, None
        while True:
            status = stored_job_of(info := await in_thread(job.info))
            if shown != (shown := _visible(status)):
                yield info
            if info.state in FINISHED:
                return
            async with Wait(job._context) as wait:
                while _visible(status) == shown:
                    changed = await wait.auntil_changed(status, math.inf, sees_all=True)
                    status = job._checked(changed)

    def _chunks(self) -> Iterator[Sequence[JobInfo[R]] | float]:
        return ([each] for each in self)


def _visible(job: StoredJob) -> object:
    return job.state, job.attempt, job.progress
