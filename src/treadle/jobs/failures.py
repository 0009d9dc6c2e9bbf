"""Failed and retrying jobs, grouped by task and error, from a bounded read."""

from collections import defaultdict
from itertools import chain
from typing import NamedTuple

from treadle.jobs.backlog import read_pages
from treadle.jobs.controls import is_archived
from treadle.jobs.error_groups import error_group
from treadle.jobs.outcomes import ErrorInfo, read_errors
from treadle.stores.protocol import Store
from treadle.stores.types import Selection, State, StoredJob

MAX_SCANNED = 2000  # no index leaves out the archived jobs, so they count too


class Failure(NamedTuple):
    """A group of jobs of one task that have the same last error."""

    task: str
    group: str  # for the filter `error_group`
    size: int
    latest: str  # the id of its newest job
    error: ErrorInfo | None  # of that job


class Failures(NamedTuple):
    """The groups found in one read."""

    groups: list[Failure]  # the largest first
    scanned: list[StoredJob]  # with the archived ones
    next_before: int | None  # where the jobs that were not read begin, if there are any


def read_failures(store: Store, state: State, most: int, before: int | None = None) -> Failures:
    """Groups the newest `most` jobs in this state. It passes over archived jobs, which a person has dealt with."""
    alike: defaultdict[tuple[str, str], list[tuple[str, ErrorInfo | None]]] = defaultdict(list)
    scanned: list[StoredJob] = []
    next_before = None
    for job in chain.from_iterable(read_pages(store, Selection(states=[state]), before, payloads=False)):
        if most == 0 or len(scanned) == MAX_SCANNED:
            next_before = scanned[-1].seq
            break
        scanned.append(job)
        if not is_archived(job):
            errors = read_errors(job.errors)
            alike[job.task, error_group(errors)].append((job.id, errors[-1] if errors else None))
            most -= 1
    groups = [Failure(task, group, len(jobs), *jobs[0]) for (task, group), jobs in alike.items()]
    return Failures(sorted(groups, key=lambda group: -group.size), scanned, next_before)
