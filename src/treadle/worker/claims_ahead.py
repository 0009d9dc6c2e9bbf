"""Claims a few jobs before their slots are free, so that a distant store leaves no slot idle."""

import time
from collections import deque
from collections.abc import Collection, Sequence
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


class ClaimsAhead:
    """Decides what to claim ahead, and keeps those jobs until they start. It is part of the claim state.

    The jobs stay here and not in the executor, so no timeout has begun for them and no child's crash touches them.
    """

    def __init__(self, context: AppContext, settings: WorkerSettings) -> None:
        self.pace = Pace()
        self._queues = settings.queues
        self._unfit_tasks = {task for task in settings.task_names(context) if not _is_fit(context.definitions[task])}
        self._waiting: deque[tuple[float, Claim]] = deque()  # oldest first, each after the time when it is late
        self._paused_until = -inf
        self._has_fit_jobs = False  # a claim since the last pause has brought a job that could have waited

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def late_at(self) -> float:
        """When the oldest job will have waited too long."""
        return self._waiting[0][0] if self._waiting else inf

    def wanted(self, slots: int) -> int:
        """How many jobs should be waiting or on their way."""
        return self.pace.jobs_ahead(slots) if self._has_fit_jobs and time.monotonic() >= self._paused_until else 0

    def request(self, tasks: Sequence[str], limit: int, turn: int) -> ClaimRequest:
        """An exchange's only request. It names the unfit tasks too, so that the store lets no job overtake theirs.

        A reply does not say which request a job answers, so a job that must not wait never shares one with these.
        """
        return ClaimRequest(tasks, self._queues, limit, turn, ahead=True, unfit_tasks=list(self._unfit_tasks))

    def note_claims(self, claims: Sequence[Claim]) -> None:
        """Pauses after a job that is unfit to wait, since a request that met another would leave free slots idle."""
        for claim in claims:
            if self._allows(claim):
                self._has_fit_jobs = True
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
        self._has_fit_jobs = False

    def _allows(self, claim: Claim) -> bool:
        """Whether a job is of a fit task, has an attempt to spare for its worker's crash, and can run in any child."""
        has_spare = claim.attempt < read_spec(claim.spec).attempts
        return claim.task not in self._unfit_tasks and has_spare and not suspect_group(claim)


def _is_fit(definition: TaskDefinition) -> bool:
    """Whether a task's own options let its jobs wait for a slot."""
    settings = definition.manifest.settings
    frees_key_at_start = (dedupe := settings.get("dedupe")) and dedupe["frees"] == "started"
    if definition.limits or definition.batching or definition.isolated or frees_key_at_start:
        return False
    return settings.get("expires") is None and read_spec(write_spec(settings)).attempts > 1
