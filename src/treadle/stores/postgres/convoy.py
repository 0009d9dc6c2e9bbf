"""Statements that follow one another on one connection, each sent before the last has its reply.

The server then never waits for the client between them, and one session's caches serve them all.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGconn, PGresult

from treadle.stores.postgres import wire

# Seconds. Another thread's long send can read this one's reply, which leaves the socket with nothing to show.
_GLANCE = 0.02


class Convoy:
    """Its maker runs one statement, and so does each thread that joins. Each is a transaction of its own."""

    def __init__(self, pgconn: PGconn, statement: bytes, give_back: Callable[[], None]) -> None:
        self._pgconn = pgconn
        self._statement = statement  # the name of a prepared one
        self._give_back = give_back
        self._riders = 1
        self._lock = threading.Lock()  # libpq serves one thread at a time
        self._last_answered = threading.Lock()  # free once the latest statement has its reply

    def join(self) -> bool:
        with self._lock:
            if is_going := self._riders > 0 and self._pgconn.status == pq.ConnStatus.OK:
                self._riders += 1
            return is_going

    def run(self, params: Sequence[str | None], deadline: float) -> wire.Column:
        results, answered = None, threading.Lock()
        with answered:
            try:
                with self._lock:
                    turn, self._last_answered = self._last_answered, answered
                    self._pgconn.enter_pipeline_mode()
                    self._pgconn.send_query_prepared(self._statement, wire.encoded(params))
                    self._pgconn.pipeline_sync()
                if not turn.acquire(timeout=max(deadline - time.monotonic(), 0)):
                    raise wire.too_slow()
                results = self._results(deadline)
            finally:
                self._leave(answered=results is not None)
        return wire.first_column(results)

    def _leave(self, *, answered: bool) -> None:
        with self._lock:
            self._riders -= 1
            if not answered:
                self._pgconn.finish()  # or the next in turn would read this reply as its own
            if self._riders:
                return
        try:
            if self._pgconn.status == pq.ConnStatus.OK:
                wire.take_notifications(self._pgconn)
                self._pgconn.exit_pipeline_mode()
        finally:
            self._give_back()

    def _results(self, deadline: float) -> list[PGresult]:
        pgconn = self._pgconn
        results: list[PGresult] = []
        while True:
            with self._lock:
                socket, writing = pgconn.socket, bool(pgconn.flush())
                pgconn.consume_input()
                while not pgconn.is_busy():
                    if pgconn.status != pq.ConnStatus.OK:
                        raise psycopg.OperationalError("the connection was lost")
                    if result := pgconn.get_result():
                        if result.status == pq.ExecStatus.PIPELINE_SYNC:
                            return results
                        results.append(result)
            if (left := deadline - time.monotonic()) <= 0:
                raise wire.too_slow()
            with suppress(OSError):  # another thread may have closed it, which the next turn of the loop reports
                wire.is_ready(socket, min(left, _GLANCE), writing=writing)
