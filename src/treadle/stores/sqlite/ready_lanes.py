"""Finding the lanes that have ready jobs, and reading the first of those jobs. candidates.py describes heads."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from pydantic_core import from_json

from treadle.stores.encoding import to_json
from treadle.stores.sqlite.candidates import Candidate
from treadle.stores.sqlite.reads import lookup
from treadle.stores.sqlite.transaction import Transaction
from treadle.stores.types import PAUSED, ClaimRequest

_SPARE_LANES = 8  # lanes of other tasks that are worth reading, to save a look-up by task
_SCAN_FACTOR = 4  # rows of the table that are worth reading for each job wanted, to save a look-up in each lane


class LaneListing(NamedTuple):
    """Lanes that have ready jobs. Each text has one item for each lane, and the last four seldom change."""

    size: int
    last_seq: int  # of all stored jobs
    heads: str
    direct_ids: str  # 0 for a lane with no head
    indexed_ids: str  # 0 for a lane with nothing in the ready index
    queues: str
    tasks: str


class _Choice(NamedTuple):
    """The lanes of a listing that a request may take from. Exchanges share one, so it is never changed."""

    by_queue: dict[str, list[int]]
    names: dict[int, tuple[str, str]]
    queues: dict[int, str]
    direct_ids: list[int]  # as listed
    indexed: set[int]


class ReadyLanes:
    """The lanes that one exchange claims from."""

    def __init__(self, tx: Transaction, *, paused: bool) -> None:
        self.names: dict[int, tuple[str, str]] = {}  # the queue and the task of each
        self.heads: dict[int, int] = {}  # the claim moves a head past each direct job that it starts
        self._tx = tx
        self._paused = paused  # whether any queue is
        self._indexed: set[int] = set()
        self._has_all_heads = False  # whether no other lane has a head
        self._last_seq = 0

    def by_queue(self, request: ClaimRequest) -> dict[str, list[int]]:
        """Finds the lanes with ready jobs for the request. It reads all lanes that have ready jobs, unless those far
        outnumber the request's tasks: then it looks up the request's own.
        """
        sql, most = self._tx.sql, len(request.tasks) + _SPARE_LANES
        listing = LaneListing._make(sql.run("ready_lanes", most)[0])
        if listing.size < most:
            self._has_all_heads = True
        elif request.queues is None:
            listing = LaneListing._make(sql.run("ready_lanes_of", _as_json_set(request.tasks))[0])
        else:
            wanted = _as_json_set(request.queues), _as_json_set(request.tasks)
            listing = LaneListing._make(sql.run("ready_lanes_in", *wanted)[0])
        if not listing.size:
            return {}
        choice = _choose(*listing[3:], tuple(request.tasks), None if request.queues is None else tuple(request.queues))
        self.heads = dict(zip(choice.direct_ids, from_json(listing.heads), strict=True)) | self.heads
        self.heads.pop(0, None)
        self.names.update(choice.names)
        self._tx.counts.queues.update(choice.queues)
        self._indexed |= choice.indexed
        self._last_seq = listing.last_seq
        if not self._paused:
            return choice.by_queue
        pauses = zip(choice.by_queue, lookup(sql, [(PAUSED, queue) for queue in choice.by_queue]), strict=True)
        return {queue: choice.by_queue[queue] for queue, pause in pauses if pause is None}

    def read(self, lanes: list[int], size: int) -> list[Candidate]:
        """Reads the first `size` candidates of these lanes, in order."""
        sql = self._tx.sql
        if self._indexed.isdisjoint(lanes):
            return self._read_direct(lanes, size)
        indexed = to_json([lane for lane in lanes if lane in self._indexed])
        if heads := {lane: self.heads[lane] for lane in lanes if lane in self.heads}:
            return sorted(sql.json("mixed_candidates", size, indexed, to_json(heads)))
        return sorted(sql.json("indexed_candidates", size, indexed))

    def _read_direct(self, lanes: list[int], size: int) -> list[Candidate]:
        """Reads the table from the lowest head, where a backlog lies together, and finds any more through the index."""
        sql, heads = self._tx.sql, self.heads
        start = min(map(heads.__getitem__, lanes))
        end = start + size * _SCAN_FACTOR
        only = None if self._has_all_heads and len(lanes) == len(heads) else to_json(lanes)
        found: list[Candidate] = sorted(sql.json("direct_candidates_between", size, only, start, end))
        if len(found) < size and end <= self._last_seq:
            past_end = to_json({lane: max(heads[lane], end) for lane in lanes})
            found += sorted(sql.json("direct_candidates", size - len(found), None, past_end))
        return found


def _as_json_set(names: Sequence[str]) -> str:
    return to_json(list(set(names)))


@lru_cache(maxsize=16)
def _choose(
    direct_ids: str,
    indexed_ids: str,
    queues: str,
    tasks: str,
    wanted_tasks: tuple[str, ...],
    wanted_queues: tuple[str, ...] | None,
) -> _Choice:
    """Picks a request's lanes from a listing. Under a backlog, one exchange after another has the same arguments."""
    choice = _Choice(defaultdict(list), {}, {}, from_json(f"[{direct_ids}]"), set())
    listed = choice.direct_ids, from_json(f"[{indexed_ids}]"), queues.split("\n"), tasks.split("\n")
    own_tasks, own_queues = set(wanted_tasks), set(listed[2] if wanted_queues is None else wanted_queues)
    for direct_id, indexed_id, queue, task in zip(*listed, strict=True):
        if task in own_tasks and queue in own_queues:
            if (lane := direct_id or indexed_id) not in choice.names:
                choice.by_queue[queue].append(lane)
                choice.names[lane], choice.queues[lane] = (queue, task), queue
            if indexed_id:
                choice.indexed.add(lane)
    return choice
