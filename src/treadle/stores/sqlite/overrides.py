"""What is set at run time for a gate: its max, and its pause."""

import re
from functools import cached_property

from treadle.stores.sqlite.statements import Sql
from treadle.stores.types import GATE_PAUSES, OVERRIDES, LimitRule, Micros

_POSITIVE = re.compile(r"[1-9][0-9]{0,17}")


class Overrides:
    """Reads the OVERRIDES and GATE_PAUSES records for one transaction, each at most once."""

    def __init__(self, sql: Sql) -> None:
        self._sql = sql
        self._numbers: dict[tuple[str, str], int] = {}

    def max_of(self, gate: str, rule: LimitRule) -> int:
        """The gate's effective max, which under a fair rule is its key's weight."""
        if not self._any:
            return rule["max"]
        return self._number(OVERRIDES, gate) or self._number(OVERRIDES, rule["name"]) or rule["max"]

    def paused_until(self, gate: str, rule: LimitRule) -> Micros:
        """When the gate's pause ends, which may be past, or 0 if it has none."""
        return max(self._number(GATE_PAUSES, gate), self._number(GATE_PAUSES, rule["name"])) if self._any else 0

    @cached_property
    def _any(self) -> bool:
        return bool(self._sql.value("has_overrides"))

    def _number(self, scope: str, name: str) -> int:
        if (scope, name) not in self._numbers:
            value = self._sql.value("record_value", scope, name)
            self._numbers[scope, name] = int(value) if value and _POSITIVE.fullmatch(value) else 0
        return self._numbers[scope, name]
