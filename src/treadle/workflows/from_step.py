"""`retry(from_step=)`: forgets a step and the later ones, in the write that retries the job."""

from treadle.context import AppContext
from treadle.jobs import controls
from treadle.jobs.moves import apply_move
from treadle.jobs.spec import read_spec, with_workflow
from treadle.jobs.updates import reread
from treadle.model.errors import InvalidOption, suggest
from treadle.stores.types import FINISHED, Change, Patch, StoredJob
from treadle.workflows.resolver import run_followups
from treadle.workflows.step_records import put_step, read_steps
from treadle.workflows.undo_calls import forget_calls


def retry_from_step(context: AppContext, id: str, name: str, queue: str | None) -> bool:
    """Retries a job with only the steps that began before this one. Returns whether it did."""
    while (job := reread(context, id)) and (patch := controls.retry(job, context.store.now())):
        if job.needs_followup and job.state in FINISHED:  # what follows from its end, such as `on_failure`, comes first
            run_followups(context, [job])
            continue
        change = _with_earlier_steps(context, job, patch, name)
        if queue is not None and job.queue != queue:
            apply_move(context, [job], lambda job: controls.move(job, queue), queue)
        elif context.store.apply(change) is not None:
            pending = {id}
            while jobs := [
                each for each in context.store.get([*pending], payloads=False).values() if each.needs_followup
            ]:
                pending = run_followups(context, jobs)
            return True
    return False


def _with_earlier_steps(context: AppContext, job: StoredJob, retry: Patch, name: str) -> Change:
    """The retry, in the same run even if the job had completed, and with the later steps deleted."""
    workflow = read_spec(job.spec).workflow
    if workflow.has_undo and job.state in ("failed", "cancelled"):
        raise InvalidOption(f"The steps of job {job.id} are undone, so it must start afresh. Leave out from_step.")
    steps = read_steps(context.store, job.id, workflow.run)
    if name not in steps:
        raise InvalidOption(f"Job {job.id} has stored no step named {name!r}.{suggest(name, steps)}")
    if not (first := steps[name].order):
        raise InvalidOption(f"Step {name!r} of job {job.id} was stored by Treadle 0.1.0, which kept no order of steps.")
    has_undo = any(step.kind == "undo" and step.order < first for step in steps.values())
    fields = retry.fields or {}
    spec = with_workflow(fields.get("spec", job.spec), run=workflow.run, has_undo=has_undo)
    later = [put_step(job.id, workflow.run, each, None) for each, step in steps.items() if step.order >= first]
    return Change([retry._replace(fields=fields | {"spec": spec})], later + forget_calls(context.store, job, first))
