"""A step with `tx=`: its result is written in the user's transaction, so it commits with the step's effects."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from treadle.enqueue.transactions.reading import reader_in
from treadle.enqueue.transactions.within import arun_in_transaction, run_in_transaction
from treadle.model.errors import WITHOUT_TX, InvalidOption
from treadle.model.names import check_name
from treadle.stores.protocol import TransactionalStore, UserTransaction
from treadle.stores.types import Change, Fields, StoredJob
from treadle.workflows.failed_steps import current_task
from treadle.workflows.step_call import Step
from treadle.workflows.step_records import decode_step
from treadle.workflows.step_writer import writing_through
from treadle.workflows.steps import StepError, StepLog
from treadle.workflows.uncommitted_steps import UncommittedStep

_SAVEPOINT = "treadle_step"


def prepare_in(log: StepLog, name: str, tx: object) -> None:
    """Reads all that `StepLog.recall` needs in the transaction, which the store's own calls could have to wait for."""
    work = partial(_prepare, log, check_name(name, "A step's name"), log.own_uncommitted())
    with _refusing():
        run_in_transaction(log.attempt.context, tx, work)


async def aprepare_in(log: StepLog, name: str, tx: object) -> None:
    """The async form of `prepare_in`, which also replays a cancel."""
    name = check_name(name, "A step's name")
    with _refusing():
        await arun_in_transaction(log.attempt.context, tx, partial(_prepare, log, name, log.own_uncommitted()))
    await log.replay_cancel(name)


def _prepare(log: StepLog, name: str, uncommitted: list[str], store: TransactionalStore, tx: UserTransaction) -> None:
    reader = reader_in(log.attempt.context, tx)
    log.load(reader)
    log.check_going_on()
    if (steps := log.attempt.uncommitted_steps) and steps.check_visible(reader, uncommitted, beginning=name):
        del steps.by_name[name]
        log.release(name)


class StepTransaction:
    """Surrounds one try of a step with a savepoint, so that a try which fails leaves no effects to commit."""

    def __init__(self, log: StepLog, name: str, step: Step) -> None:
        self._log = log
        self._name = name.strip()
        self._step = step
        self._context = log.attempt.context
        self._tx = step.options.tx
        self._task = current_task()

    def __enter__(self) -> None:
        if self._tx is not None:
            with self._step, _refusing():  # an error here is the step's, for its own attempts to deal with
                run_in_transaction(self._context, self._tx, self._begin)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._tx is not None and error is not None:
            with suppress(Exception):  # the error may have ended the whole transaction
                run_in_transaction(self._context, self._tx, _roll_back)

    async def __aenter__(self) -> None:
        if self._tx is not None:
            with self._step, _refusing():
                await arun_in_transaction(self._context, self._tx, self._begin)

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._tx is not None and error is not None:
            with suppress(Exception):
                await arun_in_transaction(self._context, self._tx, _roll_back)

    def store(self, value: object) -> None:
        """Stores what the step's function returned, in the transaction if there is one."""
        if self._tx is None:
            self._step.store(value)
        else:
            text = self._step.accept(value)
            self._log.check_going_on()
            with self._step:
                run_in_transaction(self._context, self._tx, partial(self._write, text))

    async def astore(self, value: object) -> None:
        """The async form of `store`."""
        if self._tx is None:
            await self._step.astore(value)
            return
        text = self._step.accept(value)
        self._log.check_going_on()
        with self._step:
            await arun_in_transaction(self._context, self._tx, partial(self._write, text))

    def _write(self, text: str, store: TransactionalStore, tx: UserTransaction) -> None:
        log, reader = self._log, reader_in(self._context, tx)
        put = log.record("step", self._name, text)
        log.output.flush_in(store, tx)
        # The errors that led the handler here commit with the result, or else stay pending.
        errors = {name: failed for name in self._step.earlier_errors if (failed := log.failed.get(name))}
        errors = {name: failed for name, failed in errors.items() if not failed.is_stored}
        gathered = list(log.before_next_step)

        def take_back() -> None:
            log.before_next_step[:0] = [each for each in gathered if each not in log.before_next_step]
            for failed in errors.values():
                failed.is_stored = failed.is_final = False

        def check_unstored(job: StoredJob) -> Fields:
            [stored] = reader.lookup([(put.scope, put.name)])
            if stored and decode_step(stored).state == "completed":
                raise StepError(f"Step {self._name!r} was called again, and its first transaction has now committed.")
            return {}

        with writing_through(reader, partial(store.apply_in, tx)):
            for store_failures in gathered:
                store_failures()
            log.writer.write(Change(puts=[*log.error_records(errors), put]), check_unstored)
        log.before_next_step[:] = [each for each in log.before_next_step if each not in gathered]
        for failed in errors.values():
            failed.is_stored = failed.is_final = True
        log.note_uncommitted(self._name, UncommittedStep(put, self._task, take_back))

    def _begin(self, store: TransactionalStore, tx: UserTransaction) -> None:
        # The savepoint is never released after a success, since on SQLite that could commit.
        tx.execute(f"SAVEPOINT {_SAVEPOINT}", ())
        # This refuses another database before the step has effects. On SQLite it also takes the write lock, which a
        # transaction that has only read so far may be unable to get later.
        store.apply_in(tx, Change())


@contextmanager
def _refusing() -> Iterator[None]:
    """Fails the job for an invalid `tx`, since another attempt would give the same."""
    try:
        yield
    except InvalidOption as error:
        raise StepError(str(error).replace(WITHOUT_TX, "Leave out tx, and make the step safe to repeat.")) from None


def _roll_back(store: TransactionalStore, tx: UserTransaction) -> None:
    tx.execute(f"ROLLBACK TO SAVEPOINT {_SAVEPOINT}", ())
    tx.execute(f"RELEASE SAVEPOINT {_SAVEPOINT}", ())
