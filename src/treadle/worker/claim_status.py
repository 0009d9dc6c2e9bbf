"""What the claim thread tells the other threads."""

from math import inf
from typing import NamedTuple

from treadle.worker.executor import AttemptKey


class ClaimStatus(NamedTuple):
    """An unchanging copy of what other threads need to know of the claim state."""

    held: tuple[AttemptKey, ...] = ()
    busy_since: float | None = None  # when `held` stopped being empty
    claimed: int = 0  # jobs, since the start
    is_idle: bool = True  # it holds no job, and waits for no reply or callback
    has_outcomes: bool = False  # that the store has yet to record
    claim_in_flight: bool = False
    round_is_over: bool = False
    drained_at: float = -inf  # `made_at` of the latest exchange that reached the end of the due jobs
    fault: Exception | None = None  # while exchanges or heartbeats are failing
