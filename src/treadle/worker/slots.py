"""What limits a worker's claims beside the jobs that it holds: isolated jobs, and the slots that handlers lend."""

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from math import inf

from treadle.context import AppContext
from treadle.stores.types import Claim, ClaimRequest
from treadle.worker.executor import AttemptKey, Loan, LoanAnswer, key_of, task_of
from treadle.worker.settings import WorkerSettings

_LEAST_ISOLATED_LOANS = 8  # each keeps a process
_ISOLATED_INTERVAL = 0.02  # seconds between a busy worker's requests for isolated jobs, while they find none


class Slots:
    """Counts the isolated jobs and the lent slots. It is part of the claim state."""

    def __init__(self, context: AppContext, settings: WorkerSettings) -> None:
        self._settings = settings
        self._tasks = settings.task_names(context)
        self._stored_names = set(context.aliases.all_names(self._tasks))
        self.isolated_tasks = {name for name in self._tasks if settings.isolated and context.definitions[name].isolated}
        self._shared_tasks = [name for name in self._tasks if name not in self.isolated_tasks]
        self._has_only_isolated = bool(self.isolated_tasks) and not self._shared_tasks
        self._isolated: set[AttemptKey] = set()  # from the start until the outcome; of a batch, only the leader
        self.lent: set[AttemptKey] = set()
        self.retaking: dict[AttemptKey, Callable[[], object]] = {}  # the lenders that wait for a slot, oldest first
        self._ask_for_isolated_at = -inf

    @property
    def in_use(self) -> bool:
        """Whether an isolated job is running, or a slot is lent."""
        return bool(self._isolated or self.lent)

    @property
    def isolated_room(self) -> int:
        """How many more isolated jobs may run."""
        return self._settings.isolated - len(self._isolated - self.lent)

    @property
    def startable_tasks(self) -> list[str]:
        """The tasks whose jobs a free slot could start."""
        return self._tasks if self.isolated_room > 0 else self._shared_tasks

    def has_room(self, free: int) -> bool:
        """Whether some job could start in these free slots."""
        return free > 0 and (not self._has_only_isolated or self.isolated_room > 0)

    def requests(
        self, free: int, turn: int, forming: Collection[str], *, is_busy: bool, is_asking: bool
    ) -> list[ClaimRequest]:
        """The claim requests for the free slots. `forming` has the tasks whose batches have yet to start.

        With isolated tasks, the last request names every task, so that the two kinds of job go in their queue's order.
        It comes last so that it finds the isolated jobs whenever the other kind has run out. A second request costs
        the store, so a worker that `is_busy` with other jobs makes it only now and then. It is also left out if an
        exchange in flight `is_asking` for isolated jobs, which may take all the room.
        """
        queues, either = self._settings.queues, 0
        if self.isolated_tasks and not is_asking:
            either = max(min(free, self.isolated_room - len(self.isolated_tasks.intersection(forming))), 0)
            can_skip = is_busy and either < free and self._shared_tasks and not self._isolated and not forming
            if can_skip and time.monotonic() < self._ask_for_isolated_at:
                either = 0
            elif either:
                self._ask_for_isolated_at = time.monotonic() + _ISOLATED_INTERVAL
        limits = (self._shared_tasks, free - either), (self._tasks, either)
        # A worker with no tasks asks too, since only an answer ends its round.
        wanted = limits[1:] if self._has_only_isolated else limits
        return [ClaimRequest(tasks, queues, limit, turn) for tasks, limit in wanted if limit > 0]

    def asks_for_isolated(self, requests: Iterable[ClaimRequest]) -> bool:
        """Whether one of these is the request of `requests` that can bring isolated jobs."""
        return any(request.tasks is self._tasks for request in requests)

    def passed_over_isolated(self, requests: Iterable[ClaimRequest], forming: Collection[str]) -> bool:
        """Whether an exchange left out the isolated jobs, though one could start."""
        has_room = bool(self.isolated_tasks) and not self._isolated and not forming
        return has_room and not self.asks_for_isolated(requests)

    def started(self, claims: Sequence[Claim]) -> None:
        """Notes which of the jobs that take a slot are isolated."""
        if self.has_isolated(claims):
            self._ask_for_isolated_at = -inf
            self._isolated.update(key_of(claim) for claim in claims if claim.task in self.isolated_tasks)

    def has_isolated(self, claims: Sequence[Claim]) -> bool:
        """Whether any of these jobs is isolated."""
        return bool(self.isolated_tasks) and not self.isolated_tasks.isdisjoint(map(task_of, claims))

    def ended(self, keys: Iterable[AttemptKey]) -> None:
        """Forgets attempts that have their outcomes."""
        for key in keys:
            self._isolated.discard(key)
            self._end_loan(key)

    def lend(self, loan: Loan) -> LoanAnswer:
        """Frees a waiting handler's slot, unless too many are lent."""
        settings = self._settings
        is_full = len(self.lent) >= settings.most_loans or (
            loan.key in self._isolated
            and len(self._isolated & self.lent) >= max(_LEAST_ISOLATED_LOANS, settings.isolated)
        )
        if not is_full:
            self.lent.add(loan.key)
            return "lent"
        is_served = loan.task in self._stored_names and (settings.queues is None or loan.queue in settings.queues)
        return "refused" if is_served else "kept"

    def retake(self, key: AttemptKey, on_slot: Callable[[], object]) -> None:
        """Queues a lender for a slot. One that has lent nothing goes on at once."""
        if key in self.lent:
            self.retaking[key] = on_slot
        else:
            on_slot()

    def give_back(self, free: int, forming: Iterable[str]) -> None:
        """Gives up to `free` slots to the lenders that wait for one."""
        reserved = len(self.isolated_tasks.intersection(forming))
        for key in list(self.retaking):
            if free <= 0:
                break
            if key not in self._isolated or self.isolated_room > reserved:
                self._end_loan(key)
                free -= 1

    def _end_loan(self, key: AttemptKey) -> None:
        self.lent.discard(key)
        if on_slot := self.retaking.pop(key, None):
            on_slot()
