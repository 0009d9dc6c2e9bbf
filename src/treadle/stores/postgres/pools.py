"""Where a call gets its connection."""

import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psycopg
from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout, TooManyRequests

from treadle.model.errors import IncompatibleStore, StoreUnavailable, TreadleError
from treadle.stores.postgres.address import Address
from treadle.stores.postgres.urls import is_ambiguous, read_conninfo

Connection = psycopg.Connection[Any]

MAX_CONNECTIONS = 10
_TRIM_SECONDS = 2.0
_UNUSED_TRIMS = 3  # after which a pool that need not keep a connection closes its last
_CALM_OVERLAPS = 10  # in _TRIM_SECONDS; the timers of an idle worker make fewer
_URGENT_WEIGHT = 5  # overlaps that an urgent call counts as, since it would open a closed connection again
_TURN_SECONDS = 0.1  # that a call waits for a calm pool's connection, before it opens another
_URGENT_SECONDS = 0.1  # that an urgent call waits for a user's pool, before it makes a connection of its own

# Keeps alive the connections that a forked child inherited. If they were collected, the parent's sessions would end.
inherited: list[object] = []


class OwnPool:
    """The store's own pool, which connects in the calling thread, and holds no more connections than it has use for.

    psycopg's pool connects in another thread, and so reports any failure as a timeout.

    While few calls overlap, the pool is *calm*: calls take turns on one connection, and the others are closed.
    """

    def __init__(self, address: Address) -> None:
        self.address = address
        self._keeps_one = True  # whether the last connection stays open, however long it goes unused
        self._idle: list[Connection] = []
        self._free: queue.SimpleQueue[None] = queue.SimpleQueue()  # a semaphore, but written in C
        for _ in range(MAX_CONNECTIONS):
            self._free.put(None)
        self._lock = threading.RLock()  # a signal handler may enqueue
        self._turns: list[queue.SimpleQueue[Connection]] = []  # of the calls that wait for a connection in use
        self._calls = self._most_calls = 0  # under way; and the most at once since the last trim
        self._overlaps, self._overlaps_from = 0, 0.0
        self._unused_trims = 0
        self._is_trimming = False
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
        turn: queue.SimpleQueue[Connection] | None = None
        with self._lock:
            self._calls += 1
            self._most_calls = max(self._most_calls, self._calls)
            is_calm = self._calls > 1 and self._note_overlap(_URGENT_WEIGHT if urgent else 1)
            with suppress(IndexError):
                return self._idle.pop(0 if apart else -1)
            if is_calm and not urgent:
                self._turns.append(turn := queue.SimpleQueue())
        try:
            return (turn and self._wait_for_turn(turn)) or self._connect(deadline)
        except BaseException:
            self._end_call(urgent=urgent)
            raise

    def give(self, connection: Connection, *, apart: bool = False, urgent: bool = False) -> None:
        """Takes back a connection, with the options that `take` had, and forgets it if it is closed."""
        with self._lock:
            if connection.closed:
                pass
            elif self._turns:
                self._turns.pop(0).put(connection)
            else:
                self._idle.insert(0 if apart else MAX_CONNECTIONS, connection)
            self._end_call(urgent=urgent)

    def close_idle(self) -> None:
        """Closes the connections that are not in use."""
        _close_all(self._idle, os.getpid())

    def keep_none(self) -> None:
        """Has the last connection closed too, once that has gone unused for some seconds."""
        self._keeps_one = False
        self._start_trimming()

    def trim(self) -> bool:
        """Closes the connections that were not needed since the last trim. Returns whether more may be closed later."""
        spare: list[Connection] = []
        with self._lock:
            self._unused_trims = 0 if self._most_calls else self._unused_trims + 1
            least = int(self._keeps_one or self._unused_trims < _UNUSED_TRIMS)
            needed = least if self._overlaps < _CALM_OVERLAPS else max(least, self._most_calls)
            with suppress(IndexError):
                while len(self._idle) + self._calls > needed:
                    spare.append(self._idle.pop())
            self._most_calls, self._overlaps, self._overlaps_from = self._calls, 0, time.monotonic()
            self._is_trimming = is_trimming = len(self._idle) + self._calls > self._keeps_one
        _close_all(spare, os.getpid())
        return is_trimming

    def _note_overlap(self, weight: int) -> bool:
        """Counts a call that began during another, and returns whether the pool is still calm."""
        if not self._is_trimming and (now := time.monotonic()) > self._overlaps_from + _TRIM_SECONDS:
            self._overlaps, self._overlaps_from = 0, now
        self._overlaps += weight
        return self._overlaps < _CALM_OVERLAPS

    def _wait_for_turn(self, turn: queue.SimpleQueue[Connection]) -> Connection | None:
        try:
            return turn.get(timeout=_TURN_SECONDS)
        except queue.Empty:
            pass
        finally:
            with self._lock, suppress(ValueError):
                self._turns.remove(turn)
        return None if turn.empty() else turn.get()

    def _connect(self, deadline: float) -> Connection:
        connection = self.address.connect(deadline)
        self._start_trimming()
        return connection

    def _start_trimming(self) -> None:
        with self._lock, suppress(RuntimeError):  # the system allows no more threads, or Python is exiting
            if not self._is_trimming and len(self._idle) + self._calls > self._keeps_one:
                threading.Thread(
                    target=_keep_trimming, args=[weakref.ref(self)], name="treadle-trim", daemon=True
                ).start()
                self._is_trimming = True

    def _end_call(self, *, urgent: bool) -> None:
        with self._lock:
            self._calls -= 1
        if not urgent:
            self._free.put(None)


def _keep_trimming(find_pool: Callable[[], OwnPool | None]) -> None:
    while True:
        time.sleep(_TRIM_SECONDS)
        if not (pool := find_pool()) or not pool.trim():
            return
        del pool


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
