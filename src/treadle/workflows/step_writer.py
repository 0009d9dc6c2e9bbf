"""Writes an attempt's steps, only while that attempt holds its job."""

import asyncio
import queue
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from treadle.jobs.attempt import Attempt
from treadle.jobs.first_start import with_first_start
from treadle.jobs.spec import read_spec
from treadle.model.call_threads import in_thread
from treadle.stores.protocol import Reader
from treadle.stores.types import Change, Enqueued, Fields, Patch, Put, StoredJob
from treadle.workflows.output import Apply, OutputWriter
from treadle.workflows.shared_writes import can_share

# How `StepWriter.write` reads and writes, while that is in a user's transaction.
_THROUGH: ContextVar[tuple[Reader, Apply] | None] = ContextVar("treadle.step_writes", default=None)


@contextmanager
def writing_through(reader: Reader, apply: Apply) -> Iterator[None]:
    """Sends the block's writes of steps through a user's transaction. The caller flushes the output first."""
    token = _THROUGH.set((reader, apply))
    try:
        yield
    finally:
        _THROUGH.reset(token)


class StepWriter:
    """One attempt's writes. Each stores the output that came before it, and raises LeaseLost if the job is not held.

    The job's first write also notes its first start in its spec, for which the job must have been read.
    """

    def __init__(self, attempt: Attempt, output: OutputWriter) -> None:
        self._attempt = attempt
        self._output = output
        self.has_first_start = bool(read_spec(attempt.claim.spec).workflow.first_started_at)
        self.job: StoredJob | None = None  # as it was last read, unless this attempt has changed it since
        self._deferred: queue.SimpleQueue[list[Put]] = queue.SimpleQueue()

    def defer(self, puts: list[Put]) -> None:
        """Leaves records to the next write. There may be none, or it may fail, so they must only save a replay work."""
        self._deferred.put(puts)

    def flush(self) -> None:
        """Stores the output and the deferred records, for a caller that makes its own write."""
        self._output.flush()
        if puts := self._after_deferred([]):
            self.put(puts)

    def put(self, puts: list[Put]) -> None:
        """Writes records of the job in one round trip, which other jobs' steps may share."""
        context, puts = self._attempt.context, self._after_deferred(puts)
        if not _THROUGH.get() and (change := self._fenced(puts)):
            self._output.flush()
            # A framework's store may write in the calling thread's open transaction, which no other thread can use.
            is_shared = can_share(change) and not context.transactions
            if context.step_writes.write(change) if is_shared else context.store.apply(change) is not None:
                self._note_landed(change)
                return
        self.write(Change(puts=puts))

    async def aput(self, puts: list[Put]) -> None:
        """The async form of `put`."""
        puts = self._after_deferred(puts)
        attempt, change = self._attempt, self._fenced(puts)
        if attempt.output or not change or not can_share(change):
            await in_thread(self.put, puts)
            return
        try:
            landed = await attempt.context.step_writes.awrite(change)
        except asyncio.CancelledError:
            attempt.note_offloaded(attempt.context.step_writes.after_queued())  # or the outcome could overtake the step
            raise
        if landed:
            self._note_landed(change)
        else:
            await in_thread(self.write, Change(puts=puts))

    def read_job(self) -> StoredJob:
        """The job as it was last read, which `write` checks. It is read now if a write has changed it."""
        self.job = job = self.job or self._attempt.held_job(self._attempt.context.store)
        return job

    def write(self, change: Change, fields: Callable[[StoredJob], Fields] = lambda job: {}) -> list[Enqueued]:
        """Applies a change along with the job's new fields, which follow from the job as it is when that lands."""
        if not (through := _THROUGH.get()):
            self._output.flush()
        store, change.puts = self._attempt.context.store, self._after_deferred(change.puts)
        reader, apply = through or (store, store.apply)
        claim, known = self._attempt.claim, None if through else self.job
        while True:
            job = known or self._attempt.held_job(reader)
            change.patches = [patch := Patch(job.id, job.version, with_first_start(job, fields(job)))]
            change.held = {claim.id: claim.token} if known else {}  # since an old read, a new job may have taken the id
            if (made := apply(change)) is not None:
                self.has_first_start |= not through  # a user's transaction may yet roll back
                self.job = None if patch.fields or through else job
                return made
            known = None

    def _after_deferred(self, puts: list[Put]) -> list[Put]:
        """Takes the deferred records, unless the write is in a user's transaction, and adds these puts to them."""
        if self._deferred.empty() or _THROUGH.get():
            return puts
        earlier: list[Put] = []
        with suppress(queue.Empty):
            while True:
                earlier += self._deferred.get_nowait()
        return list({(put.scope, put.name): put for put in (*earlier, *puts)}.values())

    def _note_landed(self, change: Change) -> None:
        if change.patches:
            self.has_first_start, self.job = True, None

    def _fenced(self, puts: list[Put]) -> Change | None:
        """The change that writes records with no read of the job first. None if that read is needed."""
        claim, job = self._attempt.claim, self.job
        if self.has_first_start:
            return Change(puts=puts, held={claim.id: claim.token})
        if job is None:
            return None
        return Change([Patch(job.id, job.version, with_first_start(job, {}))], puts, held={claim.id: claim.token})
