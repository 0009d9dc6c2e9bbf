"""Clearing claimed jobs out of the indexes during a long drain."""

import random
import threading
import time
from contextlib import suppress

import psycopg

from treadle.model.errors import TreadleError
from treadle.stores.postgres.link import Link

EVERY = 30_000  # claimed jobs, on average
_REST = 8  # times as long as the last one took, since each reads all of the table's indexes


class Vacuum:
    """A claim steps over the entries of all jobs claimed since the last vacuum, and autovacuum comes once a minute."""

    def __init__(self, link: Link, namespace: str) -> None:
        self._link = link
        self._sql = f'VACUUM (SKIP_LOCKED, PARALLEL 0) "{namespace}".live, "{namespace}".running'
        self._left = _interval()
        self._rested_at = 0.0
        self._thread: threading.Thread | None = None

    def count(self, claimed: int) -> None:
        self._left -= claimed
        if self._left > 0 or time.monotonic() < self._rested_at or (self._thread and self._thread.is_alive()):
            return
        self._left = _interval()
        thread = threading.Thread(target=self._run, name="treadle-vacuum", daemon=True)
        with suppress(RuntimeError):  # no thread to be had must not cost the caller its claims
            thread.start()
            self._thread = thread

    def _run(self) -> None:
        began = time.monotonic()
        with suppress(psycopg.Error, TreadleError):  # autovacuum is still there
            self._link.run_aside(self._sql)
        ended = time.monotonic()
        self._rested_at = ended + (ended - began) * _REST


def _interval() -> float:
    return EVERY * random.uniform(0.5, 1.5)  # so that workers that start together do not vacuum together
