"""Optional reads for monitoring: the jobs that are next, how much of each limit is used, and the store's space."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from treadle.stores.types import Micros

NEARLY_FULL = 0.9  # the share of its limit from which a store warns


class GateUse(NamedTuple):
    """How much of a gate is taken."""

    held: int  # permits out
    spent: int  # of a window: the costs of the starts that it remembers since the time that was asked about
    drawn: float  # of a bucket: how many tokens it lacked at `drawn_at`
    drawn_at: Micros
    idle_at: Micros  # of a rate: when its past starts stop mattering
    first: str | None  # of an ordered gate: the id of the job at its front


class Space(NamedTuple):
    """How much memory or disk a store takes, in bytes. None is for a figure that is hidden, or for no limit."""

    used: int | None = None
    limit: int | None = None
    is_full: bool = False  # it refuses new jobs
    warning: str | None = None  # with the remedy, if it is full or nearly so


@runtime_checkable
class SamplingStore(Protocol):
    """A store that can show what its limits hold back, at a cost that does not grow with the number of jobs."""

    def sample_ready(self, queue: str, task: str, limit: int, in_line: int) -> dict[str, int]:
        """Returns the ids of a lane's next `limit` unparked jobs, and of as many of its oldest other ready jobs, though
        no more than READY_SAMPLE of those.

        Each has the number of jobs with the same keys that are in line behind it, or any lower number. A store that
        must read jobs to count them reads no more than `in_line` in all.
        """

    def gate_use(self, gates: Sequence[tuple[str, Micros]]) -> list[GateUse]:
        """Returns the use of each gate, given its name and the time after which starts count as `spent`."""


@runtime_checkable
class MeasuringStore(Protocol):
    """A store that knows how near it is to running out of memory or disk."""

    def space(self) -> Space:
        """Measures the store now. It works while the store is full."""
