"""`gather` for a fake job: its children run at once as real jobs, in a store whose clock skips each wait."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

from treadle.context import AppContext
from treadle.enqueue.batch import EnqueueBatch
from treadle.enqueue.call import Call
from treadle.jobs.info import JobFailed, JobInfo
from treadle.jobs.unstored import UnstoredResult
from treadle.model.errors import JobCancelled, TreadleError
from treadle.schedules.scheduler import Scheduler
from treadle.stores.protocol import Store, TransactionalStore, UserTransaction
from treadle.stores.types import FINISHED, ClaimRequest, Enqueued, Micros, NewJob, StoredJob
from treadle.testing.drain import run_due_jobs
from treadle.testing.kept_loop import run_on_kept_loop
from treadle.testing.store import OWNER, KitStore, substitute_store
from treadle.workflows.gather import timeout_error
from treadle.workflows.steps import StepError

_MOST_WAITS = 200
_one_at_a_time = threading.RLock()  # each gather swaps its app's store


class _ChildrenStore(KitStore):
    """Holds gathered jobs. Any other job that those enqueue goes to the test's store, and is not run."""

    def __init__(self, outer: Store) -> None:
        super().__init__()
        self._outer: Any = outer
        self.time = outer.now()
        self.clock = lambda: self.time

    def add_children(self, jobs: Sequence[NewJob]) -> list[Enqueued]:
        """Stores the jobs here. No full queue refuses a child."""
        return super().enqueue([job._replace(template=job.template._replace(max_size=None)) for job in jobs])

    def enqueue(self, jobs: Sequence[NewJob]) -> list[Enqueued]:
        outer: Store = self._outer  # a child's own gather stores its children with `apply`
        return outer.enqueue(jobs)

    def enqueue_in(self, tx: UserTransaction, jobs: Sequence[NewJob]) -> list[Enqueued]:
        outer: TransactionalStore = self._outer
        return outer.enqueue_in(tx, jobs)


def run_children(
    name: str, calls: Sequence[Call[Any]], resources: Any, timeout: Micros | None
) -> list[tuple[Any, Exception | None]]:
    """Runs the calls to their end. Returns each one's result, or the error that a worker's `gather` has for it."""
    context = calls[0].target.context
    batch = EnqueueBatch(context, calls)
    if batch.has_transaction:
        raise StepError("A gathered call cannot have tx or on_commit.")
    with _one_at_a_time, ExitStack() as undo:
        store = _ChildrenStore(context.store)
        undo.enter_context(substitute_store(context, store))
        undo.callback(setattr, context, "lifespan", context.lifespan)
        context.lifespan = lambda: nullcontext(resources)
        with batch.outgoing() as jobs:
            stored_as = {job.id: answer.id for job, answer in zip(jobs, store.add_children(jobs), strict=True)}
        ids = [stored_as.get(id, id) for id in batch.ids()]
        ended = _run_until_finished(context, store, ids, None if timeout is None else store.time + timeout)
    late = {id for id, job in ended.items() if job.state not in FINISHED}
    error = timeout_error(name, sum(id in late for id in ids), len(ids))
    return [
        (None, error) if id in late else _ending(call, id, ended.get(id)) for call, id in zip(calls, ids, strict=True)
    ]


def _run_until_finished(
    context: AppContext, store: _ChildrenStore, ids: list[str], deadline: Micros | None
) -> dict[str, StoredJob]:
    """Returns the jobs as they finished, or as they were at the deadline."""
    if deadline == store.time:
        return store.get(ids)
    finished: dict[str, StoredJob] = {}
    for _ in range(_MOST_WAITS * len(ids)):
        run_on_kept_loop(run_due_jobs(context, Scheduler(context, []), lambda outcome, error: None))
        found = store.get(ids)
        finished |= {id: job for id, job in found.items() if job.state in FINISHED}
        if not (ids := [id for id in found if id not in finished]):
            return finished
        next_at = store.exchange(OWNER, 0, [], [ClaimRequest(list(context.definitions), None, 1)]).next_at
        if deadline is not None and (next_at is None or next_at >= deadline):
            return found | finished
        if next_at is None:
            break
        store.time = max(store.time, next_at)
    stuck = store.get(ids)[ids[0]]
    raise TreadleError(
        f"The gathered call of {stuck.task} stays {stuck.state}, so gather() would wait for ever. "
        "Under running_job(), a child needs its code in this app, and can wait only for other gathered calls."
    )


def _ending(call: Call[Any], id: str, job: StoredJob | None) -> tuple[Any, Exception | None]:
    if job is None or job.state == "cancelled":
        return None, JobCancelled(f"Job {id} of {call.target.manifest.task} was cancelled or removed.")
    if job.state == "failed":
        return None, JobFailed(JobInfo(job))
    definition = call.target.definition
    info: JobInfo[Any] = JobInfo(job, definition.signature if definition else None)
    return UnstoredResult(reason) if (reason := info.result_error) else info.result, None
