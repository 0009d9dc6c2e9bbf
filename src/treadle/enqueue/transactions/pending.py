"""Writes of jobs that wait for a commit, and the savepoints that can take them back."""

import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakValueDictionary

from treadle.context import AppContext

_SAVEPOINT_SQL = re.compile(
    r"\s*(SAVEPOINT|RELEASE|ROLLBACK(?=(?:\s+WORK|\s+TRANSACTION)?\s+TO\s))"
    r"(?:\s+(?:WORK|TRANSACTION|TO|SAVEPOINT)(?=\s))*\s+[\"`]?([^\s\"`;]+)",
    re.IGNORECASE,
)
_by_handle: "WeakValueDictionary[int, PendingWrite]" = WeakValueDictionary()  # a write keeps its handles alive


class _Handle(Protocol):
    """What a pending write needs of a Job."""

    created: bool


@dataclass(eq=False)
class PendingWrite:
    """One enqueue, or other write, that waits for one or more transactions to commit."""

    context: AppContext
    tasks: str  # their names, for messages
    handles: Sequence[_Handle]
    store: Callable[[], object]
    astore: Callable[[], Awaitable[object]]
    waits_for: set[object] = field(default_factory=set)  # each session, or Django alias, that has yet to commit
    is_dropped: bool = False

    def __post_init__(self) -> None:
        _by_handle.update(dict.fromkeys(map(id, self.handles), self))

    def drop(self) -> None:
        """Gives the write up for good."""
        self.is_dropped = True
        for handle in self.handles:
            handle.created = False


def commits_awaited_by(dependencies: Iterable[object]) -> set[object]:
    """What must still commit before the jobs of these handles are stored."""
    writes = (_by_handle.get(id(each)) for each in dependencies)
    return {owner for write in writes if write and not write.is_dropped for owner in write.waits_for}


def store_committed(
    owner: object, writes: Iterable[PendingWrite], store: Callable[[PendingWrite], object] = lambda write: write.store()
) -> Exception | None:
    """Stores each write that waited only for `owner`. Logs every failure, and returns the first."""
    first = None
    for write in writes:
        write.waits_for.discard(owner)
        if write.is_dropped or write.waits_for:
            continue
        try:
            store(write)
        except Exception as error:
            write.drop()
            write.context.logger.error("The transaction committed, but enqueueing %s failed: %s", write.tasks, error)
            error.add_note(f"The transaction has committed. Only the enqueue of {write.tasks} failed.")
            first = first or error
    return first


class Savepoints:
    """Follows one connection's statements, and drops the writes that a rollback to a savepoint undoes.

    It reads SQL because neither SQLAlchemy nor Django reports every savepoint to a hook.
    """

    def __init__(self, writes: list[PendingWrite]) -> None:
        self._writes = writes  # which the caller goes on adding to
        self._open: list[tuple[str, int]] = []  # each one's name, and the number of writes before it

    def follow(self, sql: object) -> None:
        """Takes note of a statement that has succeeded."""
        if not (match := isinstance(sql, str) and _SAVEPOINT_SQL.match(sql)):
            return
        verb, name = match[1].upper(), match[2].lower()
        if verb == "SAVEPOINT":
            self._open.append((name, len(self._writes)))
            return
        while self._open and self._open[-1][0] != name:
            self._open.pop()
        if verb == "RELEASE":
            del self._open[-1:]
            return
        # A savepoint that was never seen is older than the first write.
        for write in self._writes[self._open[-1][1] if self._open else 0 :]:
            write.drop()
