"""Where a call gets its connection."""

import os
import queue
import time
import weakref
from contextlib import suppress
from typing import Any

import psycopg
from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout, TooManyRequests

from treadle.model.errors import IncompatibleStore, StoreUnavailable, TreadleError
from treadle.stores.postgres.address import Address
from treadle.stores.postgres.urls import is_ambiguous, read_conninfo

Connection = psycopg.Connection[Any]

MAX_CONNECTIONS = 10
_URGENT_SECONDS = 0.1  # that an urgent call waits for a user's pool, before it makes a connection of its own

# Keeps alive the connections that a forked child inherited. If they were collected, the parent's sessions would end.
inherited: list[object] = []


class OwnPool:
    """The store's own pool, which connects in the calling thread.

    psycopg's pool connects in another thread, and so reports any failure as a timeout.
    """

    def __init__(self, address: Address) -> None:
        self.address = address
        self._idle: list[Connection] = []
        self._free: queue.SimpleQueue[None] = queue.SimpleQueue()  # a semaphore, but written in C
        for _ in range(MAX_CONNECTIONS):
            self._free.put(None)
        weakref.finalize(self, _close_all, self._idle, os.getpid())

    def take(self, deadline: float, *, apart: bool = False, urgent: bool = False) -> Connection:
        """Returns an idle connection or a new one, waiting until the deadline if all are in use.

        Calls that pass `apart` use the other end of the idle list. So they tend to keep one connection, whose session
        has their plans cached. An `urgent` call does not wait, and goes over the limit if it must.
        """
        try:
            if not urgent:
                self._free.get(timeout=max(deadline - time.monotonic(), 0))
        except queue.Empty:
            where = self.address.description
            raise StoreUnavailable(f"All {MAX_CONNECTIONS} connections to {where} stayed busy.") from None
        try:
            return self._idle.pop(0 if apart else -1)
        except IndexError:
            pass
        try:
            return self.address.connect(deadline)
        except BaseException:
            if not urgent:
                self._free.put(None)
            raise

    def give(self, connection: Connection, *, apart: bool = False, urgent: bool = False) -> None:
        """Takes back a connection, with the options that `take` had, and forgets it if it is closed."""
        if not connection.closed:
            self._idle.insert(0 if apart else MAX_CONNECTIONS, connection)
        if not urgent:
            self._free.put(None)

    def close_idle(self) -> None:
        """Closes the connections that are not in use."""
        _close_all(self._idle, os.getpid())


def _close_all(idle: list[Connection], owner: int) -> None:
    while owner == os.getpid():
        try:
            connection = idle.pop()
        except IndexError:
            return
        connection.close()


class UserPool:
    """A user's psycopg pool, with the methods of `OwnPool`."""

    def __init__(self, pool: ConnectionPool[Any]) -> None:
        self._pool = pool
        self._own: weakref.WeakSet[Connection] = weakref.WeakSet()  # made for urgent calls while the pool was busy
        self._idle: list[Connection] = []  # of those
        weakref.finalize(self, _close_all, self._idle, os.getpid())

    @property
    def address(self) -> Address:
        """The pool's address. It is read each time, since a pool may get its credentials from functions."""
        conninfo = self._pool.conninfo() if callable(self._pool.conninfo) else self._pool.conninfo
        kwargs = self._pool.kwargs() if callable(self._pool.kwargs) else self._pool.kwargs
        return Address({**read_conninfo(conninfo), **(kwargs or {})}, hidden=is_ambiguous(conninfo))

    def take(self, deadline: float, *, apart: bool = False, urgent: bool = False) -> Connection:
        """Borrows a connection, waiting until the deadline. If the pool is busy, an `urgent` call gets another."""
        if urgent:
            with suppress(StoreUnavailable):
                return self._borrow(time.monotonic() + _URGENT_SECONDS)
            with suppress(IndexError):
                return self._idle.pop()
            with suppress(TreadleError):  # the pool may log in by means that its address does not show
                self._own.add(connection := self.address.connect(deadline))
                return connection
        return self._borrow(deadline)

    def give(self, connection: Connection, *, apart: bool = False, urgent: bool = False) -> None:
        """Takes back a connection."""
        if connection not in self._own:
            self._pool.putconn(connection)
        elif not connection.closed:
            self._idle.append(connection)

    def close_idle(self) -> None:
        """Closes the idle connections that are not the user's."""
        _close_all(self._idle, os.getpid())

    def _borrow(self, deadline: float) -> Connection:
        try:
            connection: Connection = self._pool.getconn(max(deadline - time.monotonic(), 0.001))
        except PoolClosed:
            raise IncompatibleStore("The psycopg pool is not open. Open it before Treadle uses it.") from None
        except (PoolTimeout, TooManyRequests) as error:
            raise StoreUnavailable(f"The psycopg pool for {self.address.description} failed: {error}") from None
        return connection
