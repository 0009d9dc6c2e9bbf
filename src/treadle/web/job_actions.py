"""What a person can do to jobs, and the words for it."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from treadle import Job, Jobs
from treadle.jobs.bulk import BulkAction
from treadle.jobs.query import bulk_action
from treadle.model.names import check_choice
from treadle.stores.types import FINISHED, STATES
from treadle.web.display import counted


class JobAction(NamedTuple):
    """How the pages describe one action, and when they offer it."""

    done: str
    effect: str
    states: Collection[str]  # those that it changes


_REASON = "Failed from the dashboard."
_ALL = frozenset(STATES)
JOB_ACTIONS = {
    "retry": JobAction("Retried", "They run now, and finished ones get fresh attempts.", _ALL - {"running", "waiting"}),
    "move": JobAction("Moved", "They go to another queue, and keep their state and due time.", _ALL - {"running"}),
    "cancel": JobAction(
        "Cancelled", "They will not run, and running ones are stopped.", _ALL - {"completed", "cancelled"}
    ),
    "fail": JobAction("Failed", "They go to the dead-letter queue.", _ALL - FINISHED),
    "archive": JobAction("Archived", "Finished ones are filed under their day, and kept.", FINISHED),
    "remove": JobAction("Removed", "They are deleted. This cannot be undone.", _ALL),
}


def check_action(name: object) -> str:
    """Checks the name of an action, from a form."""
    return check_choice(name, "The action", tuple(JOB_ACTIONS))


def carry_out(action: str, job: Job[Any], queue: str) -> bool:
    """Applies an action to a job, and returns whether that changed it. `queue` is for "move"."""
    if action == "move":
        return job.move(queue)
    if action == "fail":
        return job.fail(_REASON)
    return bool(getattr(job, action)())


def on_all(action: str, jobs: Jobs[Any], queue: str | None = None) -> BulkAction:
    """The action on all of a query's jobs, not yet run. `queue` is for "move"."""
    return bulk_action(jobs, action, queue=queue if action == "move" else None, reason=_REASON)


def notice(query: Mapping[str, str]) -> str | None:
    """Says what the last action did. Anyone can write an address, so none of the query's text is shown."""
    did, count = query.get("did", ""), query.get("n", "")
    if did == "send":
        return "The signal was sent."
    if did == "send-late":
        return "That wait had already ended, so nothing more was sent."
    if did in ("pause", "resume"):
        return f"The queue is {did}d."
    if did in JOB_ACTIONS and count.isdecimal() and len(count) < 13:
        return (
            f"{JOB_ACTIONS[did].done} {counted(int(count))}." if int(count) else "No job was in a state to be changed."
        )
    return None
