"""Gates with costs, and the reservations that keep cheap jobs from starving a costly one.

A gate has a list of reservations. The first is in force, and the others wait their turn, one for each queue. Until the
job of the first has been looked at again, an earlier job of its queue may take its place. Every job tries its gates in
the same order, and keeps only reservations of earlier gates while it waits at one, so no two jobs wait for each other.
"""

import json
import re
from collections.abc import Mapping

from treadle.stores.sqlite.gates import Reservation
from treadle.stores.sqlite.transaction import Transaction
from treadle.stores.types import COST_PREFIX, RESERVATION_GRACE, LimitRule, Micros

_DIGITS = re.compile(r"[0-9]{1,18}")


def costs_of(tx: Transaction, gates: Mapping[str, LimitRule], keys: str | None) -> dict[str, int] | None:
    """A job's cost at each gate that has costs, in the order to try them. None if one is missing or could never fit."""
    costs, key_for = {}, dict(json.loads(keys or "[]"))
    for _, gate in sorted((not rule["keyed"], gate) for gate, rule in gates.items() if "cost" in rule):
        rule = gates[gate]
        cost = key_for.get(COST_PREFIX + rule["name"], "")
        if not _DIGITS.fullmatch(cost) or int(cost) > (rule["burst"] or tx.gates.overrides.max_of(gate, rule)):
            return None
        costs[gate] = int(cost)
    return costs


def wake_cost_gates(tx: Transaction, keys: str | None, parked_on: str | None, woken_from: str | None) -> None:
    """Wakes the gates that a job which is leaving may have reserved, so that others find the reservation over."""
    key_for = dict(json.loads(keys)) if keys and COST_PREFIX in keys else {}
    rules = [name.removeprefix(COST_PREFIX) for name in key_for if name.startswith(COST_PREFIX)]
    gates = [f"{rule}#{key_for[rule]}" if rule in key_for else rule for rule in rules]
    if woken_from or parked_on in gates:
        for gate in gates:
            tx.gates.wake(gate)


class CostCheck:
    """Tries one job at its gates with costs."""

    def __init__(self, tx: Transaction, seq: int, queue: str) -> None:
        self._tx = tx
        self._seq = seq
        self._queue = queue

    def shut_gate(self, gates: Mapping[str, LimitRule], costs: Mapping[str, int], shut: str | None) -> str | None:
        """The gate where the job must park, or None if it starts. `shut` is any other gate that has refused it."""
        due, passed = None, []
        for gate, cost in costs.items() if shut is None else ():
            if (due := self._refusal(gate, gates[gate], cost)) is not None:
                shut = gate
                self._tx.gates.wake_at(gate, due)
                break
            passed.append(gate)
        for gate in costs:
            listed = self._tx.gates[gate].reservations
            is_first = bool(listed) and listed[0].seq == self._seq
            if due is not None and gate == shut:
                continue
            if due is not None and is_first and gate in passed:
                listed[0] = Reservation(self._seq, self._queue, due + RESERVATION_GRACE, shut)
                continue
            listed[1:] = [each for each in listed[1:] if each.seq != self._seq]
            if is_first or (listed and shut is None):
                self._end_first(gate)
        return shut

    def _refusal(self, gate: str, rule: LimitRule, cost: int) -> Micros | None:
        """When to look again at a gate that refuses the job, which then has a reservation or waits for one."""
        listed = self._tx.gates[gate].reservations
        while listed and listed[0].seq != self._seq and self._is_over(gate, listed[0]):
            self._end_first(gate)
        if listed and listed[0].seq != self._seq and not self._may_replace(listed[0]):
            self._wait_for_turn(listed)
            return listed[0].until
        if (due := self._tx.gates.fits_at(gate, rule, cost)) <= self._tx.now:
            return None
        others = [each for each in listed[1:] if each.seq != self._seq]
        listed[:] = [Reservation(self._seq, self._queue, due + RESERVATION_GRACE, gate), *others]
        return due

    def _is_over(self, gate: str, first: Reservation) -> bool:
        return first.until <= self._tx.now or not self._tx.sql.value("still_waits", first.seq, gate, first.waits_at)

    def _may_replace(self, other: Reservation) -> bool:
        is_open = other.waits_at is None and other.queue == self._queue
        return is_open and not self._tx.sql.value("comes_before", other.seq, self._seq)

    def _wait_for_turn(self, listed: list[Reservation]) -> None:
        own = Reservation(self._seq, self._queue, 0, None)
        for at, other in enumerate(listed):
            if other.waits_at is None and other.queue == self._queue:
                if at and self._may_replace(other):
                    listed[at] = own
                return
        listed.append(own)

    def _end_first(self, gate: str) -> None:
        gates, now = self._tx.gates, self._tx.now
        listed = gates[gate].reservations
        del listed[0]
        if listed:
            listed[0] = listed[0]._replace(until=now + RESERVATION_GRACE)
        gates.wake_at(gate, now)
        gates.opened = True
