"""Finding the ends of marked jobs. The marks stay in the waiter's process, so no writer does anything for them."""

import time
from collections.abc import Sequence
from contextlib import suppress

from treadle.model.errors import TreadleError
from treadle.stores.encoding import to_json
from treadle.stores.sqlite.database import SqliteDatabase
from treadle.stores.sqlite.statements import Sql
from treadle.stores.sqlite.subscription import POLL_SECONDS

_SECONDS_PER_MARK = 10e-6  # between looks at the marked jobs, so that thousands of them take a small share of a core


class EndPoller:
    """An `EndSubscription` that polls a counter of ends, and looks at the marked jobs only when that has changed."""

    def __init__(self, database: SqliteDatabase) -> None:
        self._database = database
        self._marks: dict[str, float] = {}  # when each ends, by id
        self._seen: object = None
        self._look_from = 0.0

    def is_connected(self) -> bool:
        return True

    def mark(self, ids: Sequence[str], seconds: float) -> None:
        self._marks.update(dict.fromkeys(ids, time.monotonic() + seconds))

    def wait(self, timeout: float) -> Sequence[str] | None:
        """Makes one poll, so that its caller can stop polling as soon as nobody waits."""
        if self._marks and time.monotonic() >= self._look_from:
            with suppress(TreadleError):
                if ended := self._database.read(self._take_ended):
                    return ended
        time.sleep(min(POLL_SECONDS, timeout))
        return ()

    def close(self) -> None:
        self._marks.clear()

    def _take_ended(self, sql: Sql) -> list[str]:
        if (counter := sql.value("ends_counter")) == self._seen:
            return []
        marks, now = self._marks.copy(), time.monotonic()
        ended = [id for (id,) in sql.run("ended_of", to_json(list(marks)))]
        ended += [id for id, end in marks.items() if end < now]
        self._seen, self._look_from = counter, now + len(marks) * _SECONDS_PER_MARK
        for id in ended:
            self._marks.pop(id, None)
        return ended
