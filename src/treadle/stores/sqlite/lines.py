"""Lines, which keep a backlog out of the ready index from the moment that its jobs become ready.

A line is the ready jobs of one lane and priority that have the same keys, so that what holds one back holds them all.
A *leader* is in the ready index or at a gate. The others are parked IN_LINE, until the leader before them
leaves. The first job of a line is always a leader. A second leader is harmless.

The leaders of lines that have the same fair key form a *fair line* in the same way, parked IN_FAIR_LINE. So a start,
which raises its key's rank, leaves few jobs in the ready index with a rank that is out of date.
"""

from functools import lru_cache
from typing import NamedTuple

from pydantic_core import from_json

from treadle.stores.encoding import to_json
from treadle.stores.sqlite.ranks import Ranks
from treadle.stores.sqlite.statements import IN_FAIR_LINE, IN_LINE, Sql
from treadle.stores.types import COST_PREFIX

_FAIR_KIND = "Fair"  # starts a fair rule's name, so a job's keys show its fair key before any rule is stored


class Position(NamedTuple):
    """Where a job that has just become ready is stored, as the columns of the same names."""

    parked_on: str | None = None
    line: str | None = None
    fair_line: str | None = None


@lru_cache(maxsize=4096)
def line_names(keys: str) -> tuple[str | None, str | None]:
    """Names the line and the fair line of jobs with these keys. A fair line does for both if there is no other key."""
    pairs = [pair for pair in from_json(keys) if not pair[0].startswith(COST_PREFIX)]
    fair_line = next((f"{rule}#{key}" for rule, key in pairs if rule.startswith(_FAIR_KIND)), None)
    return to_json(pairs) if len(pairs) > bool(fair_line) else None, fair_line


class Lines:
    """The lines that one transaction has touched. `flush` makes the first job of each a leader."""

    def __init__(self, sql: Sql, ranks: Ranks) -> None:
        self._sql = sql
        self._ranks = ranks
        self._lines: dict[tuple[str, int, int], str | None] = {}  # by name, lane and priority: its fair line
        self._fair_lines: set[tuple[str, int, int]] = set()

    def join(self, lane: int, priority: int, keys: str | None) -> Position:
        """Returns the position in line of a job that becomes ready, which the caller stores."""
        if keys is None:
            return Position()
        line, fair_line = line_names(keys)
        if line:
            self._lines[line, lane, priority] = fair_line
            return Position(IN_LINE, line)
        if fair_line:
            self._fair_lines.add((fair_line, lane, priority))
            return Position(IN_FAIR_LINE, None, fair_line)
        return Position()

    def leave(self, lane: int, priority: int, line: str | None, fair_line: str | None) -> None:
        """Notes that a job has left these lines, outside a claim."""
        if line:
            self._lines[line, lane, priority] = line_names(line)[1]
        if fair_line:
            self._fair_lines.add((fair_line, lane, priority))

    def flush(self) -> None:
        """Makes the first job of each noted line a leader, which then joins its fair line."""
        if self._lines:
            self._sql.run("lead_lines", to_json([(*line, fair_line) for line, fair_line in self._lines.items()]))
            self._fair_lines.update((fair, lane, priority) for (_, lane, priority), fair in self._lines.items() if fair)
            self._lines.clear()
        if self._fair_lines:
            self._ranks.read_ahead(name for name, _, _ in self._fair_lines)
            ranked = [(name, lane, priority, self._ranks.of(lane, name)) for name, lane, priority in self._fair_lines]
            self._sql.run("lead_fair_lines", to_json(ranked))
            self._fair_lines.clear()
