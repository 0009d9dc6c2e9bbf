"""Cancels a job along with the jobs that only it needs."""

from treadle.context import AppContext
from treadle.jobs import controls
from treadle.jobs.spec import read_spec
from treadle.model.errors import StoreUnavailable
from treadle.stores.types import FINISHED, StoredJob
from treadle.workflows import links
from treadle.workflows.resolver import apply_control, run_followups

_MOST_SWEEPS = 2000


def cancel_with_upstream(context: AppContext, job: StoredJob) -> bool:
    """Cancels the job, and then each dependency that no unfinished job needs any more. Returns whether any changed.

    It goes on past a job that has failed or is cancelled already, so calling it again finishes what a crash cut short.
    """
    if job.state == "completed":
        return False
    changed = apply_control(context, [job], controls.cancel)
    passed, level = {job.id}, [job.id]
    while level:
        # A dependency that is still needed comes up again, if the job that needs it is cancelled in its turn.
        needs = [id for each in links.read_with_payloads(context.store, level).values() for id in each.needs]
        level = []
        for page in links.pages([id for id in dict.fromkeys(needs) if id not in passed]):
            unlinked = _needs_without_links(context)  # read first, so that a job which is linked meanwhile is seen
            unneeded = [
                each
                for each in context.store.get(page, payloads=False).values()
                if each.state != "completed" and each.id not in unlinked and not _has_dependant(context, each.id)
            ]
            changed += apply_control(context, unneeded, lambda j: None if j.state in FINISHED else controls.cancel(j))
            level += [each.id for each in unneeded]
        passed.update(level)
    return bool(changed)


def _has_dependant(context: AppContext, id: str) -> bool:
    """Whether an unfinished job waits for this one, or has gathered it."""
    return any(
        job.state not in FINISHED
        for page in links.to_dependants(context.store, id)
        for job in context.store.get([link.dependant for link in page], payloads=False).values()
    )


def _needs_without_links(context: AppContext) -> set[str]:
    """The dependencies of the waiting jobs whose links no follow-up has written yet, as when no worker is up."""
    for _ in range(_MOST_SWEEPS):
        flagged = context.store.sweep(links.PAGE, recover=False, prune=False).needs_followup
        if len(flagged) < links.PAGE:
            ids = [job.id for job in flagged if job.state == "waiting" and read_spec(job.spec).workflow.unresolved]
            return {id for job in links.read_with_payloads(context.store, ids).values() for id in job.needs}
        run_followups(context, flagged)
    raise StoreUnavailable(
        "Too many new jobs await follow-up to tell which dependencies they need. Cancel again later."
    )
