"""One statement on one connection, with a deadline, which psycopg's cursors do not offer.

Working below the cursor also leaves a user's row factory, adapters and autocommit setting out of it. A deadline
limits only silence: it moves on whenever bytes are sent or received.
"""

import select
import sys
import time
from collections.abc import Callable, Sequence
from functools import lru_cache

import psycopg
from psycopg import pq
from psycopg.errors import error_from_result
from psycopg.pq.abc import PGconn, PGresult

from treadle.stores.protocol import DEADLINE

Column = list[str | None]  # the first value of each row, as text

_LEAST_SECONDS = 1.0  # that a statement gets, even if connecting used up its time
_SILENT_SECONDS = DEADLINE / 2  # the least silence that ends a statement which has made progress
_CHECK_SECONDS = 0.25  # between looks at how much the kernel has yet to send

if sys.platform == "win32":

    def is_ready(socket: int, seconds: float, *, writing: bool = False) -> bool:
        """Waits up to `seconds` for the socket to be readable, or with `writing` also writable."""
        return any(select.select([socket], [socket] if writing else [], [socket], max(seconds, 0)))

else:

    def is_ready(socket: int, seconds: float, *, writing: bool = False) -> bool:
        """Waits up to `seconds` for the socket to be readable, or with `writing` also writable."""
        poll = select.poll()  # select() fails on a descriptor past 1023
        poll.register(socket, select.POLLIN | select.POLLOUT if writing else select.POLLIN)
        return bool(poll.poll(max(seconds, 0) * 1000))


if sys.platform == "linux":
    import fcntl
    import termios

    def _unsent(socket: int) -> bytes:
        """The kernel's count of the bytes that it has accepted and the peer has not."""
        return fcntl.ioctl(socket, termios.TIOCOUTQ, bytes(4))

else:

    def _unsent(socket: int) -> bytes:
        return b""


class Timeout:
    """The time that one statement has left. Each sign of progress gives it as long again as it had at first.

    `is_running` is asked whenever the time runs out, and a true answer counts as progress.
    """

    def __init__(self, deadline: float, is_running: Callable[[], bool] | None = None) -> None:
        now = time.monotonic()
        self._is_running = is_running
        self._ends = max(deadline, now + _LEAST_SECONDS)
        self._allowance = max(deadline - now, _SILENT_SECONDS)
        self._unsent: bytes | None = None

    def renew(self) -> None:
        """Notes progress."""
        self._ends = time.monotonic() + self._allowance

    def wait(self, socket: int, seconds: float = _CHECK_SECONDS, *, writing: bool = False) -> bool:
        """Waits as `is_ready` does, and raises psycopg's OperationalError if the time has run out."""
        if is_ready(socket, min(seconds, self._ends - time.monotonic()), writing=writing):
            self.renew()
            return True
        # The kernel accepts megabytes at once, and may then take long to send them.
        before, self._unsent = self._unsent, _unsent(socket)
        if before not in (None, self._unsent):
            self.renew()
        elif time.monotonic() >= self._ends:
            # A statement that has only just ended may have its reply on the way.
            if not (self._is_running and (self._is_running() or is_ready(socket, _LEAST_SECONDS, writing=writing))):
                raise psycopg.OperationalError("the server did not answer in time")
            self.renew()
        return False


def run(pgconn: PGconn, sql: str, params: Sequence[str | None], deadline: float) -> Column:
    """Runs a statement whose parameters are marked `%s`, and returns its first column."""
    pgconn.send_query_params(_numbered(sql, len(params)), encoded(params))
    return _answer(pgconn, deadline)


def prepare(pgconn: PGconn, names: dict[str, bytes], sql: str, deadline: float) -> bytes:
    """Prepares a statement unless `names`, the session's prepared statements, has it. Returns its name."""
    if (name := names.get(sql)) is None:
        name = b"treadle_%d" % len(names)
        pgconn.send_prepare(name, _numbered(sql, sql.count("%s")))
        _answer(pgconn, deadline)
        names[sql] = name
    return name


def run_prepared(pgconn: PGconn, name: bytes, params: Sequence[str | None], deadline: float) -> Column:
    """Runs a prepared statement, and returns its first column."""
    pgconn.send_query_prepared(name, encoded(params))
    return _answer(pgconn, deadline)


def run_isolated(
    pgconn: PGconn,
    sql: str,
    params: Sequence[str | None],
    deadline: float,
    role: str | None,
    is_running: Callable[[], bool] | None = None,
) -> Column:
    """Runs a statement as READ COMMITTED and as `role`, if one is given. The session keeps neither setting.

    The parameters go in as escaped literals, since two statements can share a round trip only if they have none.
    """
    escape = pq.Escaping(pgconn).escape_literal
    literals = tuple(b"NULL" if each is None else escape(each.encode()) for each in params)
    statement = sql.encode() % literals if literals else sql.encode()
    set_role = b"SET LOCAL ROLE %s; " % escape(role.encode()) if role else b""
    pgconn.send_query(b"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; " + set_role + statement)
    return _answer(pgconn, deadline, is_running)


def take_notifications(pgconn: PGconn) -> list[bytes]:
    """Removes the notifications that have arrived, and returns their payloads."""
    return [each.extra for each in iter(pgconn.notifies, None)]


def encoded(params: Sequence[str | None]) -> list[bytes | None]:
    """Returns the parameters as libpq takes them."""
    return [None if each is None else each.encode() for each in params]


def first_column(results: Sequence[PGresult]) -> Column:
    """Returns the first column of the last result, or raises the first error.

    A failed commit comes as one more result, after the rows.
    """
    for result in results:
        if result.status == pq.ExecStatus.FATAL_ERROR:
            raise error_from_result(result)
    return [_text(results[-1].get_value(row, 0)) for row in range(results[-1].ntuples)]


@lru_cache(maxsize=256)
def _numbered(sql: str, count: int) -> bytes:
    return (sql % tuple(f"${n + 1}" for n in range(count)) if count else sql).encode()


def _answer(pgconn: PGconn, deadline: float, is_running: Callable[[], bool] | None = None) -> Column:
    timeout = Timeout(deadline, is_running)
    while pgconn.flush():
        _receive(pgconn, timeout, writing=True)
    results = []
    while True:
        while pgconn.is_busy():
            _receive(pgconn, timeout)
        if (result := pgconn.get_result()) is None:
            break
        results.append(result)
    take_notifications(pgconn)  # behind a pooler they can reach any connection, and would pile up
    return first_column(results)


def _text(value: bytes | None) -> str | None:
    return None if value is None else value.decode()


def _receive(pgconn: PGconn, timeout: Timeout, *, writing: bool = False) -> None:
    if timeout.wait(pgconn.socket, writing=writing):
        pgconn.consume_input()
