"""What a person can do to jobs, and the words for it."""

from collections.abc import Collection
from typing import Any, NamedTuple

from treadle import JobInfo, Jobs
from treadle.jobs.bulk import BulkAction
from treadle.jobs.info import stored_job_of
from treadle.jobs.query import bulk_action
from treadle.jobs.stamps import stamp
from treadle.model.names import check_choice
from treadle.stores.types import FINISHED, STATES


class JobAction(NamedTuple):
    """How the pages describe one action, and when they offer it."""

    effect: str
    states: Collection[str]  # those that it changes


_REASON = "Failed from the dashboard."
_ALL = frozenset(STATES)
JOB_ACTIONS = {
    "retry": JobAction("They run now, and finished ones get fresh attempts.", _ALL - {"running", "waiting"}),
    "move": JobAction("They go to another queue, and keep their state and due time.", _ALL - {"running"}),
    "cancel": JobAction("They will not run, and running ones are stopped.", _ALL - {"completed", "cancelled"}),
    "fail": JobAction("They go to the dead-letter queue.", _ALL - FINISHED),
    "archive": JobAction("Finished ones are filed under their day, and kept.", FINISHED),
    "remove": JobAction("They are deleted. This cannot be undone.", _ALL),
}


def check_action(name: object) -> str:
    """Checks the name of an action, from a form."""
    return check_choice(name, "The action", tuple(JOB_ACTIONS))


def stamped_id(job: JobInfo[Any]) -> str:
    """The value of a form's `id` field: the job, and the state in which the page shows it."""
    return f"{stamp(stored_job_of(job))}:{job.id}"


def on_all(action: str, jobs: Jobs[Any], queue: str | None = None) -> BulkAction:
    """The action on all of a query's jobs, not yet run. `queue` is for "move"."""
    return bulk_action(jobs, action, queue=queue if action == "move" else None, reason=_REASON)
