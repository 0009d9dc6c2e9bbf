"""What is set at run time for a gate: its max, and its pause."""

import re
from collections.abc import Iterable
from functools import cached_property

from treadle.stores.encoding import to_json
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
        if not self.exist:
            return rule["max"]
        return self._number(OVERRIDES, gate) or self._number(OVERRIDES, rule["name"]) or rule["max"]

    def paused_until(self, gate: str, rule: LimitRule) -> Micros:
        """When the gate's pause ends, which may be past, or 0 if it has none."""
        return max(self._number(GATE_PAUSES, gate), self._number(GATE_PAUSES, rule["name"])) if self.exist else 0

    @cached_property
    def exist(self) -> bool:
        """Whether there is any such record."""
        return bool(self._sql.value("has_overrides"))

    def read_ahead(self, names: Iterable[str]) -> None:
        """Reads the records of these gates in one statement."""
        if self.exist and (unread := {name for name in names if (OVERRIDES, name) not in self._numbers}):
            self._numbers.update({(scope, name): 0 for scope in (OVERRIDES, GATE_PAUSES) for name in unread})
            for scope, name, value in self._sql.json("overrides_named", to_json(list(unread))):
                if _POSITIVE.fullmatch(value):
                    self._numbers[scope, name] = int(value)

    def _number(self, scope: str, name: str) -> int:
        if (scope, name) not in self._numbers:
            self.read_ahead([name])
        return self._numbers[scope, name]
