"""Lost workers and their jobs, as people see them: from when heartbeats are overdue, which is before recovery."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from treadle.jobs.roster import KEEP_LOST, read_absent
from treadle.jobs.workers import LiveWorker, parse_worker
from treadle.model.constants import FETCHER_PREFIX
from treadle.model.times import to_datetime
from treadle.stores.protocol import Store
from treadle.stores.types import SECOND, Micros, Selection, StoredJob

_PATIENCE: Micros = 5 * SECOND  # how late a heartbeat may be
_MAX_RUNNING = 1000  # running jobs that are read


@dataclass(frozen=True)
class LostWorker:
    """A worker that stopped sending heartbeats, and did not say that it was leaving."""

    id: str
    host: str
    pid: int
    seen_at: datetime  # once its lease has run out, this may be up to a minute early
    held: int  # jobs that it still holds
    recovered: int  # jobs that other workers have taken back


class Attendance:
    """Which workers are sending heartbeats, as of one moment."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.now = store.now()  # read first, so that a slow read makes no heartbeat look late
        records = sorted(store.workers())
        leased = [worker for record in records if (worker := parse_worker(record))]
        self.silent = {worker.id: worker for worker in leased if self._is_silent(worker)}  # their leases still stand
        self.present = [worker for worker in leased if worker.id not in self.silent]
        self._heard = {record.id for record in records} - self.silent.keys()

    def lost_among(self, jobs: Sequence[StoredJob]) -> list[StoredJob]:
        """Those of the jobs that run under a worker that is silent or has no lease. A fetched job has no heartbeats."""
        held = [job for job in jobs if job.holder and not job.holder.startswith(FETCHER_PREFIX)]
        # A job that started later belongs to a worker that may have started later too.
        unheard = [job for job in held if job.holder not in self._heard and (job.started_at or 0) <= self.now]
        # Read again, since the worker may have finished the job and left.
        found = self._store.get([job.id for job in unheard], payloads=False) if unheard else {}
        return [job for job in unheard if job.id in found and found[job.id].holder == job.holder]

    def lost_jobs(self, running: int) -> list[StoredJob]:
        """Reads a bounded number of lost jobs, unless the present workers account for all `running` jobs."""
        return self.lost_among(self._running) if running > sum(worker.running for worker in self.present) else []

    def lost_workers(self) -> list[LostWorker]:
        """Lists the workers that were lost in the last week, the most recent first."""
        found = [
            LostWorker(each.id, each.host, each.pid, to_datetime(each.seen_at), each.running, 0)
            for each in self.silent.values()
        ]
        absent = {id: entry for id, entry in read_absent(self._store).items() if id not in self.silent}
        held = Counter(job.holder for job in self._running) if absent else Counter()
        found += [
            LostWorker(id, entry.host, entry.pid, to_datetime(entry.seen_at), held[id], entry.recovered)
            for id, entry in absent.items()
            if held[id] or entry.seen_at > self.now - KEEP_LOST
        ]
        return sorted(found, key=lambda worker: worker.seen_at, reverse=True)

    def _is_silent(self, worker: LiveWorker) -> bool:
        """An idle worker sends a heartbeat each third of its lease, and one with a job several each second."""
        quiet, interval = self.now - worker.seen_at, worker.lease // 3
        if quiet > interval + min(interval, _PATIENCE):
            return True
        if not worker.running or quiet <= _PATIENCE:
            return False
        return any(job.holder == worker.id and self.now - (job.started_at or 0) > _PATIENCE for job in self._running)

    @cached_property
    def _running(self) -> list[StoredJob]:
        return self._store.page(Selection(states=["running"]), None, _MAX_RUNNING, payloads=False)
