"""What a task's history counts, and the histograms that its percentiles come from."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, compress, count
from math import ceil
from operator import add, sub
from typing import Any, NamedTuple

from treadle.stores.types import Micros

# Neighbouring edges differ by less than a fifth, so a bucket's middle is within 10% of all that is in the bucket.
_DECADE = 100, 115, 130, 150, 175, 200, 225, 250, 275, 300, 350, 400, 450, 500, 550, 600, 700, 800, 900
# From 10 µs to 104 days, with 1, 2.5, 3, 5 and 6 times each power of ten. Stored histograms depend on these.
EDGES: tuple[Micros, ...] = tuple(each * 10**power // 10 for power in range(12) for each in _DECADE)
_BUCKETS = len(EDGES) + 1


class Histogram(NamedTuple):
    """Durations by bucket. Bucket i has those above EDGES[i - 1] and up to EDGES[i], and the last has no end."""

    buckets: Sequence[int] = (0,) * _BUCKETS
    total: Micros = 0  # the sum of the durations

    @classmethod
    def of(cls, durations: Sequence[Micros]) -> "Histogram":
        """Counts durations. A negative one, from a clock that went back, counts as zero."""
        if not durations:
            return cls()
        ordered, buckets, done = sorted(durations), [0] * _BUCKETS, 0
        while done < len(ordered):
            at = bisect_left(EDGES, ordered[done])
            end = bisect_right(ordered, EDGES[at], done) if at < len(EDGES) else len(ordered)
            buckets[at], done = end - done, end
        return cls(buckets, sum(ordered) - sum(ordered[: bisect_left(ordered, 0)]))

    @property
    def size(self) -> int:
        """How many durations it has."""
        return sum(self.buckets)

    def up_to(self, edge: Micros) -> int:
        """How many durations are at most `edge`, which must be one of EDGES."""
        return sum(self.buckets[: EDGES.index(edge) + 1])

    def percentiles(self, percents: Sequence[int]) -> list[Micros]:
        """The duration at each percentile, by nearest rank. They are zero if it is empty."""
        running = list(accumulate(self.buckets))
        return [_middle(bisect_left(running, ceil(running[-1] * percent / 100))) for percent in percents]

    def plus(self, other: "Histogram") -> "Histogram":
        """The durations of both."""
        return Histogram(list(map(add, self.buckets, other.buckets)), self.total + other.total)

    def minus(self, earlier: "Histogram") -> "Histogram":
        """The durations that were added since it was `earlier`."""
        return Histogram(list(map(sub, self.buckets, earlier.buckets)), self.total - earlier.total)


class Counts(NamedTuple):
    """What became of one task's jobs."""

    completed: int = 0
    failed: int = 0  # for good
    retried: int = 0  # attempts that ended in an error or were lost, and left their job to run again
    run_time: Histogram = Histogram()  # of the attempts that completed
    wait: Histogram = Histogram()  # for each start, since the job was due

    def plus(self, other: "Counts") -> "Counts":
        """The sum of both."""
        completed, failed, retried = map(add, self[:3], other[:3])
        return Counts(completed, failed, retried, self.run_time.plus(other.run_time), self.wait.plus(other.wait))

    def minus(self, earlier: "Counts") -> "Counts":
        """What was added since it was `earlier`."""
        completed, failed, retried = map(sub, self[:3], earlier[:3])
        return Counts(completed, failed, retried, self.run_time.minus(earlier.run_time), self.wait.minus(earlier.wait))


def add_counts(by_task: dict[str, Counts], task: str, counts: Counts) -> None:
    """Adds to a task's entry, or begins it."""
    by_task[task] = by_task[task].plus(counts) if task in by_task else counts


def pack(counts: Counts) -> list[Any]:
    """The form for JSON, without the empty buckets at each end of a histogram."""
    return [*counts[:3], _pack_histogram(counts.run_time), _pack_histogram(counts.wait)]


def unpack(packed: Any) -> Counts:
    """Reverses `pack`. Raises TypeError or ValueError if the value is damaged."""
    completed, failed, retried, run_time, wait = packed
    _check_integers([completed, failed, retried])
    return Counts(completed, failed, retried, _unpack_histogram(run_time), _unpack_histogram(wait))


def _pack_histogram(histogram: Histogram) -> list[int]:
    used = list(compress(count(), histogram.buckets))
    return [histogram.total, used[0], *histogram.buckets[used[0] : used[-1] + 1]] if used else [0, 0]


def _unpack_histogram(packed: Any) -> Histogram:
    _check_integers(packed)
    total, first, *used = packed
    if not 0 <= first <= _BUCKETS - len(used):
        raise ValueError(first)
    return Histogram([0] * first + used + [0] * (_BUCKETS - first - len(used)), total)


def _check_integers(values: Any) -> None:
    if not isinstance(sum(values), int):
        raise TypeError(values)


def _middle(bucket: int) -> Micros:
    """The duration whose relative error is the same at both edges of the bucket."""
    if bucket == 0:
        return 0
    low, high = EDGES[bucket - 1], EDGES[min(bucket, len(EDGES) - 1)]
    return round(2 * low * high / (low + high))
