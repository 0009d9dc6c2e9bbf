"""What a supervisor and a child say to each other.

Claims and outcomes travel as bare tuples, which pickle several times faster than named ones. A whole slice is the
quickest way to make one.
"""

from collections.abc import Sequence, Set
from typing import Any, NamedTuple

from treadle.jobs.attempt import Notice
from treadle.jobs.outcomes import StopReason
from treadle.stores.types import Progress, State
from treadle.worker.executor import AttemptKey, BatchMembers, Loan, LoanAnswer

# To a child


class Start(NamedTuple):
    """Run these jobs."""

    claims: list[tuple[Any, ...]]
    members: BatchMembers


class Stop(NamedTuple):
    """Ask this job's handler to stop."""

    key: AttemptKey
    reason: StopReason


class Settled(NamedTuple):
    """The store has answered for an outcome that the child wanted confirmed."""

    key: AttemptKey
    state: State | None  # None if the job's lease was lost


class LendAnswered(NamedTuple):
    """The answer to a `Lend`."""

    key: AttemptKey
    answer: LoanAnswer


class Retaken(NamedTuple):
    """The answer to a `Retake`: the handler has a slot again."""

    key: AttemptKey


class Ping(NamedTuple):
    """Answer with a `Pong`. A child whose handler holds the GIL cannot."""


class Quit(NamedTuple):
    """Leave the app's lifespan, and exit."""


# From a child


class Ready(NamedTuple):
    """The child has entered the app's lifespan, and can take jobs."""


class Finished(NamedTuple):
    """These attempts have ended."""

    outcomes: list[tuple[Any, ...]]
    to_confirm: Set[AttemptKey]  # each of these gets a `Settled`


class Progressed(NamedTuple):
    """Handlers have reported progress."""

    reports: list[Progress]


class Completing(NamedTuple):
    """A handler is recording its own outcome, so the job will leave this worker without being lost."""

    key: AttemptKey


class Lend(NamedTuple):
    """A handler waits for another job, and offers its slot."""

    loan: Loan


class Retake(NamedTuple):
    """A handler that offered its slot has done waiting, and needs one to go on."""

    key: AttemptKey


class AskForNotices(NamedTuple):
    """A handler waits for these new jobs. Each gets a `Notice`."""

    ids: Sequence[str]


class Pong(NamedTuple):
    """The answer to a `Ping`."""

    on_loop: AttemptKey | None  # the job that is running on the child's event loop at this moment


class OverMemory(NamedTuple):
    """The child has grown past `--max-memory`."""


_ToChild = Start | Stop | Settled | LendAnswered | Retaken | Notice | Ping | Quit
_FromChild = Ready | Finished | Progressed | Completing | Lend | Retake | AskForNotices | Pong | OverMemory
Message = _ToChild | _FromChild
