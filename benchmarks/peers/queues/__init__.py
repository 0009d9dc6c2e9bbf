"""One module for each queue, imported only in that queue's own environment. Each fits `Queue`."""

from collections.abc import Iterable
from typing import Protocol

Arguments = tuple[int, str, float]


class Queue(Protocol):
    SETTINGS: str

    def connect(self) -> None:
        """Readies a new store for the calls below. Not timed."""

    def enqueue_each(self, jobs: Iterable[Arguments]) -> None:
        """Stores each job before it takes the next."""

    def enqueue_bulk(self, jobs: Iterable[Arguments]) -> None:
        """Stores one batch, in the quickest way that the queue offers."""

    def work(self) -> None:
        """Runs one worker, whose handler is `tally.record`, until it is killed."""
