"""`undo`: a step that stores a call, to be run if the job fails or is cancelled. `undo_calls.py` runs it.

The step stores the id that the undo job will have, and a digest of the call if the work that it undoes may be repeated.
"""

import hashlib
import json
from typing import Any

from treadle.enqueue.call import Call, reusable
from treadle.jobs.spec import read_spec, with_workflow
from treadle.model.errors import InvalidOption
from treadle.model.names import new_id
from treadle.model.stored import to_text
from treadle.stores.types import Change, Fields, OrderedGate, StoredJob
from treadle.tasks.manifest import TaskManifest
from treadle.workflows.steps import StepError, StepLog
from treadle.workflows.undo_calls import UndoCall


def undo(log: StepLog, name: str, call: Call[Any]) -> None:
    """Stores the call, unless an earlier attempt did. An attempt that was asked to stop may still do so."""
    manifest, args = checked_call(call)
    digest = hashlib.sha256(f"{manifest.task} {args}".encode()).hexdigest()
    if (stored := log.recall("undo", name)) is not None:
        # A step that ended after a stop is not stored, and runs again. If it then does other work, both are undone.
        id, stored_digest = json.loads(stored)
        if stored_digest == digest and not log.attempt.is_stopping:
            log.writer.put([log.record("undo", name, to_text([id, None]))])
        if stored_digest in (None, digest):
            return
    attempt, new = log.attempt, UndoCall(new_id(), manifest.without_schedules(), args)
    if call.target.context is not attempt.context:
        raise StepError(f"The undo call of {manifest.task} belongs to another app.")
    gates = call.target.template_maker(attempt)(args).ordered_gates
    order = log.move_last(name)
    puts = [
        log.record("undo", name, to_text([new.id, digest if attempt.is_stopping else None])),
        new.put(attempt.claim.id, read_spec(attempt.claim.spec).workflow.run, order),
    ]
    log.writer.write(Change(puts=puts), lambda job: _with_undo(job, gates))


def checked_call(call: Call[Any]) -> tuple[TaskManifest, str]:
    """The manifest and arguments of an undo call. Raises StepError for one that cannot be made into a job later."""
    if not isinstance(call, Call):
        raise StepError(f"undo() takes a call made by task.prepare(), not {type(call).__name__}.")
    try:
        return reusable(call, "A call for undo()")
    except InvalidOption as error:
        raise StepError(str(error)) from None  # another attempt would make the same call


def _with_undo(job: StoredJob, gates: tuple[OrderedGate, ...]) -> Fields:
    if {each.gate for each in gates} & {each.gate for each in job.ordered_gates}:
        raise StepError("An undo call has this job's own Ordered key, so it would wait behind the failed job for ever.")
    return {"has_followup": True, "spec": with_workflow(job.spec, has_undo=True)}
