"""What follows from a job's change of state: `release` on the way out of one, and `admit` on the way into the next."""

import json
from collections.abc import Sequence

from treadle.stores.encoding import to_json
from treadle.stores.sqlite.costs import wake_cost_gates
from treadle.stores.sqlite.gates import gate_names
from treadle.stores.sqlite.lines import Position
from treadle.stores.sqlite.statements import IN_FAIR_LINE, IN_LINE
from treadle.stores.sqlite.transaction import JobRow, Transaction
from treadle.stores.types import FINISHED, MIN_KEEP, NEEDS_KEYS, Micros, OrderedGate, State, job_scope


def ordered_gates_of(column: str | None) -> tuple[OrderedGate, ...]:
    """Decodes a job's stored ordered gates."""
    return tuple(map(OrderedGate._make, json.loads(column))) if column else ()


def json_or_null(items: Sequence[object]) -> str | None:
    """Encodes a job's keys or ordered gates for their column."""
    return to_json(items) if items else None


def move(tx: Transaction, job: JobRow, state: State) -> None:
    """Changes the state of a loaded job, which the caller then saves."""
    release(tx, job)
    admit(tx, job, state)


def release(tx: Transaction, job: JobRow) -> None:
    """Gives up what the job has by being in its state: its holder and permits, or its place at a gate."""
    tx.counts.deltas[job.lane][job.state] -= 1
    if job.permits:
        tx.gates.give_back(gate_names(job.permits))
    job.holder = job.permits = None
    unpark(tx, job)


def unpark(tx: Transaction, job: JobRow) -> None:
    """Takes the job off its gate and out of its lines, and has each gate that woke it wake another job instead.

    The job stops being direct, since every change of its state, lane or keys comes through here.
    """
    if job.parked_on and job.parked_on not in (NEEDS_KEYS, IN_LINE, IN_FAIR_LINE):
        tx.gates[job.parked_on].parked -= 1
    for gate in gate_names(job.woken_from):
        tx.gates.wake(gate)
    if job.parked_on or job.woken_from:
        wake_cost_gates(tx, job.keys, job.parked_on, job.woken_from)
    if job.direct and job.state == "ready":
        tx.counts.recheck_head(job.lane)
    tx.lines.leave(job.lane, job.priority, job.line, job.fair_line)
    job.parked_on = job.woken_from = job.line = job.fair_line = job.direct = None
    job.rank = 0


def take_position(
    tx: Transaction, seq: int, lane: int, priority: int, keys: str | None, ordered_gates: str | None
) -> Position:
    """Decides where a job that becomes ready waits: at an ordered gate that has another job in front, or in line."""
    for gate, _ in ordered_gates_of(ordered_gates):
        if tx.sql.value("ordered_gate_front", gate) not in (seq, None):
            tx.gates[gate].parked += 1
            return Position(gate)
    return tx.lines.join(lane, priority, keys)


def line_up(tx: Transaction, job: JobRow) -> None:
    """Gives a changed job its position, if it is ready and has none. This comes last before the job is saved."""
    if job.state == "ready" and job.parked_on is None and not (job.woken_from or job.line or job.fair_line):
        position = take_position(tx, job.seq, job.lane, job.priority, job.keys, job.ordered_gates)
        job.parked_on, job.line, job.fair_line = position


def admit(tx: Transaction, job: JobRow, state: State) -> None:
    """Puts a released job in its new state."""
    before, job.state = job.state, state
    tx.counts.deltas[job.lane][state] += 1
    if state in FINISHED:
        _finish(tx, job, before)
        return
    tx.signal = True
    if before in FINISHED:
        job.finished_at = job.prune_at = None
        for ordered in ordered_gates_of(job.ordered_gates):
            tx.sql.run("join_ordered_gate", ordered.gate, tx.reserve(1), job.seq)


def _finish(tx: Transaction, job: JobRow, before: State) -> None:
    job.finished_at, job.expires_at = tx.now, None
    delta = tx.counts.deltas[job.lane]
    if job.state == "failed":
        delta["failures"] += 1
    elif job.state == "completed":
        delta["completions"] += 1
        if before == "running" and job.started_at is not None:
            delta["run_time"] += tx.now - job.started_at
    if job.dedupe is not None:
        tx.sql.run("free_key" if job.state == "cancelled" else "free_key_at_finish", job.dedupe, job.seq)
    for ordered in ordered_gates_of(job.ordered_gates):
        if job.state != "failed" or ordered.skip_failed:
            tx.gates.leave_ordered_gate(ordered.gate, job.seq)
    if job.has_followup:
        flag_followup(tx, job)
    set_prune_time(tx, job)


def flag_followup(tx: Transaction, job: JobRow) -> None:
    """Notes that the job needs follow-up, unless it does already."""
    if job.followup_since is None:
        job.followup_since = tx.now


def set_prune_time(tx: Transaction, job: JobRow) -> None:
    """Sets when the job may be pruned, which is never if it is unfinished."""
    if job.finished_at is None:
        job.prune_at = None
        return
    key_until = None if job.dedupe is None else tx.sql.value("key_until", job.dedupe, job.seq)
    job.prune_at = prune_time(job.finished_at, getattr(job, f"keep_{job.state}"), key_until)


def prune_time(finished_at: Micros, keep: Micros | None, key_until: Micros | None) -> Micros | None:
    """When a finished job may be pruned. That covers a key it holds, so pruning never has to pass it over."""
    return None if keep is None else max(finished_at + max(keep, MIN_KEEP), key_until or 0)


def delete(tx: Transaction, job: JobRow) -> None:
    """Releases all that the job holds, and deletes it."""
    release(tx, job)
    if job.dedupe is not None:
        tx.sql.run("free_key", job.dedupe, job.seq)
    for ordered in ordered_gates_of(job.ordered_gates):
        tx.gates.leave_ordered_gate(ordered.gate, job.seq)
    erase(tx, [job.seq], [job.id])


def erase(tx: Transaction, seqs: Sequence[int], ids: Sequence[str]) -> None:
    """Deletes the rows of jobs that hold nothing and are no longer counted."""
    if seqs:
        tx.reserve(0)  # records the last seq, which may be that of one of these
    tx.sql.run("delete_jobs", to_json(seqs))
    tx.sql.run("delete_payloads", to_json(seqs))
    tx.sql.run("delete_scopes", to_json([job_scope(id) for id in ids]))
