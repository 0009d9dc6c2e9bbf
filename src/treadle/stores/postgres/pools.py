"""Where a call gets its connection."""

import os
import threading
import time
import weakref
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout, TooManyRequests

from treadle.model.errors import IncompatibleStore, StoreUnavailable
from treadle.stores.postgres.address import Address

Connection = psycopg.Connection[Any]

MAX_CONNECTIONS = 10

# What a forked child inherited. Closing it, as the collector might, would end the parent's sessions.
inherited: list[object] = []


class OwnPool:
    """Connects in the calling thread. psycopg's pool does it in another, and so reports any failure as a timeout."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._idle: list[Connection] = []
        self._free = threading.Semaphore(MAX_CONNECTIONS)
        weakref.finalize(self, _close_all, self._idle, os.getpid())

    def take(self, deadline: float) -> Connection:
        if not self._free.acquire(timeout=max(deadline - time.monotonic(), 0)):
            raise StoreUnavailable(f"All {MAX_CONNECTIONS} connections to {self.address.description} stayed busy.")
        try:
            return self._idle.pop()
        except IndexError:
            pass
        try:
            return self.address.connect(deadline)
        except BaseException:
            self._free.release()
            raise

    def give(self, connection: Connection) -> None:
        if not connection.closed:
            self._idle.append(connection)
        self._free.release()

    def close_idle(self) -> None:
        _close_all(self._idle, os.getpid())


def _close_all(idle: list[Connection], owner: int) -> None:
    while owner == os.getpid():
        try:
            connection = idle.pop()
        except IndexError:
            return
        connection.close()


class UserPool:
    def __init__(self, pool: ConnectionPool[Any]) -> None:
        self._pool = pool

    @property
    def address(self) -> Address:
        """Read each time, since a pool may get its credentials from functions."""
        conninfo = self._pool.conninfo() if callable(self._pool.conninfo) else self._pool.conninfo
        kwargs = self._pool.kwargs() if callable(self._pool.kwargs) else self._pool.kwargs
        return Address({**conninfo_to_dict(conninfo), **(kwargs or {})})

    def take(self, deadline: float) -> Connection:
        try:
            connection: Connection = self._pool.getconn(max(deadline - time.monotonic(), 0.001))
        except PoolClosed:
            raise IncompatibleStore("The psycopg pool is not open. Open it before Treadle uses it.") from None
        except (PoolTimeout, TooManyRequests) as error:
            raise StoreUnavailable(f"The psycopg pool for {self.address.description} failed: {error}") from None
        return connection

    def give(self, connection: Connection) -> None:
        self._pool.putconn(connection)

    def close_idle(self) -> None:
        """They are the user's."""
