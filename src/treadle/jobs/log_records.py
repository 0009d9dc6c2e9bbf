"""How a job's log is stored: numbered lines in records of its scope, of a bounded size in all.

A line keeps its number, so a gap in the numbers is what was dropped.
"""

import json
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, groupby
from typing import NamedTuple

from treadle.model.times import to_datetime
from treadle.stores.protocol import Reader
from treadle.stores.records import all_records
from treadle.stores.types import Micros, job_scope

MAX_BYTES = 256 << 10  # of one job's lines, over all its attempts
_MAX_MESSAGE_BYTES = 16 << 10
_LINE_BYTES = 30  # about what a line's numbers take
_LINES_IN_A_RECORD = 50
_PREFIX = "log:"


@dataclass(frozen=True)
class LogLine:
    """One record that a job's handler logged, or a note from the logger `treadle` of lines that were dropped."""

    attempt: int
    at: datetime
    level: str  # its name, such as "INFO"
    logger: str
    message: str  # with its traceback, if it has one


class StoredLine(NamedTuple):
    """A line as it is stored."""

    number: int  # 1 for the job's first
    attempt: int
    severity: int  # the number of its level
    text: str  # JSON: the time, the level's name, the logger and the message


def line_text(at: Micros, level: str, logger: str, message: str) -> str:
    """The text of a StoredLine. A long message loses its middle, since a traceback ends with its error."""
    if len(data := message.encode(errors="backslashreplace")) > _MAX_MESSAGE_BYTES:
        half = _MAX_MESSAGE_BYTES // 2
        note = f"\n[{len(data) - 2 * half:,} bytes were dropped here.]\n"
        data = data[:half] + note.encode() + data[-half:]
    return json.dumps([at, level[:40], logger[:200], data.decode(errors="ignore")], separators=(",", ":"))


class KeptLines:
    """The most useful of the lines that it is given, within a size.

    The first eighth and the last half always stay. Of those between, the oldest go first: those below WARNING, then
    warnings, then errors.
    """

    def __init__(self, most: int, lines: Iterable[StoredLine] = ()) -> None:
        self.last = 0  # the number of the latest line
        self._most = most
        self._first: list[StoredLine] = []
        self._between: tuple[deque[StoredLine], ...] = deque(), deque(), deque()
        self._latest: deque[StoredLine] = deque()
        self._size = self._latest_size = 0
        for line in lines:
            self.add(line)

    def add(self, line: StoredLine) -> None:
        """Takes a line with a higher number than any so far, and drops others to make room."""
        self.last = line.number
        self._size += _size(line)
        if line.number == len(self._first) + 1 and self._size <= self._most // 8:
            self._first.append(line)
            return
        self._latest.append(line)
        self._latest_size += _size(line)
        while self._latest_size > self._most // 2 and len(self._latest) > 1:
            older = self._latest.popleft()
            self._latest_size -= _size(older)
            self._between[(older.severity >= logging.WARNING) + (older.severity >= logging.ERROR)].append(older)
        for lines in self._between:
            while lines and self._size > self._most:
                self._size -= _size(lines.popleft())

    def __iter__(self) -> Iterator[StoredLine]:
        return chain(self._first, sorted(chain(*self._between)), self._latest)


def to_records(lines: Iterable[StoredLine]) -> dict[str, str]:
    """The records that hold these lines, by name."""
    return {
        f"{_PREFIX}{group:016}": "\n".join(" ".join(map(str, line)) for line in members)
        for group, members in groupby(lines, lambda line: line.number // _LINES_IN_A_RECORD)
    }


def read_lines(store: Reader, id: str) -> list[StoredLine]:
    """A job's stored lines, oldest first."""
    records = all_records(store, job_scope(id), _PREFIX).values()
    rows = (row.split(" ", 3) for record in records for row in record.split("\n"))
    return [StoredLine(int(number), int(attempt), int(severity), text) for number, attempt, severity, text in rows]


def with_notes(lines: Iterable[StoredLine], after: int = 0) -> list[LogLine]:
    """The lines past a number as users see them, with a note at each gap."""
    shown = []
    for line in lines:
        if line.number > after:
            micros, level, logger, message = json.loads(line.text)
            at = to_datetime(micros)
            if dropped := line.number - after - 1:
                note = f"{dropped:,} {'line was' if dropped == 1 else 'lines were'} dropped here, for lack of room."
                shown.append(LogLine(line.attempt, at, "WARNING", "treadle", note))
            shown.append(LogLine(line.attempt, at, level, logger, message))
            after = line.number
    return shown


def _size(line: StoredLine) -> int:
    return len(line.text) + _LINE_BYTES
