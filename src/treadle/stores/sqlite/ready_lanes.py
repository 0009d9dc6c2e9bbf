"""Finding the lanes that have ready jobs, and reading the first of those jobs. candidates.py describes heads."""

from functools import lru_cache
from typing import Literal, NamedTuple

from pydantic_core import from_json

from treadle.stores.encoding import to_json
from treadle.stores.sqlite.candidates import Candidate
from treadle.stores.sqlite.reads import lookup
from treadle.stores.sqlite.transaction import Transaction
from treadle.stores.types import PAUSED, ClaimRequest

_SPARE_LANES = 8  # lanes of other tasks that are worth reading, to save a look-up by task
_SCAN_FACTOR = 4  # rows of the table that are worth reading for each job wanted, to save a look-up in each lane


class LaneListing(NamedTuple):
    """The lanes that have ready jobs of one kind: direct, or in the ready index. Each text is a JSON list."""

    size: int
    ids: str
    queues: str
    tasks: str
    heads: str
    last_seq: int  # of all stored jobs
    any_indexed: bool  # whether the ready index has any job


class _Choice(NamedTuple):
    """The lanes of a listing that a request may take from. Exchanges share one, so it is never changed."""

    listed: list[int]  # the others too
    by_queue: dict[str, list[int]]
    names: dict[int, tuple[str, str]]
    queues: dict[int, str]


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
        """Finds the lanes with ready jobs for the request, in the queues that are not paused."""
        listing, is_whole = self._list("direct", request)
        direct = self._choose(listing, request)
        # A lane's stored head is out of date once an earlier request has taken from it.
        self.heads = dict(zip(direct.listed, from_json(listing.heads), strict=True)) | self.heads
        self._has_all_heads |= is_whole
        self._last_seq = listing.last_seq
        lanes = direct.by_queue
        if listing.any_indexed:
            indexed = self._choose(self._list("indexed", request)[0], request)
            self._indexed.update(indexed.names)
            lanes = lanes | {queue: list({*own, *lanes.get(queue, ())}) for queue, own in indexed.by_queue.items()}
        if not (self._paused and lanes):
            return lanes
        pauses = lookup(self._tx.sql, [(PAUSED, queue) for queue in lanes])
        return {queue: lanes[queue] for queue, pause in zip(lanes, pauses, strict=True) if pause is None}

    def read(self, lanes: list[int], size: int) -> list[Candidate]:
        """Reads the first `size` candidates of these lanes, in order."""
        sql = self._tx.sql
        if self._indexed.isdisjoint(lanes):
            return self._read_direct(lanes, size)
        indexed = to_json([lane for lane in lanes if lane in self._indexed])
        if heads := {lane: self.heads[lane] for lane in lanes if lane in self.heads}:
            return sorted(sql.json("mixed_candidates", size, indexed, to_json(heads)))
        return sorted(sql.json("indexed_candidates", size, indexed))

    def _list(self, kind: Literal["direct", "indexed"], request: ClaimRequest) -> tuple[LaneListing, bool]:
        """Lists all the lanes of the kind, unless those far outnumber the request's tasks: then it looks up the
        request's own. The flag says that it listed all.
        """
        sql, most = self._tx.sql, len(request.tasks) + _SPARE_LANES
        listing = LaneListing._make(sql.run(f"{kind}_lanes", most)[0])
        if listing.size < most:
            return listing, True
        tasks = to_json(list(set(request.tasks)))
        if request.queues is None:
            return LaneListing._make(sql.run(f"{kind}_lanes_of", tasks)[0]), False
        return LaneListing._make(sql.run(f"{kind}_lanes_in", to_json(list(set(request.queues))), tasks)[0]), False

    def _choose(self, listing: LaneListing, request: ClaimRequest) -> _Choice:
        queues = None if request.queues is None else tuple(request.queues)
        choice = _own_lanes(listing.ids, listing.queues, listing.tasks, tuple(request.tasks), queues)
        self.names.update(choice.names)
        self._tx.counts.queues.update(choice.queues)
        return choice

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


@lru_cache(maxsize=16)
def _own_lanes(
    ids: str, queues: str, tasks: str, own_tasks: tuple[str, ...], own_queues: tuple[str, ...] | None
) -> _Choice:
    """Picks a request's lanes from a listing. Under a backlog, one exchange after another has the same arguments."""
    choice = _Choice(from_json(ids), {}, {}, {})
    wanted_tasks, wanted_queues = set(own_tasks), None if own_queues is None else set(own_queues)
    for lane, queue, task in zip(choice.listed, from_json(queues), from_json(tasks), strict=True):
        if task in wanted_tasks and (wanted_queues is None or queue in wanted_queues):
            choice.by_queue.setdefault(queue, []).append(lane)
            choice.names[lane], choice.queues[lane] = (queue, task), queue
    return choice
