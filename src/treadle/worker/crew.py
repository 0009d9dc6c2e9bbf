"""The seam between the half of a worker that speaks to the store and the half that runs handlers.

An embedded worker has both halves in one process. Under a supervisor, a pipe runs through this seam.
"""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Protocol

from treadle.model.outcomes import StopReason
from treadle.model.records import Claim, Outcome, Progress, State

Key = tuple[str, str]  # a job's id and token; a worker that lost a job may claim it again while the first still runs
Riders = Mapping[Key, Sequence[Claim]]  # the rest of each batch, by the key of its first job
Confirm = Callable[[Key, State | None], None]  # gets the state that the job took, or None if its lease was lost

key_of: Callable[[Claim | Outcome], Key] = itemgetter(0, 1)


class Crew(Protocol):
    """Runs attempts. No method blocks, and each claim ends in exactly one outcome."""

    is_remote: bool  # it runs them in other processes

    def capacity(self) -> int:
        """The slots that it has now, free or not."""

    def start(self, claims: Sequence[Claim], riders: Riders) -> None:
        """Each claim takes a slot. Its riders run in the same call of its handler, and are reported before it."""

    def stop(self, key: Key, reason: StopReason) -> None: ...


class Desk(Protocol):
    """Takes a crew's reports, from any thread. No method blocks for the store."""

    def finished(self, outcome: Outcome, confirm: Confirm | None) -> None: ...

    def progressed(self, progress: Progress) -> None: ...

    def timing(self, key: Key, timeout: float) -> None:
        """The handler is about to start, and has this many seconds."""

    def completing(self, key: Key) -> None:
        """The handler is recording its own outcome, so the job's leaving this worker will be no lost lease."""
