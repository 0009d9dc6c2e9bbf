"""The ranks of a fair rule's keys, which decide whose turn it is.

A rank is a float, stored as the integer that has the same bits. Those integers sort as the floats do, and they pass
through SQLite's JSON unchanged, where a float would lose digits.

A job's own `rank` is its key's as of some earlier time. A claim that meets a job whose rank is behind corrects it.
"""

import json
import struct

from treadle.stores.sqlite.statements import Sql
from treadle.stores.types import FAIR_MEMORY, Micros

_FLOAT, _BITS = struct.Struct("d"), struct.Struct("q")


def fair_rule_in(record: str | None) -> str | None:
    """Names the fair rule of a LIMITS record, if the record can be read and has one."""
    try:
        return next((str(rule["name"]) for rule in json.loads(record or "[]") if rule.get("kind") == "fair"), None)
    except (ValueError, TypeError, KeyError, AttributeError):
        return None


class Ranks:
    """The ranks that one transaction has touched. Each is read once, and written by `flush`."""

    def __init__(self, sql: Sql, now: Micros) -> None:
        self._sql = sql
        self._now = now
        self._rules: dict[int, str | None] = {}  # the name of each lane's fair rule
        self._ranks: dict[str, int] = {}  # of each key by its gate's name, and of each front by its rule's
        self._forget_at: dict[str, Micros | None] = {}  # of those that changed

    def of(self, lane: int, gate: str | None) -> int:
        """Returns the rank of a fair gate's key, which is 0 in a lane that its rule does not govern."""
        if gate is None:
            return 0
        if lane not in self._rules:
            self._rules[lane] = next(filter(None, map(fair_rule_in, self._sql.column("limits_of_lane", lane))), None)
        rule = self._rules[lane]
        return self._read(gate) if rule and gate.startswith(f"{rule}#") else 0

    def count_start(self, rule: str, gate: str, weight: int) -> None:
        """Moves the rule's front up to the key, and the key one turn past the front."""
        front = self._ranks[rule] = max(self._read(rule), self._read(gate))
        self._ranks[gate] = _BITS.unpack(_FLOAT.pack(_FLOAT.unpack(_BITS.pack(front))[0] + 1 / weight))[0]
        self._forget_at[rule] = None
        self._forget_at[gate] = self._now + FAIR_MEMORY

    def flush(self) -> None:
        """Writes the ranks that changed."""
        for name, forget_at in self._forget_at.items():
            self._sql.run("save_rank", name, self._ranks[name], forget_at)
        self._forget_at.clear()

    def _read(self, name: str) -> int:
        if name not in self._ranks:
            self._ranks[name] = self._sql.value("load_rank", name) or 0
        return self._ranks[name]
