"""Stores writes once Django's connections have really committed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from treadle.enqueue.transactions.pending import PendingWrite, Savepoints, store_committed
from treadle.model.errors import InvalidOption

_ABORTED = 3  # libpq's PQTRANS_INERROR


def defer(connections: Sequence[Any], write: PendingWrite) -> None:
    """Stores the write when the last of the connections leaves `atomic()`, or now if none is in it."""
    for each in connections:
        if not (each.commit_on_exit if each.in_atomic_block else each.get_autocommit()):
            raise InvalidOption(
                f"Autocommit is off on the database {each.alias!r}, so Django does not report its commit to a job that "
                "waits for it. Use atomic() with autocommit on, or enqueue after commit() and set_autocommit(True)."
            )
    in_atomic = [each for each in connections if each.in_atomic_block]
    if not in_atomic:
        write.store()
    write.waits_for.update(each.alias for each in in_atomic)
    for each in in_atomic:
        if getattr(each.atomic_blocks[0], "_from_testcase", False):
            # A TestCase never commits, and `captureOnCommitCallbacks` sees only hooks that are added at the end.
            each.on_commit(partial(_store_in_test, each.alias, write))
        else:
            (_hook_of(each) or _CommitHook(each)).writes.append(write)


class _CommitHook:
    """The writes of one transaction. It is the first hook, since Django skips all hooks after one that raises."""

    def __init__(self, connection: Any) -> None:
        self.writes: list[PendingWrite] = []
        self.savepoints = Savepoints(self.writes)
        self._alias = connection.alias
        self.observe(connection)
        connection.run_on_commit.insert(0, (set(), self, False))  # Django forgets it at a rollback
        if _follow_statement not in connection.execute_wrappers:
            connection.execute_wrappers.insert(0, _follow_statement)  # `execute_wrapper()` pops the last

    def observe(self, connection: Any) -> None:
        """Notes whether the transaction can still commit. An aborted one takes COMMIT as a rollback, with no error."""
        self._hooks = connection.run_on_commit  # a new list after each rollback to a savepoint
        if connection.vendor == "postgresql":
            self._is_aborted = connection.connection.info.transaction_status == _ABORTED
        else:
            self._is_aborted = connection.vendor == "sqlite" and not connection.connection.in_transaction

    def __call__(self) -> None:
        if self._is_aborted:
            for write in self.writes:
                write.drop()
        elif error := store_committed(self._alias, self.writes):
            self._hooks.append((set(), partial(_raise, error), False))  # last, so that the other hooks run


def _hook_of(connection: Any) -> _CommitHook | None:
    first = connection.run_on_commit[0][1] if connection.run_on_commit else None
    return first if isinstance(first, _CommitHook) else None


def _follow_statement(execute: Callable[..., object], sql: object, params: object, many: bool, context: Any) -> object:
    connection = context["connection"]
    if not (hook := _hook_of(connection)):
        return execute(sql, params, many, context)
    try:
        result = execute(sql, params, many, context)
    finally:
        hook.observe(connection)
    hook.savepoints.follow(sql)
    return result


def _store_in_test(alias: str, write: PendingWrite) -> None:
    if error := store_committed(alias, [write]):
        raise error


def _raise(error: Exception) -> None:
    raise error
