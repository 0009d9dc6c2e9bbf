"""A shortcut for step 3 of `resolver.py`: it finds the jobs that need one job alone, as the links of a chain do.

One write meets such a job's link and releases it. Without the shortcut the outcome is the same, in twice the calls.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from treadle.context import AppContext
from treadle.jobs.spec import read_spec
from treadle.stores.types import Change, Micros, Patch, Put, StoredJob
from treadle.workflows import dependant, links
from treadle.workflows.links import Link

PAGE = links.PAYLOAD_PAGE // 2  # links, each of which has two jobs to read


class Release(NamedTuple):
    """The writes that meet a job's only link and release the job. They must land together."""

    link: Link
    patch: Patch
    puts: list[Put]


def sole_releases(
    context: AppContext, batch: list[Link], dependencies: Mapping[str, StoredJob], now: Micros
) -> Iterator[list[Release]]:
    """Finds those of the links whose dependants need nothing else, a page at a time. It writes nothing."""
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
    for page in links.pages(candidates, PAGE):
        found = store.get(list({id for link in page for id in (link.dependency, link.dependant)}))
        releases = []
        for link in page:
            dependency, job = found.get(link.dependency), found.get(link.dependant)
            if not dependency or not job or dependency.state != "completed" or not _waits_only_for(job, dependency):
                continue
            if len(result := dependency.result or "null") < dependant.BULK_MAX_RESULT_CHARS:
                patch = dependant.release_with(context, job, [result] * len(job.needs), now)
                releases.append(Release(link, patch, link.meet(dependency)))
        if releases:
            yield releases


def as_change(releases: list[Release]) -> Change:
    """The write that makes these releases."""
    return Change([each.patch for each in releases], [put for each in releases for put in each.puts])


def _waits_only_for(job: StoredJob, dependency: StoredJob) -> bool:
    """A flagged job is left to its own review."""
    workflow = read_spec(job.spec).workflow
    is_linked = job.state == "waiting" and not job.needs_followup and workflow.unresolved and workflow.undoing is None
    return is_linked and set(job.needs) == {dependency.id}
