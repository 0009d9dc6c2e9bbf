"""`gather`: a step that enqueues children, waits for them all, and on its replay returns their results.

The step stores the children's ids and tasks. Each child is a dependency of the gathering job, with a link of the kind
"gather", so the resolver delivers its end as an input whether it completed or not.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from treadle.enqueue.batch import EnqueueBatch
from treadle.enqueue.call import Call
from treadle.jobs import controls
from treadle.jobs.info import JobFailed, JobInfo
from treadle.jobs.spec import read_spec, with_workflow
from treadle.jobs.unstored import UnstoredResult, why_unstored
from treadle.jobs.updates import reread
from treadle.model.errors import JobCancelled
from treadle.model.stored import to_text
from treadle.stores.protocol import Store
from treadle.stores.types import Change, NewJob, Put, StoredJob
from treadle.workflows import links
from treadle.workflows.resolver import apply_control
from treadle.workflows.steps import StepError, StepLog


def gather(log: StepLog, name: str, calls: Iterable[Call[Any]], *, return_exceptions: bool) -> list[Any]:
    """Returns the children's results in order, or suspends the attempt until all have finished."""
    if (stored := log.recall("gather", name)) is None:
        if _start_children(log, name, list(calls)):
            log.suspend("waiting")
        return []
    ids, tasks = json.loads(stored)
    inputs, unsuccessful = _read_inputs(log, ids)
    results: list[Any] = []
    for id, task in zip(ids, tasks, strict=True):
        state, text = inputs[id]
        if reason := why_unstored(text, f"Job {id}"):
            results.append(UnstoredResult(reason))
            continue
        if state == "completed":
            definition = log.attempt.context.find_definition(task)
            results.append(definition.signature.result.decode(text) if definition else json.loads(text))
            continue
        error: Exception = JobCancelled(f"Job {id} of {task} was cancelled or removed.")
        if state == "failed" and id in unsuccessful:
            error = JobFailed(JobInfo(unsuccessful[id], store=log.attempt.context.store))
        if not return_exceptions:
            _raise_for_child(log, error, id)
        results.append(error)
    return results


def _start_children(log: StepLog, name: str, calls: list[Call[Any]]) -> list[str]:
    """Stores the step, the children and their links in one write. Returns the children's ids."""
    context, own_id = log.attempt.context, log.attempt.claim.id
    batch = EnqueueBatch(context, calls)
    if batch.has_transaction:
        raise StepError("A gathered call cannot have tx or on_commit.")
    with batch.outgoing() as jobs:
        jobs = list(context.stored_rules.apply(context.store, jobs))
        if own := reread(context, own_id):  # if the job is gone, the write below raises
            _refuse_own_gates(own, jobs)
            jobs = batch.with_default_priority(jobs, own.priority)
        # No full queue refuses a child, and each must report its end.
        jobs = [job._replace(template=job.template._replace(has_followup=True, max_size=None)) for job in jobs]
        stored_as, rest = _store_deduped(context.store, jobs)
        ids = [stored_as.get(id, id) for id in batch.ids()]
        if own_id in ids:
            raise StepError("A job cannot gather itself.")
        record = log.record("gather", name, to_text([ids, [call.target.manifest.task for call in calls]]))
        _link(log, list(dict.fromkeys(ids)), Change(puts=[record], jobs=rest))
    return ids


def _refuse_own_gates(job: StoredJob, children: Sequence[NewJob]) -> None:
    own = {each.gate for each in job.ordered_gates}
    if any(each.gate in own for child in children for each in child.template.ordered_gates):
        raise StepError("A gathered call has this job's own Ordered key, so each would wait for the other for ever.")


def _store_deduped(store: Store, jobs: list[NewJob]) -> tuple[dict[str, str], list[NewJob]]:
    """Stores the jobs that have a dedupe key. Returns the id that each took, and the other jobs.

    Which job absorbs one is known only once it is stored. If the attempt then crashes, dedupe makes a repeat harmless.
    """
    if not (deduped := [job for job in jobs if job.template.dedupe]):
        return {}, jobs
    stored_as = {job.id: answer.id for job, answer in zip(deduped, store.enqueue(deduped), strict=True)}
    return stored_as, [
        job._replace(template=job.template._replace(needs=tuple(stored_as.get(id, id) for id in job.template.needs)))
        for job in jobs
        if not job.template.dedupe
    ]


def _link(log: StepLog, children: list[str], change: Change) -> None:
    """Applies the change along with a link to each child."""
    change.puts += [put for id in children for put in links.Link(id, log.attempt.claim.id, "gather").create()]
    # The follow-up of a cancelled job cancels its children.
    made = log.write(change, lambda job: {"has_followup": True} if children else {})
    log.attempt.context.announce("enqueued", [each.id for each in made if each.created])


def _read_inputs(log: StepLog, ids: list[str]) -> tuple[dict[str, links.Input], dict[str, StoredJob]]:
    """What each child delivered, and the children that did not complete. It waits again for any that has moved on."""
    context, own_id = log.attempt.context, log.attempt.claim.id
    found = zip(ids, links.read_inputs(context.store, own_id, ids), strict=True)
    inputs = {id: delivered for id, delivered in found if delivered}
    unsuccessful = links.read_with_payloads(context.store, [id for id in inputs if inputs[id].state != "completed"])
    # Children that were cancelled along with this job are revived along with it.
    revived = {id: job for id, job in unsuccessful.items() if read_spec(job.spec).workflow.ended_by == own_id}
    apply_control(context, list(revived.values()), lambda child: controls.retry(child, context.store.now()))
    moved_on = {id for id, job in unsuccessful.items() if id in revived or job.state != inputs[id].state}
    if unmet := [id for id in dict.fromkeys(ids) if id not in inputs or id in moved_on]:
        _link(log, unmet, Change(puts=[Put(*links.input_key(own_id, id), None) for id in unmet]))
        log.suspend("waiting")
    return inputs, unsuccessful


def _raise_for_child(log: StepLog, error: Exception, child: str) -> NoReturn:
    """Notes which child the error is for, so that retrying that child revives this job."""
    # A job with a stop request is ended by the request, and no child's retry may revive it.
    log.write(Change(), lambda job: {} if job.request else {"spec": with_workflow(job.spec, ended_by=child)})
    log.attempt.gather_error = error
    raise error
