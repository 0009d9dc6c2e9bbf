"""Cancels a job along with the jobs that only it needs."""

from collections import defaultdict
from collections.abc import Iterator

from treadle.context import AppContext
from treadle.jobs import controls
from treadle.jobs.spec import read_spec
from treadle.model.errors import StoreUnavailable
from treadle.stores.types import FINISHED, Change, Put, StoredJob
from treadle.workflows import links
from treadle.workflows.actions import apply_control
from treadle.workflows.resolver import run_followups

_MOST_SWEEPS = 2000


def cancel_with_upstream(context: AppContext, job: StoredJob) -> bool:
    """Cancels the job, and then each dependency that no unfinished job needs any more. Returns whether any changed.

    It goes on past a job that has failed or is cancelled already, so calling it again finishes what a crash cut short.
    """
    if job.state == "completed":
        return False
    _spare_needed_children(context, [job])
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
                if each.state != "completed" and each.id not in unlinked and not any(_dependants(context, each.id))
            ]
            _spare_needed_children(context, unneeded)
            changed += apply_control(context, unneeded, lambda j: None if j.state in FINISHED else controls.cancel(j))
            level += [each.id for each in unneeded]
        passed.update(level)
    return bool(changed)


def _spare_needed_children(context: AppContext, jobs: list[StoredJob]) -> None:
    """Notes which of the children that would be cancelled with these jobs must run on, for some other job."""
    gatherer_of = dict(_own_children(context, jobs))
    if not gatherer_of:
        return
    ending, unlinked = {*gatherer_of, *(job.id for job in jobs)}, _needs_without_links(context)
    needs: defaultdict[str, list[str]] = defaultdict(list)
    for child in gatherer_of:
        for id in {*unlinked.get(child, ()), *_dependants(context, child)}:
            needs[id].append(child)
    spared: set[str] = set()
    going_on = [id for id in needs if id not in ending]
    while going_on:
        found = set(needs[going_on.pop()]) - spared
        spared |= found
        going_on += found
    for page in links.pages([(gatherer_of[id], id) for id in spared]):
        puts = [Put(*links.spared_key(job.id, id), str(read_spec(job.spec).workflow.retried)) for job, id in page]
        context.store.apply(Change(puts=puts))


def _own_children(context: AppContext, jobs: list[StoredJob]) -> Iterator[tuple[str, StoredJob]]:
    """The id of each unfinished job that one of these enqueued with `gather`, and its gatherer, all the way down."""
    pending = [job for job in jobs if job.has_followup]
    while pending:
        gatherer = pending.pop()
        for page in links.unmet(context.store, gatherer.id):
            ids = [link.dependency for link in page if link.kind == "gather"]
            for child in context.store.get(ids, payloads=False).values():
                if child.state not in FINISHED and read_spec(child.spec).parent == gatherer.id:
                    pending.append(child)
                    yield child.id, gatherer


def _dependants(context: AppContext, id: str) -> Iterator[str]:
    """The ids of the unfinished jobs that wait for this one, or have gathered it."""
    return (
        job.id
        for page in links.to_dependants(context.store, id)
        for job in context.store.get([link.dependant for link in page], payloads=False).values()
        if job.state not in FINISHED
    )


def _needs_without_links(context: AppContext) -> dict[str, list[str]]:
    """By dependency, the waiting jobs whose links no follow-up has written yet, as when no worker is up."""
    for _ in range(_MOST_SWEEPS):
        flagged = context.store.sweep(links.PAGE, recover=False, prune=False).needs_followup
        if len(flagged) < links.PAGE:
            ids = [job.id for job in flagged if job.state == "waiting" and read_spec(job.spec).workflow.unresolved]
            dependants: dict[str, list[str]] = {}
            for job in links.read_with_payloads(context.store, ids).values():
                for id in job.needs:
                    dependants.setdefault(id, []).append(job.id)
            return dependants
        run_followups(context, flagged)
    raise StoreUnavailable(
        "Too many new jobs await follow-up to tell which dependencies they need. Cancel again later."
    )
