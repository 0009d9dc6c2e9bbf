"""Failed and retrying jobs, grouped by task and error, from a bounded read."""

from collections import defaultdict
from itertools import chain
from typing import NamedTuple

from treadle.jobs.backlog import read_pages
from treadle.jobs.controls import is_dismissed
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
    passed: int = 0  # newer jobs, which earlier reads found to need nothing

    @property
    def gates(self) -> list[str]:
        """The ordered gates that the scanned jobs may block. Archiving a job does not take it out of its gates."""
        gates = (each for job in self.scanned for each in job.ordered_gates if not each.skip_failed)
        return list(dict.fromkeys(each.gate for each in gates))


def read_failures(store: Store, state: State, most: int, before: int | None = None) -> Failures:
    """Groups the newest `most` jobs in this state. It passes over dismissed jobs, which a person has dealt with."""
    alike: defaultdict[tuple[str, str], list[tuple[str, ErrorInfo | None]]] = defaultdict(list)
    scanned: list[StoredJob] = []
    next_before = None
    for job in chain.from_iterable(read_pages(store, Selection(states=[state]), before, payloads=False)):
        if most == 0 or len(scanned) == MAX_SCANNED:
            next_before = scanned[-1].seq
            break
        scanned.append(job)
        if not is_dismissed(job):
            errors = read_errors(job.errors)
            alike[job.task, error_group(errors)].append((job.id, errors[-1] if errors else None))
            most -= 1
    groups = [Failure(task, group, len(jobs), *jobs[0]) for (task, group), jobs in alike.items()]
    return Failures(sorted(groups, key=lambda group: -group.size), scanned, next_before)


class FailedJobReader:
    """Gets past any number of archived failures by bounded reads, each of which starts where the last one stopped.

    A dismissed job stays so until it fails again. So the jobs that were passed need nothing until the store's
    total of failures changes, and the reads then start again from the newest. Any thread may use a reader.
    """

    def __init__(self, *, is_bounded: bool = True) -> None:
        self._is_bounded = is_bounded  # if not, one call reads on until it finds something or comes to the end
        # The store and its total, where the next read starts, and how many jobs lie before that. Replaced whole.
        self._place: tuple[tuple[Store, int] | None, int | None, int] = None, None, 0

    def read(self, store: Store, total_failed: int, most: int) -> Failures:
        """Groups the newest `most` failed jobs that are not dismissed. Read `total_failed` before the call."""
        as_of, before, passed = self._place
        if as_of != (store, total_failed):
            before, passed = None, 0
        while True:
            found = read_failures(store, "failed", most, before)._replace(passed=passed)
            if found.next_before is None or found.groups or found.gates:
                return found
            before, passed = found.next_before, passed + len(found.scanned)
            self._place = (store, total_failed), before, passed
            if self._is_bounded:
                return found
