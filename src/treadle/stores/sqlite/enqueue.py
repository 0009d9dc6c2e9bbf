"""Storing new jobs."""

import sqlite3
from collections.abc import Callable, Sequence
from itertools import groupby
from operator import attrgetter

from treadle.model.errors import JobIdTaken, JobNotFound, QueueFull
from treadle.stores.encoding import to_json
from treadle.stores.sqlite.gates import EXPIRED
from treadle.stores.sqlite.lines import Position
from treadle.stores.sqlite.statements import Sql
from treadle.stores.sqlite.transaction import MAX_INLINE_CHARS, JobRow, Transaction
from treadle.stores.sqlite.transitions import json_or_null, line_up, move, ordered_gates_of, take_position, unpark
from treadle.stores.types import Dedupe, Enqueued, JobTemplate, Micros, NewJob, State, to_enqueued

SET_SIZE = 2000  # jobs in one statement, which bounds its JSON parameter
_ROOM = 76  # bytes that a start and a small result add to a row

# `_store_set` handles these fields as well as those of a plain template. Each is here with its default.
_ALSO_IN_SETS = {
    name: JobTemplate._field_defaults[name] for name in ("delay", "at", "expires", "max_size", "has_followup", "keys")
}


def enqueue(tx: Transaction, jobs: Sequence[NewJob]) -> list[Enqueued]:
    """Stores the jobs, as sets where it can. If it raises, the caller must roll back."""
    if not jobs:
        return []
    tx.signal = True
    first = tx.reserve(len(jobs))
    results: list[Enqueued] = []
    absorbed: dict[str, str] = {}
    for template, group in groupby(jobs, attrgetter("template")):
        run = list(group)
        for start in range(0, len(run), SET_SIZE):
            batch = run[start : start + SET_SIZE]
            if args := _as_set(template, batch):
                results += _store_set(tx, template, args, first + len(results))
            else:
                for job in batch:
                    results.append(_store_one(tx, job, first + len(results), absorbed))
    return results


def can_append(jobs: Sequence[NewJob]) -> bool:
    """Whether the batch is one small, plain job, which `append` can store."""
    return len(jobs) == 1 and jobs[0].template.is_plain and len(jobs[0].args) <= MAX_INLINE_CHARS


def append(job: NewJob, clock: Callable[[], Micros], connection: sqlite3.Connection, sql: Sql) -> bool:
    """Stores one plain job, which is the common enqueue, in the fewest statements and pages.

    The new seq raises the counter that subscriptions read. False means that nothing was written: use `enqueue`.
    """
    id, args, template, _ = job
    now, lane = clock(), (template.queue, template.task)
    direct = None if template.priority else 1
    values = id, args, now, now, template.priority, direct, template.spec, *template.keep, *lane
    stored = connection.execute(sql.text["append_job"], values).rowcount
    if stored and not connection.execute(sql.text["count_appended"], (*lane, direct)).rowcount:
        connection.execute(sql.text["count_appended_head"], lane)
    return bool(stored)


def _as_set(template: JobTemplate, jobs: Sequence[NewJob]) -> dict[str, str] | None:
    """The arguments by id, if one statement can store these jobs."""
    if not (template.is_plain or template._replace(**_ALSO_IN_SETS).is_plain):
        return None
    args = {job.id: job.args for job in jobs}
    return args if len(args) == len(jobs) and max(map(len, args.values())) <= MAX_INLINE_CHARS else None


def _store_set(tx: Transaction, template: JobTemplate, args: dict[str, str], seq: int) -> list[Enqueued]:
    stored = tx.sql.changes("insert_jobs", seq, *_template_columns(tx, template, seq), to_json(args))
    taken = {} if stored == len(args) else _taken_ids(tx, template, list(args), seq)
    _count(tx, template, seq, stored)
    return [to_enqueued((id, id not in taken)) for id in args]


def _store_one(tx: Transaction, job: NewJob, seq: int, absorbed: dict[str, str]) -> Enqueued:
    template = job.template
    if _taken_ids(tx, template, [job.id], seq):
        return Enqueued(job.id, False)
    if template.dedupe and (holder := _absorb(tx, job, template.dedupe, seq)):
        absorbed[job.id] = holder
        return Enqueued(holder, False)
    absorbed.pop(job.id, None)
    if template.needs:
        needs = to_json([absorbed.get(id, id) for id in template.needs])
        for missing in tx.sql.column("missing_job", needs):
            raise JobNotFound.of(missing)
        tx.sql.run("put_needs", seq, needs)
    tx.sql.run("insert_job", seq, job.id, tx.place_args(seq, job.args), *_template_columns(tx, template, seq))
    if template.dedupe:
        frees = template.dedupe.frees
        event, until = (frees, None) if isinstance(frees, str) else (None, tx.now + frees)
        tx.sql.run("take_key", template.dedupe.key, seq, event, until)
    for ordered in template.ordered_gates:
        tx.sql.run("join_ordered_gate", ordered.gate, seq, seq)
    _count(tx, template, seq, 1)
    return Enqueued(job.id, True)


def _taken_ids(tx: Transaction, template: JobTemplate, ids: list[str], seq: int) -> dict[str, str]:
    """Returns the task of each job from before `seq` that has one of these ids. Another task raises JobIdTaken."""
    tasks: dict[str, str] = tx.sql.json("older_jobs", to_json(ids), seq)
    for id, task in tasks.items():
        if task != template.task:
            raise JobIdTaken.of(id, task)
    return tasks


def _absorb(tx: Transaction, new: NewJob, dedupe: Dedupe, seq: int) -> str | None:
    """The id of the job that holds the key and absorbs the new one, if any does."""
    for id, frees in tx.sql.run("key_holder", dedupe.key, tx.now):
        holder, is_timed = tx.load(id), frees is None
        if holder is None or (holder.id == new.template.parent and holder.state == "running"):
            return None
        if holder.expires_at is not None and holder.expires_at <= tx.now:
            return None
        if holder.request and not (is_timed and holder.request == "fail"):
            return None
        if dedupe.replace and _is_in_another_queue_and_order(tx, holder, new.template):
            return None
        if holder.started_at is None:
            is_extended = _extend_expiry(tx, holder, new.template)
            if not is_timed and (dedupe.replace or _run_at(tx, new.template) < holder.run_at):
                _merge(tx, holder, new, dedupe, seq)
            elif is_extended:
                tx.save(holder)
        return holder.id
    return None


def _is_in_another_queue_and_order(tx: Transaction, holder: JobRow, template: JobTemplate) -> bool:
    if ordered_gates_of(holder.ordered_gates) == template.ordered_gates:
        return False
    return bool(holder.lane != tx.sql.value("find_lane", template.queue, template.task))


def _extend_expiry(tx: Transaction, holder: JobRow, template: JobTemplate) -> bool:
    """Keeps the holder from expiring before the new job would have. Returns whether that changed the holder."""
    expires_at = _expires_at(tx, template)
    if holder.expires_at is None or (expires_at is not None and expires_at <= holder.expires_at):
        return False
    holder.expires_at = expires_at
    if holder.parked_on == EXPIRED:  # the clock has gone back since it was parked
        unpark(tx, holder)
    return True


def _merge(tx: Transaction, holder: JobRow, new: NewJob, dedupe: Dedupe, seq: int) -> None:
    """Gives the holder the new job's `run_at`, and with `replace` its arguments and all that is made from them."""
    template = new.template
    run_at = _run_at(tx, template)
    payloads = {}
    if dedupe.replace:
        if dedupe.max_wait is not None:
            run_at = min(run_at, holder.enqueued_at + dedupe.max_wait)
        payloads["args"] = tx.replace_args(holder.seq, new.args)
        _replace_ordered_gates(tx, holder, template, seq)
    keys = json_or_null(template.keys) if dedupe.replace else holder.keys
    if keys != holder.keys:
        unpark(tx, holder)
    holder.run_at, holder.keys = run_at, keys
    state: State = "ready" if run_at <= tx.now else "scheduled"
    if holder.state in ("ready", "scheduled") and holder.state != state:
        move(tx, holder, state)
    line_up(tx, holder)
    tx.save(holder, **payloads)


def _replace_ordered_gates(tx: Transaction, holder: JobRow, template: JobTemplate, place: int) -> None:
    old = ordered_gates_of(holder.ordered_gates)
    if old == template.ordered_gates:
        return
    unpark(tx, holder)
    for ordered in old:
        tx.gates.leave_ordered_gate(ordered.gate, holder.seq)
    for ordered in template.ordered_gates:
        tx.sql.run("join_ordered_gate", ordered.gate, place, holder.seq)
    holder.ordered_gates = json_or_null(template.ordered_gates)


def _count(tx: Transaction, template: JobTemplate, first_seq: int, stored: int) -> None:
    """Adds stored jobs to their lane's counts, and raises QueueFull if they take the queue past `max_size`."""
    lane, state = tx.lane(template.queue, template.task), _state(tx, template)
    tx.counts.deltas[lane][state] += stored
    if stored and _is_direct(template, state):
        tx.counts.add_direct(lane, first_seq)
    if stored and template.max_size is not None:
        tx.counts.flush()
        if tx.sql.value("queue_size", template.queue) > template.max_size:
            raise QueueFull.of(template.queue, template.max_size)


def _run_at(tx: Transaction, template: JobTemplate) -> Micros:
    return tx.now + template.delay if template.at is None else template.at


def _expires_at(tx: Transaction, template: JobTemplate) -> Micros | None:
    return None if template.expires is None else _run_at(tx, template) + template.expires


def _state(tx: Transaction, template: JobTemplate) -> State:
    if template.needs:
        return "waiting"
    return "ready" if _run_at(tx, template) <= tx.now else "scheduled"


def _is_direct(template: JobTemplate, state: State) -> bool:
    return state == "ready" and not (template.priority or template.keys or template.ordered_gates)


def _template_columns(tx: Transaction, template: JobTemplate, seq: int) -> tuple[object, ...]:
    lane, state, run_at = tx.lane(template.queue, template.task), _state(tx, template), _run_at(tx, template)
    keys, ordered_gates = json_or_null(template.keys), json_or_null(template.ordered_gates)
    position = take_position(tx, seq, lane, template.priority, keys, ordered_gates) if state == "ready" else Position()
    return (
        lane,
        state,
        template.priority,
        tx.now,
        run_at,
        _expires_at(tx, template),
        tx.now if template.needs else None,
        int(template.has_followup),
        *template.keep,
        template.dedupe.key if template.dedupe else None,
        keys,
        ordered_gates,
        template.spec,
        *position,
        *((1, _ROOM) if _is_direct(template, state) else (None, 0)),
    )
