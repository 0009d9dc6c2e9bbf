"""A job's stored undo calls, and the follow-up that makes jobs of them.

Each call is a record in its job's scope, named `undo:RUN:PLACE:ID`, where later calls sort first and ID is the id that
its undo job will have. One write deletes the first record, stores its undo job, and links the ended job to that. It
checks the ended job's version, so it lands once. When the link is met, the next call follows.
"""

import json
from typing import Any, NamedTuple

from treadle.jobs.spec import read_spec, with_workflow
from treadle.model.stored import to_text
from treadle.stores.protocol import Store
from treadle.stores.records import all_records
from treadle.stores.types import Change, Fields, Patch, Put, StoredJob, job_scope
from treadle.tasks.manifest import TaskManifest
from treadle.workflows import links
from treadle.workflows.own_jobs import child_of

_LAST_PLACE = 999_999_999
_STOPPING = "stopping:"  # before the id of a child that was still running when its gather timed out


class UndoCall(NamedTuple):
    """All that a process with none of the app's code needs to make an undo job."""

    id: str
    manifest: dict[str, Any]
    args: str

    def put(self, job_id: str, run: int, order: int) -> Put:
        """The write that stores the call. `order` is that of its step."""
        return Put(job_scope(job_id), f"{_prefix(run)}{_LAST_PLACE - order:09}:{self.id}", to_text(list(self)))


def is_undoing(job: StoredJob) -> bool:
    """Whether the job's undo has begun and has yet to end. The job does not run meanwhile, even if it was retried."""
    return read_spec(job.spec).workflow.undoing is not None


def is_to_be_undone(job: StoredJob) -> bool:
    """Whether the job is being undone, or has ended in a way that calls for that."""
    has_ended_badly = job.state in ("failed", "cancelled") and read_spec(job.spec).workflow.has_undo
    return (has_ended_badly or is_undoing(job)) and job.request != "remove"


def next_change(store: Store, job: StoredJob) -> Change | None:
    """The write that begins the job's undo, enqueues its next undo job, or ends its undo. None if none is due."""
    if not is_to_be_undone(job):
        return None
    workflow = read_spec(job.spec).workflow
    run = workflow.run if workflow.undoing is None else workflow.undoing
    if not is_undoing(job) and not _first_call(store, job, run):  # it failed, was undone, and is now cancelled
        return None
    if stopping := store.records(job_scope(job.id), _STOPPING, limit=links.PAGE):
        puts = [put for name in stopping for put in links.Link(name.removeprefix(_STOPPING), job.id, "undo").create()]
        return Change([_set_undoing(job, run)], [*puts, *(Put(job_scope(job.id), name, None) for name in stopping)])
    if links.first_unmet(store, job.id):  # an undo job or a gathered child has yet to finish
        return None if is_undoing(job) else Change([_set_undoing(job, run)])
    if not (first := _first_call(store, job, run)):
        return Change([_set_undoing(job, None)])
    name, call = first
    new = child_of(store, job, TaskManifest.of(call.manifest), call.id, call.args)
    return Change(
        [_set_undoing(job, run)],
        [Put(job_scope(job.id), name, None), *links.Link(new.id, job.id, "undo").create()],
        [new._replace(template=new.template._replace(has_followup=True, dedupe=None))],
    )


def note_stopping(store: Store, job_id: str, children: list[str]) -> list[Put]:
    """The writes that make an undo wait for those of a timed-out gather's children that have yet to stop."""
    found = store.get(children, payloads=False).values()
    return [Put(job_scope(job_id), _STOPPING + child.id, "1") for child in found if child.request == "cancel"]


def forget_calls(store: Store, job: StoredJob, first_order: int) -> list[Put]:
    """The writes that delete the calls of the steps from this order on."""
    prefix = _prefix(read_spec(job.spec).workflow.run)
    names = all_records(store, job_scope(job.id), prefix)
    orders = {name: _LAST_PLACE - int(name.removeprefix(prefix).partition(":")[0]) for name in names}
    return [Put(job_scope(job.id), name, None) for name, order in orders.items() if order >= first_order]


def _first_call(store: Store, job: StoredJob, run: int) -> tuple[str, UndoCall] | None:
    """The call that is to run next, with the name of its record."""
    page = store.records(job_scope(job.id), _prefix(run), limit=1)
    return next(((name, UndoCall(*json.loads(text))) for name, text in page.items()), None)


def _set_undoing(job: StoredJob, run: int | None) -> Patch:
    spec = with_workflow(job.spec, undoing=run)
    fields: Fields = {"spec": spec, "keep": read_spec(spec).retention}
    if run is None and job.state == "waiting":  # a person has retried it, and its review now releases it
        fields["needs_followup"] = True
    return Patch(job.id, job.version, fields)


def _prefix(run: int) -> str:
    return f"undo:{run}:"
