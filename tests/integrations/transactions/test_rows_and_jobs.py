"""With `on_commit`, a job exists exactly when its rows do, or the call is refused."""

import asyncio
import gc
import uuid
from contextlib import closing, nullcontext, suppress

import pytest
from django import db
from django.db import transaction
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import column, event, table, text
from sqlalchemy.exc import DataError, IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from treadle import InvalidOption, QueueFull, Unique
from treadle.testing import isolate

from .drivers import Rollback, async_engine, django_connection, is_sqlite, sync_engine

on_postgres = pytest.mark.parametrize("database", ["postgres"], indirect=True)
on_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)
one_store = pytest.mark.parametrize("backend", ["memory"], indirect=True)


class Database:
    def __init__(self, url):
        self.url, self.engine, self.table = url, sync_engine(url), f"rows_{uuid.uuid4().hex}"
        self.sql = f"INSERT INTO {self.table} VALUES (1)"
        self.insert = text(self.sql)

    def run(self, sql):
        with self.engine.begin() as connection:
            connection.execute(text(sql))

    def rows(self):
        with self.engine.connect() as connection:
            return connection.scalar(text(f"SELECT count(*) FROM {self.table}"))


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    is_file = request.param == "sqlite"
    database = Database(f"sqlite:///{tmp_path}/users.db" if is_file else request.getfixturevalue("postgres_server_url"))
    deferred = "" if is_file else ", late int UNIQUE DEFERRABLE INITIALLY DEFERRED"
    database.run(f"CREATE TABLE {database.table} (id int PRIMARY KEY{deferred})")
    yield database
    database.run(f"DROP TABLE {database.table}")


def texts(app):
    return sorted(job.args["text"] for job in app.jobs)


@one_store
class TestSQLAlchemy:
    @pytest.mark.parametrize("mode", ["conditional_savepoint", "rollback_only", "create_savepoint"])
    @pytest.mark.parametrize("is_used", [True, False])
    def test_a_session_in_its_connections_transaction_is_refused(self, app, echo, database, mode, is_used):
        with database.engine.begin() as connection, Session(connection, join_transaction_mode=mode) as session:
            if is_used:
                session.execute(database.insert)
            with pytest.raises(InvalidOption, match="Bind the session to the engine"):
                echo.using(on_commit=session).enqueue("a")
            session.commit()
        assert texts(app) == []

    @pytest.mark.parametrize("is_begun", [True, False])
    def test_a_session_that_commits_its_connection_is_accepted(self, app, echo, database, is_begun):
        with database.engine.connect() as connection:
            if is_begun:
                connection.begin()
            with Session(connection, join_transaction_mode="control_fully") as session:
                echo.using(on_commit=session).enqueue("a")
                session.execute(database.insert)
                session.commit()
        assert (database.rows(), texts(app)) == (1, ["a"])

    def test_a_commit_behind_the_sessions_back_is_refused(self, app, echo, database):
        with pytest.raises(InvalidOption, match="rolled back"), database.engine.begin() as connection:
            session = Session(connection, join_transaction_mode="control_fully")
            session.execute(database.insert)
            echo.using(on_commit=session).enqueue("a")
        assert (database.rows(), texts(app)) == (0, [])

    @on_postgres
    def test_a_test_may_keep_its_session_in_a_savepoint(self, app, echo, database):
        with isolate(app), database.engine.connect() as connection, connection.begin():
            with Session(connection, join_transaction_mode="create_savepoint") as session, session.begin():
                echo.using(on_commit=session).enqueue("a")
                session.execute(database.insert)
            assert texts(app) == ["a"]

    @pytest.mark.parametrize("is_async", [False, True])
    @pytest.mark.parametrize("is_first", [False, True])
    def test_a_caught_error_aborts_only_postgres(self, app, echo, database, is_async, is_first):
        def work(session, owner):
            if is_first:
                echo.using(on_commit=owner).enqueue("a")
            session.execute(database.insert)
            with suppress(IntegrityError):
                session.execute(database.insert)
            if not is_first:
                echo.using(on_commit=owner).enqueue("a")
            session.commit()

        async def main():
            async with AsyncSession(async_engine(database.url)) as session:
                await session.run_sync(work, session)

        if is_async:
            asyncio.run(main())
        else:
            scoped = scoped_session(sessionmaker(database.engine))
            work(scoped, scoped)
        assert database.rows() == app.jobs.count() == int(is_sqlite(database.url))

    @on_sqlite
    def test_sqlite_can_roll_back_by_itself(self, app, echo, database):
        with Session(database.engine) as session, session.begin():
            session.execute(database.insert)
            echo.using(on_commit=session).enqueue("a")
            with suppress(IntegrityError):
                session.execute(text(database.sql.replace("INSERT", "INSERT OR ROLLBACK")))
        assert (database.rows(), texts(app)) == (0, [])

    @on_postgres
    def test_any_of_several_binds_can_abort(self, app, echo, database):
        rows = table(database.table, column("id"))
        with Session(binds={rows: database.engine}) as session:
            echo.using(on_commit=session).enqueue("a")
            with suppress(IntegrityError):
                session.execute(rows.insert().values([{"id": 1}, {"id": 1}]))
            session.commit()
        assert texts(app) == []

    @on_postgres
    def test_a_commit_that_raises_stores_nothing(self, app, echo, database):
        with Session(database.engine) as session:
            session.execute(text(f"INSERT INTO {database.table} VALUES (1, 1), (2, 1)"))
            job = echo.using(on_commit=session).enqueue("a")
            with pytest.raises(IntegrityError):
                session.commit()
        assert (texts(app), job.created) == ([], False)

    def test_savepoints_of_the_connection_count(self, app, echo, database):
        with Session(database.engine) as session, session.begin():
            later, connection = echo.using(on_commit=session), session.connection()
            session.execute(database.insert)
            for name in "ab":
                with suppress(IntegrityError), connection.begin_nested():
                    with connection.begin_nested():
                        later.enqueue("undone")
                    session.execute(database.insert)
                with connection.begin_nested():
                    later.enqueue(name)
        assert (database.rows(), texts(app)) == (1, ["a", "b"])

    def test_a_first_savepoint_commits_only_on_sqlite(self, app, echo, database):
        with Session(database.engine) as session:
            with session.begin_nested():
                session.execute(database.insert)
                echo.using(on_commit=session).enqueue("a")
            session.rollback()
        assert database.rows() == app.jobs.count() == int(is_sqlite(database.url))

    def test_autocommit_is_refused(self, echo, database):
        with Session(database.engine.execution_options(isolation_level="AUTOCOMMIT")) as session:
            session.execute(database.insert)
            with pytest.raises(InvalidOption, match="AUTOCOMMIT"):
                echo.using(on_commit=session).enqueue("a")

    @pytest.mark.parametrize("reads", [True, False])
    def test_an_enqueue_after_the_last_commit_raises_at_the_close(self, echo, database, reads):
        session = Session(database.engine)
        session.execute(database.insert)
        session.commit()
        if reads:
            session.execute(text(f"SELECT * FROM {database.table}")).all()
        job = echo.using(on_commit=session).enqueue("a")
        with pytest.raises(InvalidOption, match="Enqueue before session"):
            session.close()
        assert not job.created

    @pytest.mark.parametrize("error", [None, Rollback, asyncio.CancelledError])
    def test_an_async_close_raises_too_but_hides_no_error(self, app, echo, database, error, caplog):
        async def main():
            with pytest.raises(error or InvalidOption):
                async with AsyncSession(async_engine(database.url)) as session:
                    await session.execute(database.insert)
                    await session.commit()
                    await echo.using(on_commit=session).aenqueue("a")
                    if error:
                        raise error

        asyncio.run(main())
        assert (texts(app), caplog.text.count("was not stored")) == ([], 1)

    @on_postgres
    def test_a_commit_that_would_keep_only_some_databases_is_refused(self, app, echo, database):
        other = sync_engine(database.url)
        with Session(database.engine) as session:
            session.execute(database.insert)
            echo.using(on_commit=session).enqueue("a")
            with suppress(DataError):
                session.execute(text("SELECT 1 / 0"), bind_arguments={"bind": other})
            with pytest.raises(InvalidOption, match="Nothing was committed"):
                session.commit()
        assert (database.rows(), texts(app)) == (0, [])

    @on_sqlite
    def test_a_second_database_that_fails_to_commit_is_reported(self, app, echo, database, caplog):
        engines, outcomes = [database.engine, sync_engine(database.url)], iter([1, 0])
        with Session() as session:
            echo.using(on_commit=session).enqueue("a")
            for engine in engines:
                event.listen(session.connection({"bind": engine}), "commit", lambda _: 1 / next(outcomes))
            with pytest.raises(ZeroDivisionError):
                session.commit()
        assert (texts(app), caplog.text.count("only some")) == ([], 1)

    def test_a_close_drops_jobs_with_their_rows(self, app, echo, database, caplog):
        with Session(database.engine) as session:
            session.execute(database.insert)
            echo.using(on_commit=session).enqueue("a")
        assert (database.rows(), texts(app), caplog.text.count("was not stored")) == (0, [], 1)

    @on_sqlite
    def test_a_collected_session_reports_its_jobs(self, echo, database, caplog):
        echo.using(on_commit=Session(database.engine)).enqueue("a")
        gc.collect()
        assert "was not stored" in caplog.text

    @on_sqlite
    @pytest.mark.parametrize("before", [[], ["a"]])
    def test_an_after_commit_listener_can_enqueue(self, app, echo, database, before):
        with Session(database.engine) as session, session.begin():
            later = echo.using(on_commit=session)
            for each in before:
                later.enqueue(each)
            event.listen(session, "after_commit", lambda _: later.enqueue("b"))
        assert texts(app) == [*before, "b"]

    @on_sqlite
    def test_flask_sqlalchemy(self, app, echo, database):
        site = Flask(__name__)
        site.config["SQLALCHEMY_DATABASE_URI"] = database.url
        session = SQLAlchemy(site).session
        for name in "undone", "kept":
            with site.app_context():
                session.execute(database.insert)
                echo.using(on_commit=session).enqueue(name)
                if name == "kept":
                    session.commit()
        with site.app_context():
            session.get_bind().dispose()
        assert (database.rows(), texts(app)) == (1, ["kept"])


@pytest.mark.parametrize("kind", ["handle", "call"])
def test_dependants_follow_the_job_that_absorbs_their_dependency(app, echo, kind):
    once = echo.using(dedupe=Unique())
    existing = once.enqueue("a")
    with Session() as session:
        later, first = echo.using(on_commit=session), once.using(on_commit=session).prepare("a")
        handle = first.enqueue()
        first = handle if kind == "handle" else first
        second = later.enqueue(first.future_result)
        jobs = [second, later.enqueue(second.future_result), later.using(after=[first]).enqueue("a")]
        with pytest.raises(InvalidOption, match="same on_commit"):
            echo.enqueue(handle.future_result)
        session.commit()
        jobs.append(later.enqueue(first.future_result))
        session.commit()
    app.worker().drain(5)
    assert ([job.result(0) for job in jobs], handle.id, app.jobs.count()) == (["a"] * 4, existing.id, 5)


@pytest.mark.parametrize("backend", ["sqlite", "postgres"], indirect=True)
def test_tx_follows_an_outer_transaction_a_savepoint_and_an_abort(backend, app, echo):
    engine = sync_engine(backend.url)
    with engine.connect() as connection, Session(connection) as session:
        connection.begin()
        echo.using(tx=session).enqueue("undone by the connection")
        session.commit()
        connection.rollback()
    with engine.begin() as connection, Session(connection) as session:
        echo.using(tx=session).enqueue("kept")
        with suppress(Rollback), session.connection().begin_nested():
            echo.using(tx=session).enqueue("undone by a savepoint")
            raise Rollback
    if not is_sqlite(backend.url):
        with Session(engine) as session, session.begin():
            echo.using(tx=session).enqueue("aborted")
            with suppress(DataError):
                session.execute(text("SELECT 1 / 0"))
    assert texts(app) == ["kept"]


@one_store
class TestDjango:
    @pytest.fixture
    def connection(self, database):
        with closing(django_connection(database.url)) as connection:
            yield connection

    @pytest.mark.parametrize("has_savepoint", [True, False])
    def test_a_caught_error(self, app, echo, database, connection, has_savepoint):
        with transaction.atomic(connection.alias), connection.cursor() as cursor:
            cursor.execute(database.sql)
            echo.using(on_commit=connection).enqueue("a")
            with suppress(db.IntegrityError), transaction.atomic(connection.alias) if has_savepoint else nullcontext():
                cursor.execute(database.sql)
        assert database.rows() == app.jobs.count() == int(has_savepoint or is_sqlite(database.url))

    def test_a_savepoint_made_by_hand(self, app, echo, connection):
        with transaction.atomic(connection.alias):
            savepoint = connection.savepoint()
            echo.using(on_commit=connection).enqueue("undone")
            connection.savepoint_rollback(savepoint)
            echo.using(on_commit=connection).enqueue("kept")
        assert texts(app) == ["kept"]

    @on_sqlite
    def test_refusals_spare_other_jobs_and_hooks(self, app, echo, connection, caplog):
        app.queue("full", max_size=1)
        heard = []
        with pytest.raises(QueueFull), transaction.atomic(connection.alias):
            for name in "first", "refused", "refused too":
                echo.using(on_commit=connection, queue="full").enqueue(name)
            with suppress(Rollback), transaction.atomic(connection.alias):
                raise Rollback
            echo.using(on_commit=connection).enqueue("kept")
            connection.on_commit(lambda: heard.append("hook"))
        assert (texts(app), heard, caplog.text.count("committed, but")) == (["first", "kept"], ["hook"], 2)

    @on_sqlite
    def test_another_hook_that_raises_drops_no_job(self, app, echo, connection):
        with pytest.raises(ZeroDivisionError), transaction.atomic(connection.alias):
            connection.on_commit(lambda: 1 / 0)
            echo.using(on_commit=connection).enqueue("kept")
        assert texts(app) == ["kept"]
