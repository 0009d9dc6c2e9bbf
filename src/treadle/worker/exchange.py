"""An exchange, as the worker that sends it keeps it."""

from dataclasses import dataclass

from treadle.stores.types import ClaimRequest, Outcome
from treadle.worker.executor import AttemptKey


@dataclass(slots=True, eq=False)
class Exchange:
    """One call of `Store.exchange`. If it fails it is sent again unchanged, so that the store repeats its claims."""

    number: int
    outcomes: list[Outcome]
    keys: list[AttemptKey]  # of the outcomes
    requests: list[ClaimRequest]
    top_ups: list[str]  # the batch tasks for which a request asks for the rest of a forming batch
    wanted: int  # the sum of the limits of its requests for free slots and for top-ups
    made_at: float  # by `perf_counter`
    asks_ahead: bool = False  # its one request is for the free slots, and for jobs that have no slot yet
    puts_off_claim: bool = False  # it leaves the free slots to the next poll or word of new work
    is_in_background: bool = False  # the claim thread must not wait for it, since jobs that were claimed ahead do
