"""Writes the pauses of gates, and deletes those that have ended."""

from collections.abc import Mapping

from treadle.limits.stored_limits import numbers_in
from treadle.stores.protocol import Store
from treadle.stores.records import all_records
from treadle.stores.types import GATE_PAUSES, Change, Micros, Put


def pause_gates(store: Store, ends: Mapping[str, Micros]) -> None:
    """Shuts each gate until its time. A gate that is paused until later stays so."""
    while ends:
        stored = dict(zip(ends, store.lookup([(GATE_PAUSES, gate) for gate in ends]), strict=True))
        earlier = numbers_in(stored)
        puts = [
            Put(GATE_PAUSES, gate, str(end), stored[gate]) for gate, end in ends.items() if end > earlier.get(gate, 0)
        ]
        if not puts or store.apply(Change(puts=puts)) is not None:
            return


def delete_ended_pauses(store: Store) -> None:
    """Deletes the pauses that are over. If one is renewed meanwhile, they are left for the next call."""
    if stored := all_records(store, GATE_PAUSES):
        now, ends = store.now(), numbers_in(stored)
        if puts := [Put(GATE_PAUSES, gate, None, text) for gate, text in stored.items() if ends.get(gate, 0) <= now]:
            store.apply(Change(puts=puts))
