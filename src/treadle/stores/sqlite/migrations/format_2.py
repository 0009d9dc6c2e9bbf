"""Format 2: plain names for columns and tables, stable names for limit rules, lines, direct jobs, and the seal.

The new names are also what stops release 0.1.0 on the connections that it has open. Each of its writes either checks
the format, or uses a name that has gone. For a write of records alone, that name is `signal`.
"""

import json
from collections.abc import Callable, Iterator, Sequence

from treadle.stores.encoding import to_json
from treadle.stores.rule_renames import OLD_ORDERED_GATES, SCOPES, RuleRenames
from treadle.stores.sqlite.statements import Row, Sql, render
from treadle.stores.types import Micros

_BATCH = 1000  # rows in memory at once

_ALTERATIONS = (
    "DROP INDEX ns_marked",
    "ALTER TABLE ns_jobs RENAME COLUMN marked_at TO followup_since",
    "ALTER TABLE ns_jobs RENAME COLUMN watched TO has_followup",
    "ALTER TABLE ns_jobs RENAME COLUMN scouting TO woken_from",
    "ALTER TABLE ns_jobs RENAME COLUMN lines TO ordered_gates",
    "ALTER TABLE ns_lines RENAME TO ns_ordered",
    "ALTER TABLE ns_pulses RENAME TO ns_buckets",
    "ALTER TABLE ns_holders RENAME TO ns_owners",
    "ALTER TABLE ns_meta RENAME COLUMN signal TO wakeups",
    "ALTER TABLE ns_meta ADD COLUMN oldest_release TEXT",
    "ALTER TABLE ns_meta ADD COLUMN seal TEXT",
    "CREATE INDEX ns_followups ON ns_jobs (followup_since) WHERE followup_since IS NOT NULL",
    "ALTER TABLE ns_gates ADD COLUMN reservations TEXT",
    "ALTER TABLE ns_gates ADD COLUMN check_at INTEGER NOT NULL DEFAULT 0",
    "DROP INDEX ns_idle",
    "CREATE INDEX ns_idle ON ns_gates (check_at) WHERE held = 0 AND parked = 0",
    "ALTER TABLE ns_starts ADD COLUMN cost INTEGER NOT NULL DEFAULT 1",
    # Lines and ranks. The jobs that are ready already stay out of lines.
    "ALTER TABLE ns_jobs ADD COLUMN rank INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE ns_jobs ADD COLUMN line TEXT",
    "ALTER TABLE ns_jobs ADD COLUMN fair_line TEXT",
    "ALTER TABLE ns_meta ADD COLUMN seen_run_at INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE ns_meta ADD COLUMN seen_seq INTEGER NOT NULL DEFAULT 0",
    # Direct jobs. None of those that are stored already is one.
    "ALTER TABLE ns_jobs ADD COLUMN direct INTEGER",
    "ALTER TABLE ns_lanes ADD COLUMN head INTEGER",
    "CREATE INDEX ns_direct ON ns_jobs (lane) WHERE direct IS NOT NULL",
    "CREATE INDEX ns_busy ON ns_lanes (id) WHERE head IS NOT NULL",
    "ALTER TABLE ns_jobs ADD COLUMN holder_end TEXT",
    "ALTER TABLE ns_jobs ADD COLUMN room BLOB",
    "UPDATE ns_jobs SET holder_end = substr(holder, -3) WHERE holder IS NOT NULL",
    "DROP INDEX ns_held",
    "CREATE INDEX ns_held ON ns_jobs (holder_end) WHERE holder IS NOT NULL",
    "DROP INDEX ns_ready",
    "DROP INDEX ns_parked",
    "DROP INDEX ns_listed",
    """CREATE INDEX ns_ready ON ns_jobs (lane, priority, rank, seq)
    WHERE direct IS NULL AND state = 'ready' AND parked_on IS NULL""",
    """CREATE INDEX ns_parked ON ns_jobs (parked_on, lane, priority, rank, seq)
    WHERE parked_on != 'in line' AND parked_on != 'in fair line'""",
    "CREATE INDEX ns_lined ON ns_jobs (line, lane, priority, seq) WHERE line IS NOT NULL",
    "CREATE INDEX ns_fair ON ns_jobs (fair_line, lane, priority, seq) WHERE fair_line IS NOT NULL",
    "CREATE INDEX ns_listed ON ns_jobs (lane, state) WHERE direct IS NULL AND state != 'running'",
    """CREATE TABLE ns_ranks (name TEXT PRIMARY KEY, rank INTEGER NOT NULL, forget_at INTEGER, check_at INTEGER)
    WITHOUT ROWID""",
    "CREATE INDEX ns_forgettable ON ns_ranks (check_at) WHERE check_at IS NOT NULL",
)

# Each table that is keyed by a gate's name, with that column.
_GATE_COLUMNS = {"ns_gates": "name", "ns_starts": "gate", "ns_ordered": "gate"}

_NOTE_OLD_ORDERED_GATES = """
    INSERT INTO ns_records SELECT DISTINCT ?, task, 'true' FROM ns_lanes
    WHERE id IN (SELECT lane FROM ns_jobs WHERE ordered_gates GLOB '*"Ordered:*:[0-9]*')
"""


def count_old_workers(sql: Sql, now: Micros) -> int:
    """How many workers have a lease in a format-1 store. One that left gave itself a lease of 0."""
    live = "SELECT count(*) FROM ns_holders WHERE about IS NOT NULL AND expires_at > max(seen_at, ?)"
    return int(sql.execute(render(live, sql.namespace), (now,))[0][0])


def upgrade(sql: Sql) -> None:
    """Takes a namespace from format 1 to format 2."""
    # A rename follows through into the user's views and triggers. Without this pragma, any one of them that does not
    # compile on this connection would stop it.
    sql.execute("PRAGMA writable_schema = ON", ())
    for statement in _ALTERATIONS:
        sql.execute(render(statement, sql.namespace), ())
    sql.execute("PRAGMA writable_schema = OFF", ())

    renames = _rename_in_records(sql)
    if renames.keyed or renames.unkeyed:
        _rename_in_jobs(sql, renames)
        for table, column in _GATE_COLUMNS.items():
            _rename_gates(sql, renames, table, column)
    sql.execute(render(_NOTE_OLD_ORDERED_GATES, sql.namespace), (OLD_ORDERED_GATES,))


def _rename_in_records(sql: Sql) -> RuleRenames:
    select = render("SELECT name, value FROM ns_records WHERE scope = ?", sql.namespace)
    update = render("UPDATE ns_records SET value = ? WHERE scope = ? AND name = ?", sql.namespace)
    renames = RuleRenames({(scope, name): value for scope in SCOPES for name, value in sql.execute(select, (scope,))})
    for key, value in renames.rewritten_records().items():
        sql.execute(update, (value, *key))
    return renames


def _rename_in_jobs(sql: Sql, renames: RuleRenames) -> None:
    select = """
        SELECT seq, parked_on, woken_from, permits, keys, ordered_gates FROM ns_jobs
        WHERE seq > ? AND coalesce(parked_on, woken_from, permits, keys, ordered_gates) IS NOT NULL ORDER BY seq LIMIT ?
    """
    update = render(
        "UPDATE ns_jobs SET parked_on = ?, woken_from = ?, permits = ?, keys = ?, ordered_gates = ? WHERE seq = ?",
        sql.namespace,
    )
    for seq, *old in _in_batches(sql, select, 0):
        *gate_lists, keys, ordered_gates = old
        new = [names and "\n".join(map(renames.gate, names.split("\n"))) for names in gate_lists]
        new.append(_rename_pairs(keys, lambda rule: renames.keyed.get(rule, rule)))
        new.append(_rename_pairs(ordered_gates, renames.gate))
        if new != old:
            sql.execute(update, (*new, seq))


def _rename_pairs(column: str | None, rename: Callable[[str], str]) -> str | None:
    return column and to_json([(rename(name), value) for name, value in json.loads(column)])


def _rename_gates(sql: Sql, renames: RuleRenames, table: str, column: str) -> None:
    """Renames the gates of one table. The scan may meet a gate again under its new name, which it then keeps."""
    select = f"SELECT DISTINCT {column} FROM {table} WHERE {column} > ? ORDER BY {column} LIMIT ?"
    update = render(f"UPDATE {table} SET {column} = ? WHERE {column} = ?", sql.namespace)
    for (old,) in _in_batches(sql, select, ""):
        if (new := renames.gate(old)) != old:
            sql.execute(update, (new, old))


def _in_batches(sql: Sql, select: str, after: object) -> Iterator[Row]:
    """The rows of a query that takes the last value of its first column, and a limit."""
    select = render(select, sql.namespace)
    rows: Sequence[Row]
    while rows := sql.execute(select, (after, _BATCH)):
        yield from rows
        after = rows[-1][0]
