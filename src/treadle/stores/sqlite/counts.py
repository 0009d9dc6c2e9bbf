"""What one write changes in the lanes' rows and in the metric buckets."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from treadle.stores.encoding import to_json
from treadle.stores.sqlite.statements import Sql
from treadle.stores.types import SECOND, STATES, Micros

_TOTALS = ("starts", "completions", "failures", "run_time", "wait_time")
_ZEROS = dict.fromkeys((*STATES, *_TOTALS), 0)

# A lane's starts and plain completions, and a seq below which none of its direct jobs is ready. An exchange may have a
# tally for each of its jobs, so this is a short list and has its own statement.
Tally = list[int]
STARTS, WAIT_TIME, COMPLETIONS, RUN_TIME, HEAD = range(5)
_NO_TALLY = [0] * 5


class Counts:
    """Gathers the changes to each lane, which `flush` writes."""

    def __init__(self, sql: Sql, now: Micros) -> None:
        self.deltas: defaultdict[int, dict[str, int]] = defaultdict(_ZEROS.copy)  # to add to each column
        self.tallies: defaultdict[int, Tally] = defaultdict(_NO_TALLY.copy)
        self.queues: dict[int, str] = {}  # of the lanes that have been read
        self._sql = sql
        self._now = now
        self._first_direct: dict[int, int] = {}

    def add_direct(self, lane: int, seq: int) -> None:
        """Notes that the lane has new direct jobs, from this seq on."""
        self._first_direct.setdefault(lane, seq)

    def recheck_head(self, lane: int) -> None:
        """Notes that a ready job has stopped being direct, and may have been the lane's head."""
        self.tallies[lane]  # writing any tally finds the head again

    def flush(self) -> None:
        """Writes what has been gathered. The jobs that it counts must have been written."""
        sql, buckets = self._sql, []
        if self._first_direct:
            sql.run_rows("give_heads", list(self._first_direct.items()))
            self._first_direct.clear()
        if self.deltas:
            rows = [(lane, *delta.values()) for lane, delta in self.deltas.items()]
            sql.run_rows("count", rows)
            buckets += self._sums_by_queue({row[0]: own for row in rows if any(own := row[-len(_TOTALS) :])})
            self.deltas.clear()
        if self.tallies:
            sql.run_rows("count_tallies", [(lane, *tally) for lane, tally in self.tallies.items()])
            for queue, (starts, wait_time, completions, run_time, _) in self._sums_by_queue(self.tallies):
                if starts or completions:
                    buckets.append((queue, [starts, completions, 0, run_time, wait_time]))
            self.tallies.clear()
        if buckets:
            sql.run_rows("add_to_buckets", [(self._now // SECOND, queue, *sums) for queue, sums in buckets])

    def _sums_by_queue(self, by_lane: Mapping[int, Sequence[int]]) -> list[tuple[str, list[float]]]:
        queues = self.queues
        if unknown := [lane for lane in by_lane if lane not in queues]:
            queues.update(zip(unknown, self._sql.json("queues_of_lanes", to_json(unknown)), strict=True))
        by_queue = defaultdict(list)
        for lane, numbers in by_lane.items():
            by_queue[queues[lane]].append(numbers)
        return [(queue, list(map(_sum, zip(*rows, strict=True)))) for queue, rows in by_queue.items()]


def _sum(numbers: Iterable[int]) -> float:
    """Adds as SQLite does, where a sum past 64 bits is a float."""
    total = sum(numbers)
    return total if total.bit_length() < 64 else float(total)
