"""The store of a test run, which is never the real one and is empty as each test begins."""

import os
import re
from functools import wraps
from importlib.resources import files
from typing import Any

from django.db import connections

from treadle import Store
from treadle.contrib.django.detect_tests import pytest_test
from treadle.contrib.django.options import app_option, project_location
from treadle.contrib.django.store import ProjectStores, is_store_database
from treadle.stores.sqlite import SqliteStore


class StoresForTests:
    """Gives a test the test database if it may use it, TEST_URL's store if there is one, and otherwise memory."""

    def __init__(self, stores: ProjectStores) -> None:
        self._stores = stores
        self._real_names: dict[str, str] = {}
        self._memory: dict[tuple[int, str], Store] = {}  # at most one, by process and pytest's test
        self._aliases: frozenset[str] = frozenset()  # those that the running test class may query
        self._has_used_database = False
        self._is_following = False

    def note_real_databases(self) -> None:
        """Remembers the databases' names, before a test runner changes them."""
        self._real_names = {alias: str(each["NAME"]) for alias, each in connections.settings.items()}

    def current(self) -> Store:
        """The store of the test that is running, or of the code between tests."""
        self.follow_tests()
        location = project_location()
        if url := app_option("TEST_URL"):
            return self._stores.at(location._replace(url=url))
        if location.database in self._aliases and self.holds_the_jobs(connections[location.database]):
            self._has_used_database = True
            return self._stores.at(location)
        key = os.getpid(), pytest_test()
        if key not in self._memory:
            self._memory = {key: SqliteStore.memory(location.namespace)}
        return self._memory[key]

    def holds_the_jobs(self, connection: Any) -> bool:
        """Whether the running test's jobs are in a connection's database."""
        return connection.alias in self._aliases and self.is_test_database(connection)

    def is_test_database(self, connection: Any) -> bool:
        """Whether a connection is to the test database, or a clone of it, that stands for the store's database."""
        if app_option("TEST_URL") or not is_store_database(connection):
            return False
        name, real = str(connection.settings_dict["NAME"]), self._real_names.get(connection.alias)
        given = connection.settings_dict["TEST"]["NAME"]
        return name != real and name.startswith(os.path.splitext(given)[0] if given else f"test_{real}")

    def follow_tests(self) -> None:
        """Wraps the start of Django's test classes and the end of their tests, for which it has no signal."""
        if self._is_following:
            return
        self._is_following = True
        from django.test import SimpleTestCase  # here, since production should not pay for the import

        set_up_class, call = SimpleTestCase.setUpClass.__func__, SimpleTestCase.__call__

        @wraps(set_up_class)
        def begin_class(cls: Any) -> None:
            cls.addClassCleanup(self._end_class)
            set_up_class(cls)
            self._aliases, self._memory = frozenset(cls.databases), {}

        @wraps(call)
        def run_test(*args: Any, **kwargs: Any) -> Any:
            try:
                return call(*args, **kwargs)
            finally:
                self._end_test()

        SimpleTestCase.setUpClass, SimpleTestCase.__call__ = classmethod(begin_class), run_test

    def _end_test(self) -> None:
        self._memory = {}
        if self._has_used_database:
            connection = connections[project_location().database]
            # Inside a TestCase's transaction, the rollback does this, and keeps the jobs of `setUpTestData`.
            if not connection.in_atomic_block and self.holds_the_jobs(connection):
                self._has_used_database = False
                self._stores.forget()
                empty_tables(connection)

    def _end_class(self) -> None:
        try:
            self._end_test()
        finally:
            self._aliases = frozenset()


def empty_tables(connection: Any) -> None:
    """Deletes all that Treadle keeps in a test database. Django's flush knows only its models' tables."""
    namespace, was_closed = project_location().namespace, connection.connection is None
    with connection.cursor() as cursor:
        if connection.vendor == "sqlite":
            listing = "SELECT name FROM sqlite_master WHERE type = 'table'"
            ours = {name for (name,) in SqliteStore.memory(namespace).client.execute(listing)} - {f"{namespace}_meta"}
            tables = [f'"{name}"' for (name,) in cursor.execute(listing).fetchall() if name in ours]
        else:
            cursor.execute("SELECT tablename FROM pg_tables WHERE schemaname = %s", [namespace])
            ours = _postgres_tables() - {"meta", "definitions"}
            tables = [f'"{namespace}"."{name}"' for (name,) in cursor.fetchall() if name in ours]
        for table in tables:
            cursor.execute(f"DELETE FROM {table}")
    if was_closed:
        connection.close()


def _postgres_tables() -> set[str]:
    """The names of Treadle's tables, which may share their schema with the project's."""
    scripts = (each for each in (files("treadle.stores.postgres") / "migrations").iterdir() if each.is_file())
    return {name for each in scripts for name in re.findall(r"CREATE TABLE treadle\.(\w+)", each.read_text("utf-8"))}
