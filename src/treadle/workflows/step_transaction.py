"""A step with `tx=`: its result is written in the user's transaction, so it commits with the step's effects."""

from contextlib import suppress

from treadle.enqueue.transactions.reading import reader_in
from treadle.enqueue.transactions.within import Work, arun_in_transaction, run_in_transaction
from treadle.jobs.first_start import with_first_start
from treadle.model.errors import WITHOUT_TX, InvalidOption
from treadle.stores.protocol import TransactionalStore, UserTransaction
from treadle.stores.types import Change, Patch
from treadle.workflows.failed_steps import current_task
from treadle.workflows.steps import Step, StepError, StepLog

_SAVEPOINT = "treadle_step"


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
            with self._step:  # an error here is the step's, for its own attempts to deal with
                try:
                    run_in_transaction(self._context, self._tx, self._begin)
                except InvalidOption as error:
                    raise _refusal(error) from None

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._tx is not None and error is not None:
            with suppress(Exception):  # the error may have ended the whole transaction
                run_in_transaction(self._context, self._tx, _roll_back)

    async def __aenter__(self) -> None:
        if self._tx is not None:
            with self._step:
                try:
                    await arun_in_transaction(self._context, self._tx, self._begin)
                except InvalidOption as error:
                    raise _refusal(error) from None

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._tx is not None and error is not None:
            with suppress(Exception):
                await arun_in_transaction(self._context, self._tx, _roll_back)

    def store(self, value: object) -> None:
        """Stores what the step's function returned, in the transaction if there is one."""
        if self._tx is None:
            self._step.store(value)
        else:
            work = self._storing(value)
            with self._step:
                run_in_transaction(self._context, self._tx, work)

    def _storing(self, value: object) -> Work[None]:
        """The work that writes the step's result, only while this attempt holds the job."""
        log, attempt, text = self._log, self._log.attempt, self._step.accept(value)
        log.check_going_on()
        put = log.record("step", self._name, text)

        def write(store: TransactionalStore, tx: UserTransaction) -> None:
            if attempt.output:
                attempt.output.flush_in(store, tx)
            reader, id = reader_in(self._context, tx), attempt.claim.id
            while True:
                job = reader.get([id], payloads=False).get(id)
                if job is None or job.state != "running" or job.token != attempt.claim.token:
                    raise attempt.lease_lost()
                if store.apply_in(tx, Change([Patch(id, job.version, with_first_start(job, {}))], [put])) is not None:
                    log.uncommitted[self._name] = (put, self._task)
                    return

        return write

    async def astore(self, value: object) -> None:
        """The async form of `store`, for a step that has a transaction."""
        work = self._storing(value)
        with self._step:
            await arun_in_transaction(self._context, self._tx, work)

    def _begin(self, store: TransactionalStore, tx: UserTransaction) -> None:
        # The savepoint is never released after a success, since on SQLite that could commit.
        tx.execute(f"SAVEPOINT {_SAVEPOINT}", ())
        # This refuses another database before the step has effects. On SQLite it also takes the write lock, which a
        # transaction that has only read so far may be unable to get later.
        store.apply_in(tx, Change())


def _refusal(error: InvalidOption) -> StepError:
    """The error that fails the job, since another attempt would give the same `tx`."""
    return StepError(str(error).replace(WITHOUT_TX, "Leave out tx, and make the step safe to repeat."))


def _roll_back(store: TransactionalStore, tx: UserTransaction) -> None:
    tx.execute(f"ROLLBACK TO SAVEPOINT {_SAVEPOINT}", ())
    tx.execute(f"RELEASE SAVEPOINT {_SAVEPOINT}", ())
