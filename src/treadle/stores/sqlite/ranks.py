"""The ranks of a fair rule's keys, which decide whose turn it is.

A rank is a float, stored as the integer that has the same bits. Those integers sort as the floats do, and they pass
through SQLite's JSON unchanged, where a float would lose digits.

A job's own `rank` is its key's as of some earlier time. A claim that meets a job whose rank is behind corrects it.
"""

import json
import struct
from collections.abc import Iterable
from functools import lru_cache

from treadle.stores.encoding import to_json
from treadle.stores.sqlite.statements import Sql
from treadle.stores.types import FAIR_MEMORY, Micros

_FLOAT, _BITS = struct.Struct("d"), struct.Struct("q")


def fair_rule_in(record: str | None) -> str | None:
    """Names the fair rule of a LIMITS record, if the record can be read and has one."""
    try:
        return next((str(rule["name"]) for rule in json.loads(record or "[]") if rule.get("kind") == "fair"), None)
    except (ValueError, TypeError, KeyError, AttributeError):
        return None


@lru_cache(maxsize=64)
def _one_turn_after(rank: int, weight: int) -> int:
    return int(_BITS.unpack(_FLOAT.pack(_FLOAT.unpack(_BITS.pack(rank))[0] + 1 / weight))[0])


class Ranks:
    """The ranks that one transaction has touched. Each is read once, and written by `flush`."""

    def __init__(self, sql: Sql, now: Micros) -> None:
        self._sql = sql
        self._now = now
        self._prefixes: dict[int, str | None] = {}  # of the gates of each lane's fair rule
        self.known: dict[str, int] = {}  # of each key by its gate's name, and of each front by its rule's
        self._moved_keys: dict[str, int] = {}
        self._moved_fronts: dict[str, int] = {}

    def of(self, lane: int, gate: str | None) -> int:
        """Returns the rank of a fair gate's key, which is 0 in a lane that its rule does not govern."""
        if gate is None:
            return 0
        if lane not in self._prefixes:
            rule = next(filter(None, map(fair_rule_in, self._sql.column("limits_of_lane", lane))), None)
            self._prefixes[lane] = rule and f"{rule}#"
        prefix = self._prefixes[lane]
        if not (prefix and gate.startswith(prefix)):
            return 0
        if gate not in self.known:
            self.read_ahead([gate])
        return self.known[gate]

    def read_ahead(self, names: Iterable[str]) -> None:
        """Reads in one statement those of the ranks that have not been read."""
        if unread := [name for name in names if name not in self.known]:
            self.known.update(zip(unread, self._sql.json("load_ranks", to_json(unread)), strict=True))

    def count_start(self, rule: str, gate: str, weight: int) -> None:
        """Moves the rule's front up to the key, and the key one turn past the front."""
        ranks = self.known
        if rule not in ranks or gate not in ranks:
            self.read_ahead([rule, gate])
        if ranks[rule] < ranks[gate]:
            ranks[rule] = self._moved_fronts[rule] = ranks[gate]
        ranks[gate] = self._moved_keys[gate] = _one_turn_after(ranks[rule], weight)

    def flush(self) -> None:
        """Writes the ranks that changed."""
        if self._moved_keys:
            self._sql.run_rows("save_ranks", list(self._moved_keys.items()), self._now + FAIR_MEMORY)
            self._sql.run_rows("save_ranks", list(self._moved_fronts.items()), None)
            self._moved_keys, self._moved_fronts = {}, {}
