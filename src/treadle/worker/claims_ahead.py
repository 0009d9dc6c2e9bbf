"""Claims a few jobs before their slots are free, so that a distant store leaves no slot idle."""

import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from math import inf

from treadle.context import AppContext
from treadle.jobs.spec import read_spec, write_spec
from treadle.stores.types import Claim, ClaimRequest
from treadle.tasks.definition import TaskDefinition
from treadle.worker.executor import AttemptKey, key_of
from treadle.worker.pace import Pace
from treadle.worker.settings import WorkerSettings
from treadle.worker.suspects import suspect_group

_PATIENCE_TRIPS = 10  # round trips that a job may wait for a slot, within the next two bounds
_LEAST_PATIENCE = 0.1  # seconds
_MOST_PATIENCE = 1.0
_PROBE_INTERVAL = 0.1  # seconds between requests for the jobs that cannot be claimed ahead
_MOST_QUEUES = 1000  # that it remembers, since an app may make up queue names without end


class ClaimsAhead:
    """Decides what to claim ahead, and keeps those jobs until they start. It is part of the claim state.

    The jobs stay here and not in the executor, so no timeout has begun for them and no child's crash touches them.
    `limited` gives the names of the store's LIMITS records, which other workers may have written.
    """

    def __init__(self, context: AppContext, settings: WorkerSettings, limited: Callable[[], Collection[str]]) -> None:
        self.pace = Pace()
        self._settings = settings
        self._limited = limited
        self._all_tasks = settings.task_names(context)
        self._records = {  # of each task whose code allows claiming ahead, the LIMITS records that would govern it
            task: {f"task:{name}" for name in context.aliases.all_names([task])}
            for task in self._all_tasks
            if _task_allows(context.definitions[task])
        }
        self._seen_queues: set[str] = set()  # that jobs have come from, since the last pause
        self._waiting: deque[tuple[float, Claim]] = deque()  # oldest first, each after the time when it is late
        self._paused_until = self._probe_at = -inf
        self._is_selective = False  # the latest request left out some of the worker's tasks or queues

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def late_at(self) -> float:
        """When the oldest job will have waited too long."""
        return self._waiting[0][0] if self._waiting else inf

    @property
    def needs_probe(self) -> bool:
        """Whether a free slot should go to a request for every task, since other jobs may be first in their queue."""
        return self._is_selective and time.monotonic() >= self._probe_at

    def note_probe(self) -> None:
        """Notes that an exchange asks for a job of any kind, for a free slot."""
        self._probe_at = time.monotonic() + _PROBE_INTERVAL

    def wanted(self, slots: int) -> int:
        """How many jobs should be waiting or on their way."""
        return self.pace.jobs_ahead(slots) if self._seen_queues and time.monotonic() >= self._paused_until else 0

    def request(self, free: int, spare: int, turn: int) -> ClaimRequest | None:
        """An exchange's only request, for its `free` slots and `spare` jobs more. None if it should not ask ahead.

        A reply does not say which request a job answers, so a job that must not wait never shares one with these.
        """
        limited, queues = self._limited(), self._settings.queues
        tasks = [task for task in self._records if self._allows_task(task)]
        if has_limited_queue := any(name.startswith("queue:") for name in limited):
            queues = [queue for queue in queues or sorted(self._seen_queues) if f"queue:{queue}" not in limited]
        self._is_selective = has_limited_queue or len(tasks) < len(self._all_tasks)
        if not tasks or queues == [] or spare <= 0 or (free and self.needs_probe):
            return None
        return ClaimRequest(tasks, queues, free + spare, turn, ahead=True)

    def note_claims(self, claims: Sequence[Claim]) -> None:
        """Pauses after a job that cannot be claimed ahead, so that those which can do not overtake more like it."""
        if len(self._seen_queues) > _MOST_QUEUES:
            self._seen_queues.clear()
        for claim in claims:
            if self._allows(claim):
                self._seen_queues.add(claim.queue)
            else:
                self._pause()

    def add(self, claims: Sequence[Claim], asked: int, free: int) -> tuple[list[Claim], list[Claim]]:
        """Takes the claims of a request for `asked` jobs, of which `free` have slots.

        It returns the jobs to start in those slots, and those to hand back since they may not wait. It keeps the rest.
        """
        if len(claims) < asked:  # the store has run out, or has stopped at a job that needs a free slot
            self._pause()
        patience = min(max(_PATIENCE_TRIPS * self.pace.round_trip, _LEAST_PATIENCE), _MOST_PATIENCE)
        late_at, urgent = time.monotonic() + patience, []
        for claim in claims:
            if self._allows(claim):
                self._waiting.append((late_at, claim))
            else:
                urgent.append(claim)
        return urgent[:free] + self.take(free - len(urgent)), urgent[free:]

    def take(self, count: int) -> list[Claim]:
        """Removes up to `count` of the oldest jobs."""
        return [self._waiting.popleft()[1] for _ in range(min(count, len(self._waiting)))]

    def give_up(self) -> list[Claim]:
        """Removes all the jobs, and pauses, so that the same ones are not claimed again at once."""
        self._pause()
        return self.take(len(self._waiting))

    def withdraw(self, keys: Collection[AttemptKey]) -> list[Claim]:
        """Removes those of these jobs that are waiting."""
        withdrawn = [claim for _, claim in self._waiting if key_of(claim) in keys]
        self._waiting = deque((late_at, claim) for late_at, claim in self._waiting if key_of(claim) not in keys)
        return withdrawn

    def _pause(self) -> None:
        self._paused_until = time.monotonic() + self.pace.long_time
        self._seen_queues.clear()

    def _allows_task(self, task: str) -> bool:
        return task in self._records and self._records[task].isdisjoint(self._limited())

    def _allows(self, claim: Claim) -> bool:
        """Whether a job has no limit, has an attempt to spare for its worker's crash, and can run in any child."""
        is_unlimited = self._allows_task(claim.task) and f"queue:{claim.queue}" not in self._limited()
        return is_unlimited and claim.attempt < read_spec(claim.spec).attempts and not suspect_group(claim)


def _task_allows(definition: TaskDefinition) -> bool:
    """Whether to ask for a task's jobs. The store would stop at each one that its task's options make unfit to wait."""
    settings = definition.manifest.settings
    frees_key_at_start = (dedupe := settings.get("dedupe")) and dedupe["frees"] == "started"
    if definition.limits or definition.batching or definition.isolated or frees_key_at_start:
        return False
    return settings.get("expires") is None and read_spec(write_spec(settings)).attempts > 1
