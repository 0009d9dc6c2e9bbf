"""The latest starts through the gates of rates that have no burst, by which each counts its window."""

from collections.abc import Sequence

from treadle.stores.encoding import to_json
from treadle.stores.sqlite.statements import Sql
from treadle.stores.types import Micros


class Windows:
    """The starts that one transaction has read or added. `flush` writes them. schema.sql says how they are numbered."""

    def __init__(self, sql: Sql, now: Micros) -> None:
        self._sql = sql
        self._now = now
        self._times: dict[tuple[str, int], Micros | None] = {}  # read ahead, by gate and number
        self._added: list[tuple[str, int, Micros, int]] = []
        self._forget_up_to: dict[str, int] = {}
        self._forget_until: dict[str, Micros] = {}

    def read_ahead(self, starts: Sequence[tuple[str, int]]) -> None:
        """Reads in one statement what `time_of` will be asked, for starts that have been made."""
        if starts:
            self.flush()
            self._times.update(zip(starts, self._sql.json("start_times", to_json(starts)), strict=True))

    def time_of(self, gate: str, number: int) -> Micros | None:
        """When the unit of cost with this number was taken, if that is remembered."""
        if number <= 0:
            return None
        if (gate, number) not in self._times:
            self.read_ahead([(gate, number)])
        return self._times.pop((gate, number))

    def add(self, gate: str, number: int, most: int) -> None:
        """Adds a start that costs 1, and forgets all but the last `most`."""
        self._added.append((gate, number, self._now, 1))
        if number > most:
            self._forget_up_to[gate] = max(number - most, self._forget_up_to.get(gate, 0))

    def add_with_cost(self, gate: str, number: int, cost: int, period: Micros) -> None:
        """Adds a start, and forgets those before the period. The gate's max may be far more than its starts."""
        self._added.append((gate, number, self._now, cost))
        self._forget_until[gate] = self._now - period

    def flush(self) -> None:
        """Writes the new starts, and deletes the forgotten ones."""
        if not self._added:
            return
        self._sql.run_rows("add_starts", self._added)
        self._sql.run_rows("forget_starts", list(self._forget_up_to.items()))
        for gate, until in self._forget_until.items():
            self._sql.run("forget_starts_until", gate, until)
        self._added, self._forget_up_to, self._forget_until = [], {}, {}
