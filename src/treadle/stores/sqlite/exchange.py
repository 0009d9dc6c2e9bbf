"""A lease owner's two calls: the exchange and the heartbeat."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.stores.encoding import to_json
from treadle.stores.sqlite.access import check_access
from treadle.stores.sqlite.claim import Claimer
from treadle.stores.sqlite.settle import settle
from treadle.stores.sqlite.statements import Sql
from treadle.stores.sqlite.transaction import Transaction
from treadle.stores.sqlite.transitions import take_position
from treadle.stores.types import (
    Claim,
    ClaimRequest,
    ExchangeReply,
    HeldJob,
    LeaseOwner,
    Micros,
    Outcome,
    Progress,
)

# Bounds on one exchange.
MAX_PROMOTED = 2000
MAX_LOOKED_AHEAD = 50_000
MAX_GATES_OPENED = 200


class ExchangeSummary(NamedTuple):
    """One read that tells an exchange which of its steps have anything to do."""

    format: int
    oldest_release: str | None
    seal: str | None
    last_number: int | None  # of the owner's last exchange that claimed jobs
    is_declared: bool  # whether the record that the owner's `declared` names is stored
    job_due_at: Micros | None
    gate_opens_at: Micros | None
    limited: bool  # whether there is any LIMITS record
    paused: bool  # whether any queue is paused
    needs_followup: bool

    @classmethod
    def read(cls, sql: Sql, owner: LeaseOwner) -> "ExchangeSummary":
        """Reads the summary for the lease owner."""
        return cls._make(sql.run("summary", owner.id, owner.declared or "")[0])


def exchange(
    tx: Transaction, owner: LeaseOwner, number: int, outcomes: Sequence[Outcome], requests: Sequence[ClaimRequest]
) -> ExchangeReply:
    """Settles outcomes, makes due jobs ready, opens due gates, then claims. A repeated number returns its earlier
    claims.
    """
    overruled = settle(tx, outcomes) if outcomes else {}
    summary = ExchangeSummary.read(tx.sql, owner)
    may_claim = check_access(tx.where, summary.format, summary.oldest_release, summary.seal)
    if promoted := summary.job_due_at is not None and summary.job_due_at <= tx.now:
        _promote(tx)
    if summary.gate_opens_at is not None and summary.gate_opens_at <= tx.now:
        tx.gates.wake_due(MAX_GATES_OPENED)
    tx.lines.flush()
    tx.gates.flush()  # puts the opened gates' woken jobs in the ready index

    if owner.declared and not summary.is_declared:
        may_claim = False

    token = f"{owner.id}:{number}"
    claims: list[Claim] = []
    next_at, needs_followup = None, bool(summary.needs_followup)
    if summary.last_number is not None and number <= summary.last_number:
        claims = [Claim._make(row) for row in tx.sql.run("claimed_before", owner.id, token)]
        if len(claims) < sum(request.limit for request in requests):
            next_at = _next_at(tx, owner)
    elif requests and may_claim:
        claimer = Claimer(tx, owner.id, token, limited=summary.limited, paused=summary.paused)
        filled = [claimer.fill_request(request) for request in requests]
        claimer.park_passed_lanes()
        claims = claimer.claims
        needs_followup |= claimer.found_missing_keys
        if claimer.stopped and not all(filled):
            next_at = tx.now
        elif not all(filled):
            has_gates = summary.limited or summary.gate_opens_at is not None
            next_at = _next_at(tx, owner) if promoted or has_gates else summary.job_due_at
    if claims:
        tx.sql.run("renew", owner.id, number, tx.now, tx.now + owner.lease)
    return ExchangeReply(tx.now, claims, overruled, next_at, needs_followup)


def heartbeat(tx: Transaction, owner: LeaseOwner, progress: Sequence[Progress]) -> list[HeldJob]:
    """Renews the owner's lease, writes progress, and returns the jobs that the owner holds."""
    tx.sql.run("heartbeat", owner.id, tx.now, tx.now + owner.lease, owner.about)
    for each in progress:
        tx.sql.run("write_progress", each.progress, each.id, each.token)
    return [HeldJob._make(row) for row in tx.sql.json("held_jobs", owner.id)]


def _promote(tx: Transaction) -> None:
    """Makes the earliest due jobs ready. If more are due, it looks ahead among those, once for each job, and makes
    the first of each line ready too. So a backlog that falls due together does not delay the jobs behind it.
    """
    due = tx.sql.json("due_jobs", tx.now, MAX_PROMOTED)
    _make_ready(tx, due)
    if len(due) == MAX_PROMOTED and (last := tx.sql.run("last_due_unseen", tx.now, MAX_LOOKED_AHEAD)):
        _make_ready(tx, tx.sql.json("first_of_each_due_line", tx.now, MAX_LOOKED_AHEAD, MAX_PROMOTED))
        tx.sql.run("note_due_seen", *last[0])


def _make_ready(tx: Transaction, due: list[list[Any]]) -> None:
    """Makes due jobs ready as a set. They hold nothing, so there is nothing to release."""
    plain, positioned = [], []
    for seq, lane, state, priority, keys, ordered_gates in due:
        if keys or ordered_gates:
            positioned.append((seq, *take_position(tx, seq, lane, priority, keys, ordered_gates)))
        else:
            plain.append(seq)
        tx.counts.deltas[lane][state] -= 1
        tx.counts.deltas[lane]["ready"] += 1
    tx.sql.run("promote", to_json(plain))
    if positioned:
        tx.sql.run("promote_into_lines", to_json(positioned))


def _next_at(tx: Transaction, owner: LeaseOwner) -> Micros | None:
    tx.gates.flush()
    summary = ExchangeSummary.read(tx.sql, owner)
    return min((at for at in (summary.job_due_at, summary.gate_opens_at) if at is not None), default=None)
