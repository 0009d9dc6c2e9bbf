"""A shortcut for step 3 of `resolver.py`: it releases the jobs that need one job alone, as the links of a chain do.

One write meets such a job's link and releases it. Without the shortcut the outcome is the same, in twice the calls.
"""

from collections import Counter
from collections.abc import Mapping

from treadle.context import AppContext
from treadle.jobs.spec import read_spec
from treadle.jobs.updates import apply_and_announce
from treadle.stores.types import Change, Micros, StoredJob
from treadle.workflows import dependant, links
from treadle.workflows.links import Link


def release_sole_dependants(
    context: AppContext, batch: list[Link], dependencies: Mapping[str, StoredJob], now: Micros
) -> set[Link]:
    """Returns the links that it has met, and whose dependants it has released."""
    store, link_counts = context.store, Counter(link.dependant for link in batch)
    candidates = [
        link
        for link in batch
        if link.kind in ("after", "result")
        and dependencies[link.dependency].state == "completed"
        and link_counts[link.dependant] == 1
        # This spares a wide fan-in the read of all its `needs`, each time that one of them completes.
        and next(links.unmet(store, link.dependant, 2), None) == [link]
    ]
    released: set[Link] = set()
    for page in links.pages(candidates, links.PAYLOAD_PAGE // 2):  # each link has two jobs to read
        found = store.get(list({id for link in page for id in (link.dependency, link.dependant)}))
        change, sole = Change(), []
        for link in page:
            dependency, job = found.get(link.dependency), found.get(link.dependant)
            if not dependency or not job or dependency.state != "completed" or not _waits_only_for(job, dependency):
                continue
            if len(result := dependency.result or "null") < dependant.BULK_MAX_RESULT_CHARS:
                change.patches.append(dependant.release_with(context, job, [result] * len(job.needs), now))
                change.puts += link.meet(dependency)
                sole.append(link)
        if sole and apply_and_announce(context, change):
            released.update(sole)
    return released


def _waits_only_for(job: StoredJob, dependency: StoredJob) -> bool:
    """A flagged job is left to its own review."""
    workflow = read_spec(job.spec).workflow
    is_linked = job.state == "waiting" and not job.needs_followup and workflow.unresolved and workflow.undoing is None
    return is_linked and set(job.needs) == {dependency.id}
