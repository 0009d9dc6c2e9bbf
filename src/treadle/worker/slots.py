"""What limits a worker's claims beside the jobs that it holds: isolated jobs, and the slots that handlers lend."""

from collections.abc import Callable, Iterable

from treadle.context import AppContext
from treadle.stores.types import Claim, ClaimRequest
from treadle.worker.executor import AttemptKey, Loan, LoanAnswer, key_of
from treadle.worker.settings import WorkerSettings

_LOANS_PER_SLOT = 10
_LEAST_LOANS = 100
_LEAST_ISOLATED_LOANS = 8  # each keeps a process


class Slots:
    """Counts the isolated jobs and the lent slots. It is part of the claim state."""

    def __init__(self, context: AppContext, settings: WorkerSettings) -> None:
        self._settings = settings
        self._tasks = settings.task_names(context)
        self._stored_names = set(context.aliases.all_names(self._tasks))
        self.isolated_tasks = {name for name in self._tasks if settings.isolated and context.definitions[name].isolated}
        self._shared_tasks = [name for name in self._tasks if name not in self.isolated_tasks]
        self._isolated: set[AttemptKey] = set()  # from the start until the outcome; of a batch, only the leader
        self.lent: set[AttemptKey] = set()
        self.retaking: dict[AttemptKey, Callable[[], object]] = {}  # the lenders that wait for a slot, oldest first

    @property
    def isolated_room(self) -> int:
        """How many more isolated jobs may run."""
        return self._settings.isolated - len(self._isolated - self.lent)

    def requests(self, free: int, turn: int, forming: Iterable[str]) -> list[ClaimRequest]:
        """The claim requests of a worker with isolated tasks. `forming` has the tasks whose batches have yet to start.

        The last request names every task, so that the two kinds of job go in their queue's order. It comes last so
        that it finds the isolated jobs whenever the other kind has run out.
        """
        queues = self._settings.queues
        either = max(min(free, self.isolated_room - len(self.isolated_tasks.intersection(forming))), 0)
        limits = (self._shared_tasks, free - either), (self._tasks, either)
        return [ClaimRequest(tasks, queues, limit, turn) for tasks, limit in limits if tasks and limit > 0]

    def started(self, claims: Iterable[Claim]) -> None:
        """Notes which of the jobs that take a slot are isolated."""
        self._isolated.update(key_of(claim) for claim in claims if claim.task in self.isolated_tasks)

    def ended(self, keys: Iterable[AttemptKey]) -> None:
        """Forgets attempts that have their outcomes."""
        for key in keys:
            self._isolated.discard(key)
            self._end_loan(key)

    def lend(self, loan: Loan) -> LoanAnswer:
        """Frees a waiting handler's slot, unless too many are lent."""
        settings = self._settings
        is_full = len(self.lent) >= max(_LEAST_LOANS, _LOANS_PER_SLOT * settings.slots) or (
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
