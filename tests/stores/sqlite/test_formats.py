"""What is particular to SQLite in an upgrade and a seal: a file that is shared with the user, and the fast paths."""

import json
import re
import sqlite3
from contextlib import closing

import pytest
from migrations.samples.make import HERE, NAMESPACE
from migrations.samples.workload import MADE_AT

from treadle import App, IncompatibleStore, StoreSealed
from treadle.stores.sqlite import SqliteStore, portable
from treadle.stores.sqlite.migrations import format_2
from treadle.stores.types import SECOND, Change, Contents, Lane, Put, Seal, Totals
from treadle.testing.conformance.driver import WORKER, Driver, new, numbered, rule
from treadle.testing.conformance.portable import dump

SAMPLE = (HERE / "sqlite-1.sql").read_text("utf-8")
SAMPLE_JOBS = 13


@pytest.fixture
def path(tmp_path):
    return tmp_path / "jobs.db"


@pytest.fixture
def user(path):
    """The user's own connection to the file."""
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = OFF")
        yield connection


@pytest.fixture
def old(user):
    """The same, once the file has the namespace `shop` in format 1."""
    user.executescript(SAMPLE.replace(NAMESPACE, "shop"))
    return user


@pytest.fixture
def store(path):
    with closing(SqliteStore.file(path, "shop")) as store:
        yield store


def definitions(connection):
    """The words of each table and index. A rename leaves quotes, and a comment leaves spaces."""
    rows = connection.execute("SELECT name, coalesce(sql, '') FROM sqlite_master")
    return {name: re.findall(r'\w+|[^\s"]', sql) for name, sql in rows}


def column(connection, query):
    return [value for (value,) in connection.execute(query)]


def test_the_migrations_add_up_to_the_schema(old, store):
    store.migrate()
    installed = SqliteStore.memory("shop")  # collecting a store closes its connection
    fresh = installed.client
    assert definitions(old) == definitions(fresh)
    meta = "SELECT treadle_format, oldest_release, seal FROM shop_meta"
    assert old.execute(meta).fetchall() == fresh.execute(meta).fetchall()


def test_a_rule_is_renamed_in_every_column(old, store, monkeypatch):
    monkeypatch.setattr(format_2, "_BATCH", 2)
    limit = {"kind": "Rate", "name": "Rate:queue:q:0", "per": ["to"], "max": 1, "period": SECOND, "burst": None}
    old.execute("INSERT INTO shop_records VALUES ('queues', 'q', ?)", [json.dumps({"limits": [limit]})])
    for key in "abcde":
        old.execute("INSERT INTO shop_gates VALUES (?, 0, 0, NULL, ?, 3, 0, 0)", [f"Rate:queue:q:0#{key}", 2**62])
        old.executemany(
            "INSERT INTO shop_starts VALUES (?, ?, ?)", [(f"Rate:queue:q:0#{key}", n, n) for n in (1, 2, 3)]
        )
    woken_from = "Concurrency:task:limited:0\nRate:queue:q:0#a"
    old.execute("UPDATE shop_jobs SET keys = ?, scouting = ?", ['[["Rate:queue:q:0","é"],["gone","b"]]', woken_from])
    store.migrate()
    rate = "Rate/1000000[to]:queue:q:"
    assert not re.findall(r"(?:Concurrency|Rate|Ordered):\w+:\w+:0", "".join(old.iterdump()))
    assert set(column(old, "SELECT woken_from FROM shop_jobs")) == {f"Concurrency:task:limited:\n{rate}#a"}
    assert {whole.job.keys for whole in store.dump_jobs(0, 100)} == {((rate, "é"), ("gone", "b"))}
    assert [each[:2] for each in store.dump_rates("", 100)] == [(f"{rate}#{key}", [1, 2, 3]) for key in "abcde"]
    assert store.gates(["Concurrency:task:limited:", "Ordered:task:ordered:"]) == [
        ("Concurrency:task:limited:", 1, 1, None),
        ("Ordered:task:ordered:", 0, 1, "front"),
    ]


def test_an_upgrade_harms_nothing_else_in_the_file(old, store):
    old.create_function("shout", 1, str.upper)
    old.executescript(SAMPLE.replace(NAMESPACE, "shop_b"))
    old.executescript("""
        CREATE TABLE orders (lines TEXT CHECK (shout(lines) != ''), watched, job REFERENCES shop_jobs (id));
        INSERT INTO orders VALUES ('a', 1, 'ready');
        CREATE VIEW loud AS SELECT shout(lines) FROM orders;
        CREATE VIEW broken AS SELECT * FROM dropped;
        CREATE TRIGGER also_broken AFTER DELETE ON orders BEGIN DELETE FROM dropped; END;
    """)
    others = "SELECT * FROM sqlite_master WHERE tbl_name GLOB 'shop_b_*'"
    others += " OR tbl_name NOT GLOB 'shop_*'"

    def the_rest():
        tables = [name for kind, name, *_ in old.execute(others) if kind == "table"]
        return old.execute(others).fetchall(), [old.execute(f"SELECT * FROM {name}").fetchall() for name in tables]

    before = the_rest()
    store.migrate()
    assert the_rest() == before
    assert column(old, "SELECT treadle_format FROM shop_meta UNION ALL SELECT treadle_format FROM shop_b_meta") == [
        2,
        1,
    ]
    assert (column(old, "SELECT * FROM loud"), column(old, "PRAGMA integrity_check")) == (["A"], ["ok"])


def test_the_users_views_and_triggers_follow_the_new_names(old, store):
    old.executescript("""
        CREATE TABLE audit (id, followed);
        CREATE VIEW broken AS SELECT * FROM dropped;
        CREATE VIEW queued AS SELECT id FROM shop_jobs JOIN shop_lines USING (seq) WHERE lines NOT NULL ORDER BY place;
        CREATE TRIGGER audited AFTER INSERT ON shop_jobs BEGIN INSERT INTO audit VALUES (new.id, new.watched); END;
    """)
    store.enqueue([new("a", has_followup=True)])
    assert column(old, "SELECT * FROM queued") == ["front", "behind"]
    assert old.execute("SELECT * FROM audit").fetchall() == [("a", 1)]


@pytest.mark.parametrize("name", ["shop_owners", "SHOP_FOLLOWUPS"])
def test_an_upgrade_that_needs_the_name_of_a_users_table_changes_nothing(old, store, name):
    old.execute(f"CREATE TABLE {name} (x)")
    before = list(old.iterdump())
    with pytest.raises(IncompatibleStore, match=f"unchanged.*{name.lower()}.*Rename"):
        store.stats()
    assert list(old.iterdump()) == before
    old.execute(f"ALTER TABLE {name} RENAME TO mine")
    assert len(store.dump_jobs(0, 100)) == SAMPLE_JOBS


def test_migrate_lends_its_permission_to_no_later_call(old, path):
    old.execute("UPDATE shop_holders SET expires_at = expires_at + 1")
    with closing(SqliteStore.file(path, "shop", migrate=False)) as store:
        store.clock = lambda: MADE_AT
        with pytest.raises(IncompatibleStore, match="1 live"):
            store.migrate()
        store.clock = lambda: MADE_AT + 1
        with pytest.raises(IncompatibleStore, match=r"has format 1.*treadle migrate"):
            store.stats()
        store.migrate()
        assert len(store.dump_jobs(0, 100)) == SAMPLE_JOBS


def ping() -> None: ...


@pytest.mark.parametrize("begin", ["BEGIN", "BEGIN IMMEDIATE"])
def test_a_users_transaction_never_upgrades(old, store, begin):
    task = App(store).task(ping)
    before = list(old.iterdump())
    old.execute(begin)
    with pytest.raises(IncompatibleStore, match=r"has format 1.*treadle migrate"):
        task.using(tx=old).enqueue()
    old.execute("COMMIT")
    assert list(old.iterdump()) == before


def in_a_transaction(jobs, user):
    user.execute("BEGIN")
    try:
        App(jobs.store).task(ping).using(tx=user).enqueue()
    finally:
        user.execute("COMMIT")


WRITES = {
    "append": lambda jobs, user: jobs.add("b"),
    "enqueue": lambda jobs, user: jobs.add("b", "c"),
    "exchange": lambda jobs, user: jobs.settle("a"),
    "heartbeat": lambda jobs, user: jobs.store.heartbeat(WORKER._replace(about="{}")),
    "record": lambda jobs, user: jobs.put("scope", "name", "value"),
    "tx": in_a_transaction,
    "seal": lambda jobs, user: jobs.store.seal(Seal("claims", "", "")),
    "restore": lambda jobs, user: jobs.store.restore(Contents(lanes=[Lane("q", "t", {}, Totals(1), None)])),
}


@pytest.fixture
def jobs(store):
    jobs = Driver(store)
    jobs.add_as("running", "a")  # makes the lane, which `append` needs
    return jobs


@pytest.mark.parametrize("renames", [False, True])
def test_every_write_stops_once_a_later_release_leaves_this_one_behind(user, jobs, renames):
    user.execute("UPDATE shop_meta SET treadle_format = 3, oldest_release = '9.0.0'")
    if renames:
        user.execute("ALTER TABLE shop_jobs RENAME TO shop_tasks_and_jobs")
    before = list(user.iterdump())
    for write in WRITES.values():
        with pytest.raises(IncompatibleStore, match=r"needs Treadle 9\.0\.0"):
            write(jobs, user)
    assert list(user.iterdump()) == before


@pytest.mark.parametrize("write", WRITES)
def test_a_later_format_that_admits_this_release_is_used_as_it_is(user, jobs, write):
    user.execute("UPDATE shop_meta SET treadle_format = 3, oldest_release = '0.1.9'")
    user.execute("ALTER TABLE shop_jobs ADD COLUMN later")
    jobs.store.close()
    jobs.store.migrate()
    before, tables = list(user.iterdump()), definitions(user)
    WRITES[write](jobs, user)
    assert (list(user.iterdump()) != before, definitions(user)) == (True, tables)
    assert user.execute("SELECT treadle_format, oldest_release FROM shop_meta").fetchall() == [(3, "0.1.9")]


def test_a_seal_refuses_a_users_transaction_and_leaves_it_usable(user, jobs):
    app = App(jobs.store)
    task = app.task(ping)
    task.enqueue()
    [fetched] = task.fetch()
    jobs.store.seal(Seal("writes", "moving", "id"))
    before = dump(jobs)
    user.execute("BEGIN")
    user.execute("CREATE TABLE orders (x)")
    for write in task.using(tx=user).enqueue, lambda: fetched.complete(tx=user):
        with pytest.raises(StoreSealed, match="moving"):
            write()
    user.execute("COMMIT")
    assert (dump(jobs), column(user, "SELECT count(*) FROM orders")) == (before, [0])


def test_a_dump_stops_short_to_bound_its_size(monkeypatch):
    jobs = Driver(SqliteStore.memory("shop"))
    jobs.limit(rule(9, keyed=True, period=SECOND))
    for id in numbered(40):
        jobs.add(id, keys=(("gate", id),))
    jobs.claim()
    jobs.store.apply(Change(puts=[Put("scope", id, "value") for id in numbered(40)]))
    whole = dump(jobs, 100)
    monkeypatch.setattr(portable, "MAX_PAGE_CHARS", 10)
    monkeypatch.setattr(portable, "MAX_PAGE_STARTS", 10)
    pages = jobs.store.dump_jobs(0, 100), jobs.store.dump_records(None, 100), jobs.store.dump_rates("", 100)
    assert all(0 < len(page) < 40 for page in pages)
    assert dump(jobs, 100) == whole


def test_a_restore_onto_a_seq_that_is_taken_writes_nothing():
    source, target = Driver(SqliteStore.memory("shop")), Driver(SqliteStore.memory("shop"))
    source.add("a", "b")
    target.add("gone", "other")
    target.delete("gone")
    with pytest.raises(IncompatibleStore, match=r"'b'.*empty namespace"):
        target.store.restore(dump(source))
    assert "a" not in target


def test_totals_past_64_bits_are_restored():
    store = SqliteStore.memory("shop")
    store.restore(Contents(lanes=[Lane("q", "t", {}, Totals(1, wait_time=2**70), None)]))
    assert store.stats().lanes[0].totals == Totals(1, wait_time=2**70)
