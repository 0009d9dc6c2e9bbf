"""The seam between the half of a worker that speaks to the store and the half that runs handlers.

An embedded worker has both halves in one process. Under a supervisor, a pipe runs through this seam.
"""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Literal, NamedTuple, Protocol

from treadle.jobs.attempt import Notice
from treadle.jobs.outcomes import StopReason
from treadle.stores.types import Claim, HeldJob, Outcome, Progress, State

# A job's id and token. The id is not enough: a worker that lost a job may claim it again while the first attempt runs.
AttemptKey = tuple[str, str]
BatchMembers = Mapping[AttemptKey, Sequence[Claim]]  # the rest of each batch, by the key of its first job
Confirm = Callable[[AttemptKey, State | None], None]  # gets the state that the job took, or None if its lease was lost

key_of: Callable[[Claim | Outcome | Progress | HeldJob], AttemptKey] = itemgetter(0, 1)  # each starts with both
task_of: Callable[[Claim], str] = itemgetter(Claim._fields.index("task"))

# A slot that cannot be lent is kept if the awaited job is for other workers, and otherwise the wait is refused.
LoanAnswer = Literal["lent", "kept", "refused"]


class Loan(NamedTuple):
    """A handler's offer of its slot, while it waits for a job of this task and queue."""

    key: AttemptKey
    task: str
    queue: str


class Executor(Protocol):
    """Runs attempts. No method blocks, and each claim ends in exactly one outcome."""

    is_remote: bool  # it runs them in other processes

    def capacity(self) -> int:
        """The slots that it has now, free or not. A job that has lent its slot counts for none."""

    def start(self, claims: Sequence[Claim], members: BatchMembers) -> None:
        """Starts each claim in a slot. Its batch members run in the same call of its handler, and end before it."""

    def stop(self, key: AttemptKey, reason: StopReason) -> None:
        """Asks an attempt to stop. It does nothing for one that has ended."""


class OutcomeSink(Protocol):
    """Takes an executor's reports, from any thread. No method blocks for the store."""

    def finished(self, outcome: Outcome, confirm: Confirm | None) -> None:
        """Takes an attempt's outcome. `confirm` is called once the store has answered for it."""

    def progressed(self, progress: Progress) -> None:
        """Takes a handler's latest progress."""

    def timing(self, key: AttemptKey) -> None:
        """Learns that a handler with a timeout is about to start."""

    def completing(self, key: AttemptKey) -> None:
        """Learns that the handler is recording its own outcome, so the job will leave without being lost."""

    def lend(self, loan: Loan, on_answer: Callable[[LoanAnswer], object]) -> None:
        """Takes a waiting handler's offer of its slot. `on_answer` must not block."""

    def retake(self, key: AttemptKey, on_slot: Callable[[], object]) -> None:
        """Ends a loan, and calls `on_slot` once the handler has a slot again. That must not block."""

    def ask_for_notices(self, ids: Sequence[str], on_notice: Callable[[Notice], object]) -> None:
        """Learns of new jobs that a handler waits for, and gives one notice of each. `on_notice` must not block."""
