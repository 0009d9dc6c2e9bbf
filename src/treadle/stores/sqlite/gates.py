"""Gates: permits, rates and ordered gates, and waking the jobs that are parked on them.

Waking a gate does not free all of its jobs, as most would only park again. It wakes the first of each lane: that
job goes back to the ready index, with the gate noted in `woken_from`. When a woken job starts or parks elsewhere, and
the gate is not shut, the next of its lane is woken. So a lane that is paused or has no worker holds up only itself.
"""

import json
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from treadle.stores.encoding import to_json
from treadle.stores.sqlite.overrides import Overrides
from treadle.stores.sqlite.statements import Sql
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


@dataclass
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
        *numbers, reservations = vars(self).values()
        return *numbers, to_json(reservations) if reservations else None


class Gates:
    """The gates that one transaction has touched. Each is read once, and written by `flush`."""

    def __init__(self, sql: Sql, now: Micros) -> None:
        self.opened = False
        self.overrides = Overrides(sql)
        self._sql = sql
        self._now = now
        self._states: dict[str, GateState] = {}
        self._stored: dict[str, tuple[Any, ...]] = {}
        self._to_wake: set[str] = set()

    def __getitem__(self, name: str) -> GateState:
        if name not in self._states:
            rows = self._sql.run("load_gate", name)
            self._states[name] = state = GateState(*rows[0][:-1]) if rows else GateState()
            if rows and rows[0][-1]:
                state.reservations = list(map(Reservation._make, json.loads(rows[0][-1])))
            self._stored[name] = state.row()
        return self._states[name]

    def is_shut(self, name: str, rule: LimitRule) -> bool:
        """Whether the rule refuses a start now. A gate that time will open is noted to be woken then."""
        if (until := self.overrides.paused_until(name, rule)) > self._now:
            self.wake_at(name, until)
            return True
        if "kind" in rule or "cost" in rule:  # whether a cost fits depends on the job: see costs.py
            return False
        if rule["period"] is None:
            return self[name].held >= self.overrides.max_of(name, rule)
        if (opens_at := self.fits_at(name, rule, 1)) <= self._now:
            return False
        self.wake_at(name, opens_at)
        return True

    def fits_at(self, name: str, rule: LimitRule, cost: int) -> Micros:
        """When a rate has room for a start of this cost, which may be past."""
        gate, most, period = self[name], self.overrides.max_of(name, rule), rule["period"] or 0
        if rule["burst"] is not None:
            return _refilled_at(gate, rule["burst"] - cost, period / most)
        oldest = self._sql.value("start_time", name, gate.starts - most + cost)
        return 0 if oldest is None else int(oldest) + period

    def wake_at(self, name: str, due: Micros) -> None:
        """Has the gate woken at `due`, unless it is to be woken earlier."""
        gate = self[name]
        if due < (UNTIL_RESUMED if gate.opens_at is None else gate.opens_at):
            gate.opens_at = due

    def take(self, name: str, rule: LimitRule, cost: int) -> None:
        """Counts one start against the gate: a permit, room in a window, or tokens."""
        if "kind" in rule or not cost:
            return
        gate, most = self[name], self.overrides.max_of(name, rule)
        if rule["period"] is None:
            gate.held += 1
        elif rule["burst"] is None:
            gate.starts += cost
            gate.idle_at = max(gate.idle_at, self._now + rule["period"])
            self._sql.run("add_start", name, gate.starts, self._now, cost)
            if "cost" in rule:  # its max may be far more than its starts in a period
                self._sql.run("forget_starts_until", name, self._now - rule["period"])
            elif gate.starts > most:
                self._sql.run("forget_starts", name, gate.starts - most)
        else:
            interval = rule["period"] / most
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

    def give_back(self, name: str) -> None:
        """Returns a permit, and wakes the gate."""
        self[name].held -= 1
        self.wake(name)

    def wake(self, name: str) -> None:
        """Notes the gate for `flush` to wake, so that many releases wake only one job of each lane."""
        self._to_wake.add(name)
        self.opened = True

    def wake_due(self, limit: int) -> None:
        """Wakes up to `limit` gates whose time to open has come."""
        for name in self._sql.column("due_gates", self._now, limit):
            gate = self[name]
            gate.opens_at = None
            if gate.reservations and self._sql.run("wake_reserving_job", gate.reservations[0].seq, name):
                gate.parked -= 1  # that job need not be the first of its lane
            if self._sql.value("ordered_gate_front", name) is None:
                self.wake(name)
            else:  # an ordered gate's front need not be the first of its lane
                self._wake_front(name)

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
        self._wake_front(name)

    def _wake_front(self, name: str) -> None:
        self.opened = True
        if self._sql.run("wake_front", name, name):
            self[name].parked -= 1

    def flush(self) -> None:
        """Wakes the first parked job of each lane at the noted gates, and writes the gates that changed."""
        while self._to_wake:
            name, lane = self._to_wake.pop(), 0
            while self[name].parked and (lane := self._sql.value("next_parked_lane", name, lane)):
                self.wake_first_parked(name, lane)
        for name, gate in self._states.items():
            if not gate.parked:
                gate.opens_at = None
            row = gate.row()
            if row != self._stored[name]:
                self._sql.run("save_gate", name, *row)
        self._states.clear()


def _refilled_at(bucket: GateState, lacking: int, interval: float) -> Micros:
    """When the bucket lacks no more than so many tokens. A rounding error must not add a microsecond."""
    if bucket.drawn <= lacking:
        return 0
    return bucket.drawn_at + math.ceil((bucket.drawn - lacking) * interval - 0.001)
