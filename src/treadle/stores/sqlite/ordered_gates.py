"""Replacing a job's ordered gates. A job has one place in all that it joins, so no two jobs wait for each other."""

from collections.abc import Sequence

from treadle.stores.sqlite.transaction import JobRow, Transaction
from treadle.stores.sqlite.transitions import json_or_null, unpark
from treadle.stores.types import FINISHED, STARTED_PLACES, OrderedGate


def patch_ordered_gates(tx: Transaction, job: JobRow, gates: Sequence[OrderedGate]) -> None:
    """Gives a loaded job these ordered gates, as `Fields.ordered_gates` describes."""
    unpark(tx, job)
    job.ordered_gates = json_or_null(gates)
    places: dict[str, int] = {row[0]: row[1] for row in tx.sql.run("places", job.seq)}
    wanted = {gate for gate, skip in gates if job.state not in FINISHED or (job.state == "failed" and not skip)}
    joined = wanted - places.keys()
    for gate in joined:
        if front := tx.sql.value("started_front", gate):
            tx.sql.run("move_places", STARTED_PLACES + tx.reserve(1), front)
    place = max(places.values(), default=job.seq)
    if joined and (job.state == "running" or place <= 0):
        place, joined = STARTED_PLACES + tx.reserve(1) if job.state == "running" else job.seq, wanted
    for gate in places.keys() - (wanted - joined):
        tx.gates.leave_ordered_gate(gate, job.seq)
    for gate in joined:
        tx.sql.run("join_ordered_gate", gate, place, job.seq)
