"""What happens as Django starts, checks and migrates."""

import os
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, NoReturn

from django.apps import AppConfig
from django.core import checks
from django.core.management import CommandError
from django.db import connections
from django.db.backends.signals import connection_created
from django.db.models.signals import post_migrate
from django.utils.module_loading import module_has_submodule

from treadle import Task, TreadleError
from treadle.contrib.django.app_settings import apply_settings, find_lifespan
from treadle.contrib.django.declaring import check_task_options, declare_all, stands_for
from treadle.contrib.django.detect_tests import is_test_run
from treadle.contrib.django.options import StoreLocation, app_option, backend_options, job_options, project_location
from treadle.contrib.django.project import app, stores, stores_for_tests
from treadle.contrib.django.sqlite import share_file
from treadle.contrib.django.store import is_store_database
from treadle.contrib.django.stores_for_tests import empty_tables
from treadle.extensions import before_tasks_are_read, is_registered, provide_name, provide_store, provide_task_finder
from treadle.stores.protocol import MigratingStore


class TreadleConfig(AppConfig):
    """The Django app."""

    name = "treadle.contrib.django"
    label = "treadle"

    def import_models(self) -> None:
        """Applies the settings, ahead of every app's `ready`, where it might connect or enqueue."""
        super().import_models()
        connection_created.connect(_set_up_connection)
        for each in connections.all(initialized_only=True):
            if each.connection is not None:
                _set_up_connection(each)
        stores_for_tests.note_real_databases()
        if is_test_run():
            stores_for_tests.follow_tests()
        try:
            if (name := app_option("NAME")) is not None:
                provide_name(app, name)
            apply_settings(app)
        except TreadleError as error:  # for the checks to report, and for each use in a process that runs none
            provide_store(app, partial(_refuse, error))

    def ready(self) -> None:
        """Registers the checks, and the native tasks in each installed app's `tasks` module."""
        checks.register(_check_settings)
        post_migrate.connect(_create_tables, sender=self)
        before_tasks_are_read(app, declare_all)
        provide_task_finder(app, stands_for)
        for config in self.apps.get_app_configs():
            if module_has_submodule(config.module, "tasks"):
                found = vars(import_module(f"{config.name}.tasks")).values()
                app.register(*(each for each in found if issubclass(type(each), Task) and not is_registered(each)))


def _refuse(error: TreadleError) -> NoReturn:
    raise error.with_traceback(None)


def _set_up_connection(connection: Any, **_: Any) -> None:
    # A TestCase is one long transaction, so with the write lock from its start it would shut the store out.
    if connection.vendor == "sqlite" and not is_test_run():
        with suppress(TreadleError, OSError):  # the checks report bad settings
            description = stores.at(project_location()).description
            if os.path.samefile(description.removeprefix("sqlite:///"), connection.settings_dict["NAME"]):
                share_file(connection)


def _check_settings(**_: Any) -> list[Any]:
    try:
        for options in backend_options():
            job_options(options)
        check_task_options()
        find_lifespan()
        app.store  # noqa: B018 - it raises for bad settings, and connects to nothing
        if url := app_option("TEST_URL"):
            stores.at(project_location()._replace(url=url))
    except TreadleError as error:
        return [checks.Error(str(error), id="treadle.E001")]
    if len(set(map(StoreLocation.of, backend_options()))) > 1:
        message = "Treadle's backends share one store, so they must agree on URL, DATABASE and NAMESPACE."
        return [checks.Error(message, id="treadle.E002")]
    return []


def _create_tables(using: str, plan: object = None, **_: Any) -> None:
    connection, is_test = connections[using], is_test_run()
    if plan is None or connection.in_atomic_block:  # `flush` sends the signal too, with no plan
        return
    if not (stores_for_tests.is_test_database(connection) if is_test else is_store_database(connection)):
        return
    try:
        if isinstance(store := stores.at(project_location()), MigratingStore):
            store.migrate(force=is_test)  # a kept test database may list the workers of a run that was killed
    except TreadleError as error:
        raise CommandError(str(error)) from error
    stores.close()
    if is_test and not stores_for_tests.holds_the_jobs(connection):  # not for a test that migrates
        stores_for_tests.follow_tests()
        empty_tables(connection)
    if connection.vendor == "postgresql" and "close_pool" not in vars(connection):
        # A test database cannot be cloned or dropped while the store is connected. Django sends no signal
        # before either, but it does call this.
        close_pool = connection.close_pool

        def close_both() -> None:
            stores.close()
            close_pool()

        connection.close_pool = close_both
