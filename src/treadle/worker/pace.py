"""How far away a worker's store is and how long its handlers take, which decide how many jobs it claims ahead."""

import time
from collections import deque
from math import ceil, exp

_NEAR = 0.002  # seconds; a round trip that is quicker is not worth hiding
_TRIPS_KEPT = 60  # about a minute's
_LONGEST_HANDLER = 20  # round trips; a slot with longer handlers is busy for nearly all of its time anyway
_LONGEST_GAP = 5  # round trips between two handlers' ends; with more, a job would wait too long for its slot


class Pace:
    """Measures both times. It is part of the claim state."""

    def __init__(self) -> None:
        self.round_trip = 0.0  # the quickest of late, so that load does not pass for distance
        self.is_far = False
        self._trips: deque[float] = deque(maxlen=_TRIPS_KEPT)
        # The seconds that handlers ran, and how many ended. Both fade, so their ratio is the mean time of late.
        self._run_time = self._ended = 0.0
        self._running, self._running_since = 0, time.monotonic()

    def note_round_trip(self, seconds: float) -> None:
        """Takes the time that a small read took. An exchange's time would count the store's work as distance."""
        self._trips.append(seconds)
        self.round_trip = min(self._trips)
        self.is_far = self.round_trip >= _NEAR

    def note_running(self, count: int) -> None:
        """Takes the number of handlers that run from now on."""
        now = time.monotonic()
        elapsed, memory = now - self._running_since, self.long_time
        kept = exp(-elapsed / memory)
        self._run_time = self._run_time * kept + self._running * memory * (1 - kept)
        self._ended *= kept
        self._running, self._running_since = count, now

    def note_ended(self, count: int) -> None:
        """Takes the number of handlers that have just ended."""
        self.note_running(max(self._running - count, 0))
        self._ended += count

    @property
    def long_time(self) -> float:
        """Seconds in which each slot of a worker that claims ahead gets through a few jobs."""
        return max(1.0, 2 * _LONGEST_HANDLER * self.round_trip)

    def jobs_ahead(self, slots: int) -> int:
        """How many waiting jobs keep these slots busy. It is never more than there are slots.

        A slot's next job takes up to two round trips: the one that is in flight when it falls free, and then its own.
        """
        if not self.is_far or self._ended < 1 or self._run_time <= 0:
            return 0
        ends_in_a_trip = self.round_trip * self._ended / self._run_time  # of one slot
        if ends_in_a_trip * _LONGEST_HANDLER < 1 or ends_in_a_trip * slots * _LONGEST_GAP < 1:
            return 0
        return min(ceil(2 * ends_in_a_trip * slots), slots)
