"""Waking the jobs behind those that leave their lines in a claim. lines.py describes lines."""

from pydantic_core import from_json

from treadle.stores.sqlite.candidates import Candidate, JobConstraints
from treadle.stores.sqlite.lines import line_names
from treadle.stores.sqlite.ranks import Ranks
from treadle.stores.sqlite.statements import Row, Sql

WAKE_BATCH = 16  # jobs that a line wakes at once, since a statement for each would slow a line that is moving


class LineWakes:
    """Gathers a claim's wakes, so that many lines share a statement.

    The claim calls `wake` before it tries a candidate that sorts after `earliest`. Otherwise `write` does them all at
    the end, and reads no job back. One of the two must come before the claim writes its starts and parks.
    """

    def __init__(self, sql: Sql, ranks: Ranks, woken: list[Candidate]) -> None:
        self.earliest: Candidate | None = None  # no job that is yet to be woken sorts before this
        self._sql = sql
        self._ranks = ranks
        self._woken = woken  # where `wake` puts the candidates
        self._lines: list[Row] = []
        self._lines_under_fair: list[Row] = []
        self._fair_lines: list[Row] = []
        self._names: set[tuple[str, int]] = set()  # of the lines and fair lines above, each with its lane

    def leave_line(self, job: JobConstraints, lane: int, priority: int, seq: int, fair_gate: str | None) -> None:
        """Has the next jobs of the job's line woken. Under a fair rule that is one, which leads its fair line too."""
        if job.line is None or job.next_in_line is None:
            return
        fair_line = fair_gate or line_names(job.line)[1]
        rank = self._ranks.of(lane, fair_gate)
        if fair_line and (fair_line, lane) in self._names:
            self.wake()
        self._note(job.line, lane, [priority, rank, job.next_in_line])
        (self._lines_under_fair if fair_line else self._lines).append((job.line, lane, priority, seq, rank, fair_line))

    def leave_fair_line(self, fair_line: str, lane: int, priority: int, seq: int) -> None:
        """Has the job behind `seq` in its fair line woken."""
        rank = self._ranks.of(lane, fair_line)
        self._note(fair_line, lane, [priority, rank, seq])
        self._fair_lines.append((fair_line, lane, priority, seq, rank))

    def wake(self) -> None:
        """Does the gathered wakes, and hands over the woken jobs as candidates."""
        self._woken += [from_json(row[0]) for row in self._run("wake_and_read_lines", "wake_and_read_fair_lines")]

    def write(self) -> None:
        """Does the gathered wakes."""
        self._run("wake_lines", "wake_fair_lines")

    def _note(self, name: str, lane: int, place: Candidate) -> None:
        if (name, lane) in self._names:  # a line's second wake must see what its first did
            self.wake()
        self._names.add((name, lane))
        if self.earliest is None or place < self.earliest:
            self.earliest = place

    def _run(self, for_lines: str, for_fair_lines: str) -> list[Row]:
        if self.earliest is None:
            return []
        rows = self._sql.run_rows(for_lines, self._lines, WAKE_BATCH)
        rows += self._sql.run_rows(for_lines, self._lines_under_fair, 1)
        rows += self._sql.run_rows(for_fair_lines, self._fair_lines)
        self.earliest, self._lines, self._lines_under_fair, self._fair_lines, self._names = None, [], [], [], set()
        return rows
