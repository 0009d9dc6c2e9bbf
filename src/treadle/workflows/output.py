"""Storing what a handler emits, in batches and under its attempt's token."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from treadle.enqueue.transactions.reading import reader_in
from treadle.jobs.attempt import Attempt
from treadle.jobs.outcomes import read_errors
from treadle.jobs.spec import read_spec
from treadle.model.errors import LeaseLost, PayloadTooLarge, StoreSealed, StoreUnavailable, TreadleError
from treadle.model.stored import to_text
from treadle.stores.protocol import Reader, TransactionalStore, UserTransaction
from treadle.stores.types import Change, Enqueued, Micros, Patch
from treadle.workflows.output_records import Head, append, head_key, read_head, read_page
from treadle.workflows.output_replay import ReplayFilter
from treadle.workflows.step_records import StepKind, StepRecord, read_steps

MAX_VALUES = 100_000  # in one call of a handler
MAX_CHARS = 8 << 20  # of their JSON

_BATCH_SECONDS = 0.005  # between two writes, so that a fast emitter's values share them
_RETRY_SECONDS = 0.25
_POSTGRES_WAIT_SECONDS = 0.5

Apply = Callable[[Change], list[Enqueued] | None]


class OutputWriter:
    """One attempt's output. A thread stores it as it comes, and `flush` stores what is left.

    A value stays pending until the head record shows it stored. So a write may be repeated after a lost reply or
    a rollback, or race with another, and each value still lands once.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._lock = threading.Lock()  # never held during a call of the store
        self._flushing = threading.Lock()
        self._filter = ReplayFilter()
        self._pending: list[tuple[Micros, str]] = []
        self._first: Head | None = None  # the head as this attempt found it
        self._stored = 0  # how many of this attempt's values have left `_pending`
        self._count = self._chars = 0
        self._thread: threading.Thread | None = None
        self._wait: str | None = None  # the name of the latest step, if that is a kind of wait

    def emit(self, value: object) -> None:
        """Checks a value and queues it."""
        from treadle.tasks.values.plain import plain_codec

        attempt, codec = self._attempt, plain_codec("An emitted value")
        if attempt.batch:
            raise TreadleError("A batch handler serves many jobs, so it cannot emit.")
        if attempt.is_in_fork:
            raise TreadleError("A process that the handler forked cannot emit. Send the value to the handler.")
        if attempt.suspension and not isinstance(sys.exception(), Exception | None):
            return  # from a `finally` that a wait is unwinding, and that runs again when the block really ends
        text = to_text(codec.decode(codec.encode(value, attempt.context.max_payload)))
        with self._lock:
            if attempt.is_over:
                raise attempt.lease_lost()
            if self._count >= MAX_VALUES or self._chars + len(text) > MAX_CHARS:
                raise PayloadTooLarge(
                    f"An attempt may emit {MAX_VALUES:,} values, and {MAX_CHARS >> 20} MiB of JSON in all. "
                    "Keep larger output elsewhere, and emit where it is."
                )
            self._count, self._chars = self._count + 1, self._chars + len(text)
            self._filter.add(attempt.context.local_now(), text)
            attempt.output = self
            self._start_thread()

    def reach_step(self, kind: StepKind, name: str, stored: Mapping[str, StepRecord]) -> None:
        """Learns that the handler has come to a step, and which steps earlier attempts stored."""
        with self._lock:
            self._wait = None if kind == "step" else name
            self._filter.learn_steps(stored)
            self._filter.reach_step(name)
            self._start_thread()

    def end_step(self, name: str) -> None:
        """Learns that a step has its result or its error."""
        with self._lock:
            self._filter.end_step(name)

    def flush(self) -> None:
        """Stores all that has been emitted. Raises LeaseLost, or the store's error."""
        store = self._attempt.context.store
        self._release(store)
        self._write_all()

    def flush_in(self, store: TransactionalStore, tx: UserTransaction) -> None:
        """As `flush`, for a caller whose open transaction may be what keeps the thread from writing."""
        context = self._attempt.context
        if context.substitutions:  # a substitute store is not the transaction's database
            return self.flush()
        self._release(reader := reader_in(context, tx))
        # Under REPEATABLE READ the transaction cannot build on the thread's writes, so the thread goes first.
        if tx.dialect != "sqlite" and (thread := self._thread):
            thread.join(_POSTGRES_WAIT_SECONDS)
        while self._has_work and not self._write(reader, lambda change: store.apply_in(tx, change), is_final=False):
            pass
        return None

    def close(self) -> None:
        """Stores the rest before the attempt's outcome. It waits out an outage, as the outcome would have to."""
        while True:
            try:
                with suppress(LeaseLost):
                    self.flush()
                    self._note_wait()
                return
            except (StoreUnavailable, StoreSealed) as error:
                if self._attempt.stop_reason in ("lost", "shutdown"):
                    return
                self._attempt.context.report(error)
                time.sleep(_RETRY_SECONDS)

    @property
    def _has_work(self) -> bool:
        return self._filter.has_work or bool(self._pending)

    @property
    def _history(self) -> str:
        """Text that a wait leaves as it is, and that a failure or a rerun changes."""
        claim = self._attempt.claim
        failures = [error.at for error in read_errors(claim.errors) if error.type != "SignalRefused"]
        return f"{read_spec(claim.spec).workflow.retried}:{claim.attempt}:{len(failures)}:{max(failures, default='')}"

    def _start_thread(self) -> None:
        if self._thread is None and self._has_work:
            thread = threading.Thread(target=self._write_as_it_comes, name="treadle-output", daemon=True)
            thread.start()
            self._thread = thread

    def _write_as_it_comes(self) -> None:
        while True:
            try:
                self._write_all()
                time.sleep(_BATCH_SECONDS)
            except LeaseLost:
                return  # `_thread` stays set, so no other starts
            except Exception as error:
                self._attempt.context.report(error)
                if self._attempt.is_over or not isinstance(error, StoreUnavailable | StoreSealed):
                    return  # a flush tries again, and raises
                time.sleep(_RETRY_SECONDS)
            with self._lock:
                if not self._has_work:
                    self._thread = None
                    return

    def _release(self, reader: Reader) -> None:
        self._learn_steps(reader)
        with self._lock:
            self._filter.release()
            self._start_thread()

    def _learn_steps(self, reader: Reader) -> None:
        if self._filter.needs_steps:
            claim = self._attempt.claim
            steps = read_steps(reader, claim.id, read_spec(claim.spec).workflow.run)
            with self._lock:
                self._filter.learn_steps(steps)

    def _write_all(self) -> None:
        store = self._attempt.context.store
        with self._flushing:
            while self._has_work and not self._write(store, store.apply, is_final=True):
                pass

    def _write(self, reader: Reader, apply: Apply, *, is_final: bool) -> bool:
        """Makes one try at storing the pending values. `is_final` says that no rollback can undo what it sees."""
        id = self._attempt.claim.id
        self._learn_steps(reader)
        [old_head] = reader.lookup([head_key(id)])
        patch, head = self._check_holder(reader), read_head(old_head)
        with self._lock:
            first = self._first = self._first or head
        if self._filter.needs_output:
            earlier = list(_texts(reader, id, first.cursor))
            with self._lock:
                self._filter.learn_output(earlier)
        with self._lock:
            self._pending += self._filter.take()
            landed = head.cursor - first.cursor - self._stored
            if landed < 0 and is_final:  # the store lost writes in a failover, so go on from what it has
                self._stored, landed = head.cursor - first.cursor, 0
            values = self._pending[max(landed, 0) :]
        # A retry from an earlier step deletes the wait.
        is_resumed = first.wait in self._filter.stored_steps and first.history == self._history
        attempt = max(self._attempt.claim.attempt, first.attempt + (not is_resumed))
        puts = append(id, old_head, Head(head.cursor + len(values), attempt), values)
        if values and apply(Change([patch], puts)) is None:
            return False
        if is_final:
            with self._lock:
                del self._pending[: landed + len(values)]
                self._stored += landed + len(values)
        return True

    def _note_wait(self) -> None:
        """Lets the attempt that follows a wait keep this one's number. A step that waits to try again is a retry."""
        store, id = self._attempt.context.store, self._attempt.claim.id
        while self._stored and self._attempt.suspension and self._wait:
            [old_head] = store.lookup([head_key(id)])
            puts = append(id, old_head, read_head(old_head)._replace(wait=self._wait, history=self._history), [])
            if store.apply(Change([self._check_holder(store)], puts)) is not None:
                return

    def _check_holder(self, reader: Reader) -> Patch:
        """A patch that lands only while this attempt holds the job. Raises LeaseLost."""
        job = self._attempt.held_job(reader)
        return Patch(job.id, job.version, {})


def _texts(reader: Reader, id: str, last: int) -> Iterator[str]:
    """The JSON of a job's stored values, up to a cursor."""
    cursor = 0
    while cursor < last and (page := read_page(reader, id, cursor)):
        yield from (to_text(each.value) for each in page if each.cursor <= last)
        cursor = page[-1].cursor
