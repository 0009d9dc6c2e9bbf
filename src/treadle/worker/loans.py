"""A handler's side of lending its slot."""

import threading
from concurrent.futures import Future

from treadle.jobs.handler_threads import track_threads
from treadle.model.errors import TreadleError
from treadle.stores.types import StoredJob
from treadle.worker.executor import AttemptKey, Loan, LoanAnswer, OutcomeSink
from treadle.worker.threads import DaemonThreadPool


class Loans:
    """Lends and retakes the slots of one runner's attempts. Any thread may call it, and no method blocks.

    An attempt has one slot, however many jobs it waits for. Each wait calls `lend` at every poll, so the slot is lent
    again after one of them has ended.
    """

    def __init__(self, sink: OutcomeSink, concurrency: int) -> None:
        self._sink = sink
        self._concurrency = concurrency
        self._offers: dict[AttemptKey, Future[LoanAnswer]] = {}
        self._retakes: dict[AttemptKey, Future[None]] = {}  # until they are answered
        self._lock = threading.RLock()  # a sink may answer at once
        track_threads()

    def lend(self, key: AttemptKey, awaited: StoredJob, threads: DaemonThreadPool) -> None:
        """Offers the attempt's slot, or raises if the offer before was refused."""
        with self._lock:
            if key in self._retakes:
                return
            if (offer := self._offers.get(key)) is None:
                offer = self._offers[key] = Future()
                threads.allow(self._concurrency + len(self._offers) + len(self._retakes))
                self._sink.lend(Loan(key, awaited.task, awaited.queue), offer.set_result)
            elif offer.done() and offer.result() != "lent":
                del self._offers[key]
                if offer.result() == "refused":
                    raise TreadleError(
                        f"This handler cannot wait for job {awaited.id}: too many of its worker's handlers are waiting "
                        "for other jobs already. Wait with current_job().gather(…), which frees the worker meanwhile."
                    )

    def retake(self, key: AttemptKey) -> Future[None] | None:
        """Returns a future that is done once the attempt has a slot, or None if it has one now."""
        with self._lock:
            if self._offers.pop(key, None):
                slot = self._retakes[key] = Future()
                slot.set_running_or_notify_cancel()
                self._sink.retake(key, lambda: self._retaken(key))
            return self._retakes.get(key)

    def _retaken(self, key: AttemptKey) -> None:
        with self._lock:
            self._retakes.pop(key).set_result(None)
