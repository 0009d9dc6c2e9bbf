"""Tells a tick that was missed from one that is only late."""

from functools import cached_property

from treadle.jobs.workers import LiveWorker, live_workers
from treadle.model.stored import parsed, to_text
from treadle.schedules.scheduled_call import ScheduledCall
from treadle.stores.protocol import Store
from treadle.stores.types import SECOND, Change, Micros, Put

_MAX_LATENESS = 60 * SECOND  # an older tick was missed, even if a worker was up, unless workers were busy ticking
_BACKLOG = "schedule_backlog", "served"  # while workers are behind: since when they have served ticks, and until when


class Lateness:
    """What one round knows of the workers that were up. It reads the store only if a tick is due."""

    def __init__(self, store: Store, now: Micros, up_since: Micros) -> None:
        self._store = store
        self._now = now
        self._up_since = up_since

    def served_since(self, schedule: ScheduledCall) -> Micros:
        """The time before which the schedule's ticks were missed."""
        if schedule.is_added:
            return self._added_since
        starts = [each.since for each in self._workers if schedule.is_ticked_by(each)]
        return max(min([self._up_since, *starts]), min(self._now - _MAX_LATENESS, self._added_since))

    def note_backlog(self) -> None:
        """Tells every worker's next rounds that ticks have had to wait for this one."""
        until = self._store.now()
        if until - self._now <= _MAX_LATENESS:  # or else the process was stopped, and not busy
            self._store.apply(Change(puts=[Put(*_BACKLOG, to_text([self._added_since, until]))]))

    def end_backlog(self) -> None:
        """Undoes `note_backlog`, once no tick is waiting."""
        self._store.apply(Change(puts=[Put(*_BACKLOG, None)]))

    @cached_property
    def _added_since(self) -> Micros:
        since = max(min([self._up_since, *(each.since for each in self._workers)]), self._now - _MAX_LATENESS)
        [text] = self._store.lookup([_BACKLOG])
        served, until = parsed(text, lambda found: (int(found[0]), int(found[1]))) or (since, 0)
        return min(since, served) if abs(self._now - until) <= _MAX_LATENESS else since

    @cached_property
    def _workers(self) -> list[LiveWorker]:
        return live_workers(self._store)
