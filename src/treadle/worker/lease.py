"""A worker's lease, and the thread that renews it."""

import threading
import time
from collections.abc import Callable, Collection, Mapping
from math import inf

from treadle.context import AppContext
from treadle.jobs.outcomes import StopReason
from treadle.model.names import new_id
from treadle.stores.types import SECOND, LeaseOwner, Progress
from treadle.worker.claim_status import ClaimStatus
from treadle.worker.executor import AttemptKey, key_of
from treadle.worker.settings import RETRY_SECONDS
from treadle.worker.threads import start_thread

_BUSY_INTERVAL = 0.4  # seconds; a heartbeat brings cancels, which must reach a handler within a second
_PROGRESS_INTERVAL = 0.05


class Lease:
    """Sends heartbeats, which renew the lease, write progress, and find the jobs that must stop.

    After each heartbeat, `on_heartbeat` gets those jobs, and those that the store lists and the worker did not expect.
    `on_fault` gets the error of one that failed. Neither may block.
    """

    def __init__(
        self,
        context: AppContext,
        seconds: float,
        status: Callable[[], ClaimStatus],
        on_heartbeat: Callable[[Mapping[AttemptKey, StopReason], Collection[AttemptKey]], None],
        on_fault: Callable[[Exception], None],
    ) -> None:
        self.owner = LeaseOwner(new_id(), round(seconds * SECOND))
        self._context = context
        self._seconds = seconds
        self._status = status
        self._on_heartbeat = on_heartbeat
        self._on_fault = on_fault
        self._progress: dict[AttemptKey, Progress] = {}  # each job's latest, until the store has it
        self._progress_lock = threading.Lock()
        self._heartbeat_lock = threading.Lock()  # one at a time, so that older progress never lands on newer
        self._renewed_at = -inf
        self._interrupted_at = -inf
        self._wake = threading.Event()
        self._closed = threading.Event()

    def begin(self, about: str, declared: str | None) -> None:
        """Sends the first heartbeat, which lists the worker in the store."""
        self.owner = self.owner._replace(about=about, declared=declared)
        self._heartbeat()

    def keep_renewing(self) -> None:
        """Starts the lease thread."""
        self._thread = start_thread("treadle-lease", self._run)

    def add_progress(self, progress: Progress) -> None:
        """Queues a job's progress for the next heartbeat, and brings that heartbeat forward."""
        with self._progress_lock:
            is_first = not self._progress
            self._progress[key_of(progress)] = progress
        if is_first:
            self._wake.set()

    def flush_progress(self, keys: Collection[AttemptKey]) -> None:
        """Sends a heartbeat from the calling thread, if any of these jobs has progress that has yet to land."""
        if not keys:
            return
        with self._progress_lock:
            is_pending = self._progress and not self._progress.keys().isdisjoint(keys)
        if is_pending:
            self._heartbeat()

    def note_interruption(self) -> None:
        """Notes that this worker was kept from the store. Others may have been too, so they get a lease to report."""
        self._interrupted_at = time.monotonic()

    def trusts_others(self) -> bool:
        """Whether another worker whose lease has run out can be taken for dead."""
        return not self._is_overdue(self._renewed_at) and time.monotonic() > self._interrupted_at + self._seconds

    def close(self) -> None:
        """Ends the lease thread, and waits for its last heartbeat."""
        self._closed.set()
        self._wake.set()
        self._thread.join()

    def give_up(self) -> None:
        """Tells the store that the worker has left."""
        self._context.store.heartbeat(self.owner._replace(lease=0))

    def _run(self) -> None:
        while not self._closed.is_set():
            if (wait := self._next_heartbeat() - time.monotonic()) > 0:
                self._wake.wait(min(wait, _BUSY_INTERVAL))  # no longer, since nobody says when the worker gets busy
                self._wake.clear()
                continue
            try:
                self._heartbeat()
            except Exception as error:
                self._on_fault(error)
                self._closed.wait(RETRY_SECONDS)

    def _next_heartbeat(self) -> float:
        due = self._renewed_at + min(_PROGRESS_INTERVAL if self._progress else inf, self._seconds / 3)
        busy_since = self._status().busy_since
        return due if busy_since is None else min(due, max(self._renewed_at, busy_since) + _BUSY_INTERVAL)

    def _heartbeat(self) -> None:
        with self._heartbeat_lock:
            expected = self._status().held  # read first, since the answer may lack a job that is claimed meanwhile
            with self._progress_lock:
                sent = dict(self._progress)
            began = time.monotonic()
            held = self._context.store.heartbeat(self.owner, list(sent.values()))
            with self._progress_lock:
                self._progress = {key: each for key, each in self._progress.items() if sent.get(key) is not each}
            if self._is_overdue(began if self._renewed_at == -inf else self._renewed_at):
                self.note_interruption()
            self._renewed_at = time.monotonic()
        stop_requests = {key_of(job): job.request for job in held}
        stops: dict[AttemptKey, StopReason] = {key: "lost" for key in expected if key not in stop_requests}
        stops.update({key: "cancel" for key in expected if stop_requests.get(key)})
        self._on_heartbeat(stops, stop_requests.keys() - expected)

    def _is_overdue(self, since: float) -> bool:
        return time.monotonic() - since > self._seconds * 2 / 3
