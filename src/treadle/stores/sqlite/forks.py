"""Closes every connection to a file before a fork.

SQLite keeps a file's lock state for the whole process. A child that inherits it believes that it holds its parent's
locks, even on a new connection.
"""

import os
import threading
import weakref
from collections.abc import Sequence
from typing import Protocol

from treadle.stores.sqlite.connection import Connection


class Watched(Protocol):
    @property
    def connections(self) -> Sequence[Connection]:
        """Those to close, in the order that their locks are taken."""

    def disown(self) -> None:
        """Called in the child."""


_lock = threading.Lock()
_watched: weakref.WeakSet[Watched] = weakref.WeakSet()
_locked: list[Connection] = []


def watch(database: Watched) -> None:
    with _lock:
        _watched.add(database)


def _before() -> None:
    _lock.acquire()
    for database in _watched:
        for connection in database.connections:
            connection.lock.acquire()
            _locked.append(connection)
            connection.disconnect()


def _after() -> None:
    while _locked:
        _locked.pop().lock.release()
    _lock.release()


def _in_child() -> None:
    for database in _watched:
        database.disown()
    _after()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
