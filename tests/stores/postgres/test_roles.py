"""Roles: the grants that one needs, and a namespace that is named like one."""

import re
import secrets
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from support.backends import raise_floors_always
from support.servers import PostgresServer

from treadle import App, Concurrency, IncompatibleStore, Ordered, Rate, Unique
from treadle.stores import Contents, Seal
from treadle.stores.postgres import PostgresStore
from treadle.testing.conformance.driver import WORKER, Driver

from .format_1 import install_format_1

MANUAL = (Path(__file__).parents[3] / "docs/postgres.md").read_text("utf-8")
GRANTS = re.findall(r"^(GRANT .*;)(.*)", MANUAL, re.MULTILINE)  # each with its comment


@pytest.fixture(scope="module")
def server():
    with PostgresServer() as server:
        server.administer(*(f"CREATE ROLE {name} LOGIN PASSWORD '{server.password}'" for name in ("app", "shop")))
        yield server


class Database:
    """An empty database, in which the roles `treadle` and `shop` may create."""

    def __init__(self, server):
        self.url = make_conninfo(server.url, dbname=(name := f"db_{secrets.token_hex(4)}"))
        server.administer(f"CREATE DATABASE {name} OWNER treadle")
        self.run("postgres", f"GRANT CREATE ON DATABASE {name} TO shop; GRANT ALL ON SCHEMA public TO shop, treadle")

    def url_of(self, role):
        return make_conninfo(self.url, user=role)

    def run(self, role, sql):
        with psycopg.connect(self.url_of(role), autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def open(self, role, namespace, **options):
        return closing(PostgresStore.from_url(self.url_of(role), namespace, **options))

    def migrate(self, role, namespace):
        with self.open(role, namespace) as store:
            store.migrate()

    def grant(self, namespace, *, only=""):
        """Runs the manual's grants that are always needed, and those whose comment has `only`."""
        needed = [grant for grant, comment in GRANTS if not comment or (only and only in comment)]
        self.run("treadle", "".join(needed).replace("SCHEMA treadle", f"SCHEMA {namespace}"))

    def work(self, role, namespace):
        with self.open(role, namespace, migrate=False) as store:
            app = App(store)
            limits = [Concurrency(1, per="word"), Rate(100), Ordered()]
            task = app.task(lambda word: word, name="repeat", queue="own", limits=limits, dedupe=Unique())
            first = task.enqueue("x" * 2000)
            second = task.using(dedupe=None, after=first).enqueue("x" * 2000)
            app.worker(queues=["own"]).drain(30)
            assert second.result(0) == "x" * 2000
            assert app.stats().counts["completed"] >= 2
        [[id]] = self.run(role, f"""SELECT {namespace}.enqueue('repeat', '{{"word": 1}}')""")
        assert self.run(role, f"SELECT args FROM {namespace}.jobs WHERE id = '{id}'") == [({"word": 1},)]


@pytest.fixture
def db(server):
    return Database(server)


def test_the_manuals_grants_are_enough(db):
    db.migrate("treadle", "jobs")
    with db.open("app", "jobs", migrate=False) as store:
        with pytest.raises(IncompatibleStore, match="permission denied"):
            store.stats()
        db.grant("jobs")
        db.work("app", "jobs")
        store.seal(Seal("writes", "moving", "id"))
        db.grant("jobs", only="import")
        whole = store.dump_jobs(0, 1)[0]
        store.restore(Contents([whole._replace(job=whole.job._replace(id="restored", seq=10**6))]))
        assert "restored" in store.get(["restored"])


def test_grants_and_ownership_reach_what_an_upgrade_adds(db):
    install_format_1(db.url_of("treadle"), "jobs")
    db.run("treadle", "REVOKE EXECUTE ON ALL FUNCTIONS IN SCHEMA jobs FROM PUBLIC")
    db.grant("jobs", only="PUBLIC")
    with pytest.raises(IncompatibleStore, match="`treadle migrate` as treadle"):
        db.migrate("app", "jobs")
    db.migrate("postgres", "jobs")
    db.work("app", "jobs")
    facts = """
        SELECT relowner::regrole::text, false FROM pg_class WHERE relnamespace = 'jobs'::regnamespace UNION
        SELECT proowner::regrole::text, has_function_privilege('shop', oid, 'EXECUTE') FROM pg_proc
        WHERE pronamespace = 'jobs'::regnamespace"""
    assert db.run("postgres", facts) == [("treadle", False)]


def test_a_new_namespace_named_like_the_role_is_refused_where_the_app_may_have_tables(db):
    with pytest.raises(IncompatibleStore, match="named like the role"):
        db.migrate("shop", "shop")
    db.run("treadle", "CREATE TABLE history AS SELECT 'mine' AS whose")
    with db.open("treadle", "treadle") as store:
        with pytest.raises(psycopg.Error, match="named like the role"):
            db.run("treadle", store.migration_sql())
        with pytest.raises(IncompatibleStore, match="named like the role") as raised:
            store.stats()
    remedy = re.search("`(ALTER ROLE .*?)`", str(raised.value))[1]
    db.run("treadle", remedy.replace(" SET", f" IN DATABASE {db.run('app', 'SELECT current_database()')[0][0]} SET"))
    db.migrate("treadle", "treadle")
    assert db.run("treadle", "TABLE history") == [("mine",)]


def test_an_upgrade_leaves_a_role_named_like_the_namespace_its_right_to_create(db):
    install_format_1(db.url_of("shop"), "shop")
    db.migrate("shop", "shop")
    db.work("shop", "shop")
    assert db.run("shop", "CREATE TABLE orders AS SELECT 1") is None
    assert db.run("shop", "TABLE orders") == [(1,)]
    db.run("shop", "CREATE TABLE public.jobs (n int)")
    with pytest.raises(IncompatibleStore, match=r"hides public\.jobs.*ALTER ROLE"):
        db.migrate("shop", "shop")


def test_a_new_namespace_named_like_the_role_takes_in_no_table_and_hides_none_unnoticed(db):
    role = "treadle"
    db.migrate(role, role)
    db.work(role, role)
    db.run(role, f"UPDATE {role}.definitions SET digest = 'other'")
    db.migrate(role, role)
    for statement in "CREATE TABLE IF NOT EXISTS history (n int)", "CREATE TABLE invoices (n int)":
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            db.run(role, statement)
    db.run(role, "CREATE TABLE public.jobs (n int)")
    with pytest.raises(IncompatibleStore, match=r"hides public\.jobs.*ALTER ROLE"):
        db.migrate(role, role)


def test_an_upgrade_hides_no_table_and_leaves_an_app_that_lives_in_the_schema_alone(db):
    install_format_1(db.url_of("shop"), "shop")
    db.run("shop", "CREATE TABLE orders (n int); CREATE TABLE public.definitions (n int)")
    with pytest.raises(IncompatibleStore, match=r"hides public\.definitions"):
        db.migrate("shop", "shop")
    db.run("shop", "DROP TABLE definitions")
    db.migrate("shop", "shop")
    db.run("shop", "CREATE TABLE IF NOT EXISTS orders (n int); INSERT INTO orders VALUES (1)")


@pytest.mark.parametrize("right", ["SELECT ON pg_locks", "EXECUTE ON FUNCTION pg_lock_status"])
def test_a_role_that_may_not_read_the_locks_claims_beside_one_that_raises_floors(db, monkeypatch, right):
    raise_floors_always(monkeypatch)
    db.migrate("treadle", "jobs")
    db.grant("jobs")
    db.run("postgres", f"REVOKE {right} FROM PUBLIC; GRANT {right} TO treadle")
    for role, floors in ("app", []), ("treadle", [("default",)]), ("app", [("default",)]):
        with db.open(role, "jobs", migrate=False) as store:
            jobs = Driver(store)
            jobs.add(id := secrets.token_hex(4))
            assert jobs.claim(holder=WORKER._replace(id=id)) == [id]
        assert db.run(role, "SELECT queue FROM jobs.floors") == floors
