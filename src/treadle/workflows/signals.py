"""Signals: typed values that are sent to a job, for its handler to wait for."""

import builtins
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from treadle.context import AppContext
from treadle.enqueue.transactions.provided import provided_transaction, write_after_commit
from treadle.enqueue.transactions.reading import reader_in
from treadle.enqueue.transactions.within import arun_in_transaction, run_in_transaction
from treadle.model.call_threads import in_thread
from treadle.model.errors import InvalidOption, JobNotFound
from treadle.model.names import check_id, check_name
from treadle.stores.protocol import Reader, TransactionalStore, UserTransaction
from treadle.stores.types import Change, Enqueued, Micros, StoredJob
from treadle.workflows import inbox

if TYPE_CHECKING:
    from treadle.tasks.values.codec import Codec

T = TypeVar("T")


class Signal(Generic[T]):
    """A name and a type for values that `Job.send` gives to a job, and `RunningJob.wait` takes.

    A type checker infers a class. For a union or a Literal, say it twice: `Signal[int | None]("limit", int | None)`.
    """

    __slots__ = ("name", "type")

    @overload
    def __init__(self, name: str, type: builtins.type[T]) -> None: ...
    @overload
    def __init__(self, name: str, type: object) -> None: ...
    def __init__(self, name: str, type: object) -> None:
        self.name = check_name(name, "A signal's name")
        self.type = type

    def __repr__(self) -> str:
        return f"<Signal {self.name}>"


def codec_of(signal: Signal[Any]) -> "Codec":
    """The codec for a signal's values. Raises InvalidOption."""
    from treadle.tasks.values.plain import codec_for

    if not isinstance(signal, Signal):
        raise InvalidOption(f"Expected a Signal, such as Signal('approved', bool), not {signal!r:.80}.")
    return codec_for(signal.type, f"The value of signal {signal.name!r}")


class Sending:
    """One value on its way to a job. `checked` raises JobNotFound for a job that the sender's handle is not for."""

    def __init__(
        self,
        context: AppContext,
        job_id: str,
        checked: Callable[[StoredJob | None], StoredJob],
        signal: str,
        text: str,
        id: str | None,
    ) -> None:
        self._context = context
        self._job_id = job_id
        self._checked = checked
        self._signal = check_name(signal, "A signal's name")
        self._text = text
        self._id = None if id is None else check_id(id, "The id")

    def send(self, tx: object = None) -> bool:
        """Stores the value, now or in the user's transaction. Returns whether the job took it."""
        found = provided_transaction(self._context, tx)
        if found.tx is not None:
            return run_in_transaction(self._context, found.tx, self._send_in)
        if found.on_commit is None:
            return self._send_now()
        store = self._context.store
        is_stored = bool(store.get([self._job_id], payloads=False))  # if not, the job may wait for the same commit
        would_take = not is_stored or self._deliver(store, lambda _: [], store.now())
        write_after_commit(self._context, found, f"the signal {self._signal!r}", self._send_now)
        return would_take

    async def asend(self, tx: object) -> bool:
        """The async form of `send`."""
        if tx is not None:
            return await arun_in_transaction(self._context, tx, self._send_in)
        if provider := self._context.transactions:
            return await provider.run_in_its_thread(self.send)
        return await in_thread(self.send)

    def _send_now(self) -> bool:
        store = self._context.store
        return self._deliver(store, store.apply, store.now())

    def _send_in(self, store: TransactionalStore, tx: UserTransaction) -> bool:
        now = self._context.local_now()  # the transaction may have the store's only connection
        return self._deliver(reader_in(self._context, tx), lambda change: store.apply_in(tx, change), now)

    def _deliver(self, reader: Reader, apply: Callable[[Change], list[Enqueued] | None], now: Micros) -> bool:
        while True:
            try:
                job = self._checked(reader.get([self._job_id], payloads=False).get(self._job_id))
            except JobNotFound:
                return False
            if not (change := inbox.delivery(reader, job, self._signal, self._text, self._id, now)):
                return False
            if apply(change) is not None:
                return True
