"""A schedule's run that goes on in a new job, as when a framework's retry is a job of its own."""

from collections.abc import Sequence
from functools import partial

from treadle.context import AppContext
from treadle.enqueue.batch import EnqueueBatch
from treadle.enqueue.prepared import PreparedCall
from treadle.jobs.spec import read_spec, with_options
from treadle.schedules.overlap import RecentJobs
from treadle.stores.protocol import Store
from treadle.stores.types import Change, Claim, Enqueued, JobTemplate, NewJob


def continue_run(context: AppContext, old: Claim, calls: Sequence[PreparedCall]) -> None:
    """Enqueues the calls. If the job `old` stands for a schedule's run, the first new job takes its place.

    One write does both, since the new job may at once pass the run on in its turn, or the caller may die.
    """
    batch = EnqueueBatch(context, calls)
    if not calls or not (name := read_spec(old.spec).schedule_name):
        batch.store()
        return
    store = context.store
    batch.change_templates(partial(_of_schedule, name))
    batch.enqueue = lambda jobs: _replace(store, name, old.id, jobs[0].id, jobs)
    first, *_ = batch.store()
    if batch.has_transaction:  # which takes only jobs, and hides them from workers until its commit
        _replace(store, name, old.id, first.id, [])


def _of_schedule(name: str, template: JobTemplate) -> JobTemplate:
    return template._replace(spec=with_options(template.spec, schedule_name=name), has_followup=True)


def _replace(store: Store, name: str, old: str, new: str, jobs: Sequence[NewJob]) -> list[Enqueued]:
    """Stores the jobs, and with them puts the id `new` in place of `old` among the schedule's jobs."""
    while old in (recent := RecentJobs(store, [name])):
        if (made := store.apply(Change(puts=recent.replacing({old: new}), jobs=list(jobs)))) is not None:
            return made
    return store.enqueue(jobs) if jobs else []
