"""One statement on one connection, with a deadline, which psycopg's cursors do not offer.

Working below the cursor also leaves a user's row factory, adapters and autocommit setting out of it.
"""

import select
import sys
import time
from collections.abc import Sequence
from functools import lru_cache

import psycopg
from psycopg import pq
from psycopg.errors import error_from_result
from psycopg.pq.abc import PGconn

if sys.platform == "win32":

    def is_ready(socket: int, seconds: float, *, writing: bool = False) -> bool:
        return any(select.select([socket], [socket] if writing else [], [socket], max(seconds, 0)))

else:

    def is_ready(socket: int, seconds: float, *, writing: bool = False) -> bool:
        poll = select.poll()  # select() fails on a descriptor past 1023
        poll.register(socket, select.POLLIN | select.POLLOUT if writing else select.POLLIN)
        return bool(poll.poll(max(seconds, 0) * 1000))


def run(pgconn: PGconn, sql: str, params: Sequence[str | None], deadline: float) -> str | None:
    pgconn.send_query_params(_numbered(sql, len(params)), [None if each is None else each.encode() for each in params])
    return _answer(pgconn, deadline)


def run_prepared(
    pgconn: PGconn, names: dict[str, bytes], sql: str, params: Sequence[str | None], deadline: float
) -> str | None:
    """`names` has the statements that this session has prepared."""
    if (name := names.get(sql)) is None:
        name = b"treadle_%d" % len(names)
        pgconn.send_prepare(name, _numbered(sql, len(params)))
        _answer(pgconn, deadline)
        names[sql] = name
    pgconn.send_query_prepared(name, [None if each is None else each.encode() for each in params])
    return _answer(pgconn, deadline)


def run_read_committed(pgconn: PGconn, sql: str, params: Sequence[str | None], deadline: float) -> str | None:
    """For a session with a stricter default. Two statements share a round trip only if they have no parameters."""
    escape = pq.Escaping(pgconn).escape_literal
    literals = tuple(b"NULL" if each is None else escape(each.encode()) for each in params)
    statement = sql.encode() % literals if literals else sql.encode()
    pgconn.send_query(b"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; " + statement)
    return _answer(pgconn, deadline)


def take_notifications(pgconn: PGconn) -> bool:
    heard = False
    while pgconn.notifies():
        heard = True
    return heard


@lru_cache(maxsize=256)
def _numbered(sql: str, count: int) -> bytes:
    return (sql % tuple(f"${n + 1}" for n in range(count)) if count else sql).encode()


def _answer(pgconn: PGconn, deadline: float) -> str | None:
    while pgconn.flush():
        _receive(pgconn, deadline, writing=True)
    value = error = None
    while True:  # to the very end, since the commit comes after the rows and may fail
        while pgconn.is_busy():
            _receive(pgconn, deadline)
        if (result := pgconn.get_result()) is None:
            break
        if result.status == pq.ExecStatus.FATAL_ERROR:
            error = error or error_from_result(result)
        elif result.ntuples:
            value = result.get_value(0, 0)
    take_notifications(pgconn)  # behind a pooler they can reach any connection, and would pile up
    if error:
        raise error
    return None if value is None else value.decode()


def _receive(pgconn: PGconn, deadline: float, *, writing: bool = False) -> None:
    if not is_ready(pgconn.socket, deadline - time.monotonic(), writing=writing):
        raise psycopg.OperationalError("the server did not answer in time")
    pgconn.consume_input()
