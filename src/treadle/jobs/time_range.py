"""Finds the part of a store that holds the jobs of a range of times.

No store has an index of enqueue times, but they rise with `seq`, give or take the length of an enqueue.
"""

from collections.abc import Iterator
from itertools import takewhile

from treadle.stores.protocol import Store
from treadle.stores.types import SECOND, Micros, Selection, StoredJob

_MARGIN = 10 * SECOND  # by which a job's enqueue time may be out of order


def position_at(store: Store, until: Micros, before: int | None) -> int | None:
    """The `before` from which to read the jobs enqueued before `until`. It bisects, reading one job at each step."""

    def too_new(below: int | None) -> int | None:
        newest = store.page(Selection(), below, 1, payloads=False)
        return newest[0].seq if newest and newest[0].enqueued_at >= until + _MARGIN else None

    if (high := too_new(before)) is None:
        return before
    low = 0
    while low < high:
        middle = (low + high + 1) // 2
        if (seq := too_new(middle)) is None:
            low = middle
        else:
            high = seq
    return high


def back_to(since: Micros, pages: Iterator[list[StoredJob]]) -> Iterator[list[StoredJob]]:
    """The pages, up to the first whose jobs were all enqueued before `since`."""
    return takewhile(lambda page: any(job.enqueued_at >= since - _MARGIN for job in page), pages)
