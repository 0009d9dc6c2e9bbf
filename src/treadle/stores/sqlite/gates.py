"""Gates: permits, rates and ordered gates, and waking the jobs that are parked on them.

Waking a gate does not free all of its jobs, as most would only park again. It wakes the first of each lane: that
job goes back to the ready index, with the gate noted in `woken_from`. When a woken job starts or parks elsewhere, and
the gate is not shut, the next of its lane is woken. So a lane that is paused or has no worker holds up only itself.
"""

import json
import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, fields
from operator import itemgetter
from typing import Any, NamedTuple

from treadle.stores.encoding import to_json
from treadle.stores.sqlite.overrides import Overrides
from treadle.stores.sqlite.statements import Row, Sql
from treadle.stores.sqlite.windows import Windows
from treadle.stores.types import UNTIL_RESUMED, LimitRule, Micros

EXPIRED = ""  # the gate that keeps an expired job from claims until the sweep finds it; it has no row and never opens


def gate_names(column: str | None) -> list[str]:
    """Splits a job's `woken_from` or `permits` into the names of gates."""
    return column.split("\n") if column else []


class Reservation(NamedTuple):
    """A job's hold on a gate with costs, or its wait for one. See costs.py."""

    seq: int
    queue: str
    until: Micros  # 0 while it waits its turn
    waits_at: str | None  # the gate where the job parked once its turn had come


@dataclass(slots=True)
class GateState:
    """A gate's row. schema.sql describes the columns."""

    held: int = 0
    parked: int = 0
    opens_at: Micros | None = None
    idle_at: Micros = 0
    starts: int = 0
    drawn: float = 0.0  # tokens that a bucket lacked at `drawn_at`
    drawn_at: Micros = 0
    reservations: list[Reservation] = field(default_factory=list)

    def row(self) -> tuple[Any, ...]:
        """The values of the columns."""
        reservations = to_json(self.reservations) if self.reservations else None
        return self.held, self.parked, self.opens_at, self.idle_at, self.starts, self.drawn, self.drawn_at, reservations


_UNUSED = GateState().row()  # a gate in this state has no row
_COLUMNS = [each.name for each in fields(GateState)]
_DRAWN, _IDLE_AT = _COLUMNS.index("drawn"), _COLUMNS.index("idle_at")
_beside_permits = itemgetter(*(at for at, name in enumerate(_COLUMNS) if name != "held"))
_beside_rate = itemgetter(*map(_COLUMNS.index, ["held", "parked", "opens_at", "reservations"]))
_ONLY_PERMITS = _beside_permits(_UNUSED)


class Gates:
    """The gates that one transaction has touched. Each is read once, and written by `flush`."""

    def __init__(self, sql: Sql, now: Micros) -> None:
        self.opened = False
        self.overrides = Overrides(sql)
        self._sql = sql
        self._now = now
        self._windows = Windows(sql, now)
        self._states: dict[str, GateState] = {}
        self._stored: dict[str, tuple[Any, ...]] = {}  # of those that have a row
        self._to_wake: set[str] = set()

    def __getitem__(self, name: str) -> GateState:
        try:
            return self._states[name]
        except KeyError:
            self.load([name])
            return self._states[name]

    def load(self, names: Iterable[str]) -> None:
        """Reads together those of the gates that have not been read."""
        states = self._states
        unread = list({name for name in names if name not in states})
        if not unread:
            return
        rows: dict[str, list[Any]] = self._sql.json("load_gates", to_json(unread))
        if inexact := [name for name, row in rows.items() if row[_DRAWN] is None]:
            for name, drawn in self._sql.run("drawn_tokens", to_json(inexact)):
                rows[name][_DRAWN] = drawn
        for name in unread:
            if (row := rows.get(name)) is None:
                states[name] = GateState()
                continue
            self._stored[name] = tuple(row)
            row[-1] = list(map(Reservation._make, json.loads(row[-1]))) if row[-1] else []
            states[name] = GateState(*row)

    def read_ahead(self, tried: Sequence[tuple[str, LimitRule]]) -> None:
        """Reads what `is_shut` and `take` will need for these starts, each a gate and its rule."""
        if not tried:
            return
        rules = dict(tried)
        self.load(rules)
        counts: Counter[str] | None = None
        oldest = []
        for name, rule in rules.items():
            if rule["period"] is None or rule["burst"] is not None or "cost" in rule:
                continue
            starts, most = self._states[name].starts, self.overrides.max_of(name, rule)
            if starts + len(tried) > most:
                counts = counts or Counter([name for name, _ in tried])
                first = starts - most + 1
                oldest += [(name, number) for number in range(max(first, 1), min(first + counts[name], starts + 1))]
        self._windows.read_ahead(oldest)

    def is_shut(self, name: str, rule: LimitRule) -> bool:
        """Whether the rule refuses a start now. A gate that time will open is noted to be woken then."""
        most = rule["max"]
        if self.overrides.exist:
            if (until := self.overrides.paused_until(name, rule)) > self._now:
                self.wake_at(name, until)
                return True
            most = self.overrides.max_of(name, rule)
        if "kind" in rule or "cost" in rule:  # whether a cost fits depends on the job: see costs.py
            return False
        gate = self._states.get(name) or self[name]
        if rule["period"] is None:
            return gate.held >= most
        if (rule["burst"] is None and gate.starts < most) or (opens_at := self.fits_at(name, rule, 1)) <= self._now:
            return False
        self.wake_at(name, opens_at)
        return True

    def fits_at(self, name: str, rule: LimitRule, cost: int) -> Micros:
        """When a rate has room for a start of this cost, which may be past."""
        gate, most, period = self[name], self.overrides.max_of(name, rule), rule["period"] or 0
        if rule["burst"] is not None:
            return _refilled_at(gate, rule["burst"] - cost, period / most)
        oldest = self._windows.time_of(name, gate.starts - most + cost)
        return 0 if oldest is None else oldest + period

    def wake_at(self, name: str, due: Micros) -> None:
        """Has the gate woken at `due`, unless it is to be woken earlier."""
        gate = self[name]
        if due < (UNTIL_RESUMED if gate.opens_at is None else gate.opens_at):
            gate.opens_at = due

    def take(self, name: str, rule: LimitRule, cost: int) -> None:
        """Counts one start against the gate: a permit, room in a window, or tokens."""
        if not cost:
            return
        gate = self._states.get(name) or self[name]
        if rule["period"] is None:
            gate.held += 1
        elif rule["burst"] is None:
            gate.starts += cost
            if gate.idle_at < (idle_at := self._now + rule["period"]):
                gate.idle_at = idle_at
            if "cost" in rule:
                self._windows.add_with_cost(name, gate.starts, cost, rule["period"])
            else:
                self._windows.add(name, gate.starts, self.overrides.max_of(name, rule))
        else:
            interval = rule["period"] / self.overrides.max_of(name, rule)
            gate.drawn = max(gate.drawn - max(self._now - gate.drawn_at, 0) / interval, 0) + cost
            gate.drawn_at = self._now
            gate.idle_at = _refilled_at(gate, 0, interval)

    def retime(self, name: str, rule: LimitRule) -> None:
        """Has a bucket that is not full refill at its effective pace from now on. Its `idle_at` tells the old pace."""
        gate, interval = self[name], (rule["period"] or 0) / self.overrides.max_of(name, rule)
        if gate.idle_at == _refilled_at(gate, 0, interval):
            return
        if self._now > gate.drawn_at:
            gate.drawn *= (gate.idle_at - self._now) / (gate.idle_at - gate.drawn_at)
            gate.drawn_at = self._now
        gate.idle_at = _refilled_at(gate, 0, interval)

    def give_back(self, names: Sequence[str]) -> None:
        """Returns a permit for each of the names, and wakes those gates that have parked jobs."""
        if len(set(names)) == len(names) and self._states.keys().isdisjoint(names):
            # Under many keys, most gates have just the one permit out, and then need not be read.
            if self._sql.changes("delete_gates_of_one_permit", to_json(names)) == len(names):
                return
            self.load(names)
            names = [name for name in names if name in self._stored]
        self.load(names)
        for name in names:
            gate = self._states[name]
            gate.held -= 1
            if gate.parked:
                self.wake(name)

    def wake(self, name: str) -> None:
        """Notes the gate for `flush` to wake, so that many releases wake only one job of each lane."""
        self._to_wake.add(name)
        self.opened = True

    def wake_due(self, limit: int) -> None:
        """Wakes up to `limit` gates whose time to open has come."""
        names = self._sql.column("due_gates", self._now, limit)
        self.load(names)
        ordered = []  # an ordered gate's front need not be the first of its lane
        for name, front in zip(names, self._sql.json("ordered_gate_fronts", to_json(names)), strict=True):
            gate = self[name]
            gate.opens_at = None
            if gate.reservations and self._sql.run("wake_reserving_job", gate.reservations[0].seq, name):
                gate.parked -= 1  # that job need not be the first of its lane
            if front is None:
                self.wake(name)
            else:
                ordered.append(name)
        if ordered:
            self._wake_fronts(ordered)

    def wake_first_parked(self, name: str, lane: int) -> list[Any] | None:
        """Unparks the first of the lane's jobs on the gate, and returns it as a candidate for a claim."""
        gate = self[name]
        woken = self._sql.value("wake_first_parked", name, lane) if gate.parked else None
        if woken is None:
            return None
        gate.parked -= 1
        return list(json.loads(woken))

    def leave_ordered_gate(self, name: str, seq: int) -> None:
        """Takes a job out of an ordered gate, and unparks the job that is then at the front."""
        self._sql.run("leave_ordered_gate", name, seq)
        self._wake_fronts([name])

    def leave_all_ordered_gates(self, seqs: Collection[int]) -> None:
        """Takes these jobs out of all their ordered gates, and unparks the jobs that are then at the fronts."""
        listed = to_json(list(seqs))
        names = self._sql.json("ordered_gates_joined", listed)
        self._sql.run("leave_all_ordered_gates", listed)
        self._wake_fronts(list(set(names)))

    def _wake_fronts(self, names: list[str]) -> None:
        self.opened = True
        if fronts := self._sql.json("parked_fronts", to_json(names)):
            self._sql.run("unpark", to_json(list(fronts.values())))
            for name in fronts.keys() & self._states.keys():
                self._states[name].parked -= 1
            if unread := fronts.keys() - self._states.keys():
                self._sql.run("count_unparked", to_json(list(unread)))

    def flush(self) -> None:
        """Wakes the first parked job of each lane at the noted gates, and writes the gates that changed."""
        if not (self._states or self._to_wake):
            return
        self.load(self._to_wake)
        if waited_at := [name for name in self._to_wake if self._states[name].parked]:
            firsts = self._sql.json("first_parked_of_each_lane", to_json(waited_at))
            self._sql.run("wake_parked", to_json([seq for _, seq in firsts]))
            for name, _ in firsts:
                self._states[name].parked -= 1
        self._save()
        self._windows.flush()
        self._states, self._stored, self._to_wake = {}, {}, set()

    def _save(self) -> None:
        """Writes each gate that changed by the narrowest statement that will do, since binding values is dear."""
        whole: list[Row] = []
        permits: list[Row] = []
        rates: list[Row] = []
        unused = []
        for name, gate in self._states.items():
            if not gate.parked:
                gate.opens_at = None
            row, stored = gate.row(), self._stored.get(name, _UNUSED)
            if row == stored:
                continue
            if row == _UNUSED:
                unused.append(name)
            elif _beside_permits(row) == _ONLY_PERMITS:
                permits.append((name, gate.held))
            elif (
                stored is not _UNUSED and _beside_rate(row) == _beside_rate(stored) and gate.idle_at >= stored[_IDLE_AT]
            ):
                rates.append((name, gate.idle_at, gate.starts, gate.drawn, gate.drawn_at))
            else:
                whole.append((name, *row))
        for statement, rows in ("save_gates", whole), ("save_permits", permits), ("save_rates", rates):
            self._sql.run_rows(statement, rows)
        if unused:
            self._sql.run("delete_gates", to_json(unused))


def _refilled_at(bucket: GateState, lacking: int, interval: float) -> Micros:
    """When the bucket lacks no more than so many tokens. A rounding error must not add a microsecond."""
    if bucket.drawn <= lacking:
        return 0
    return bucket.drawn_at + math.ceil((bucket.drawn - lacking) * interval - 0.001)
