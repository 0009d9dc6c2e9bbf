"""What happens as Django starts, checks and migrates."""

from importlib import import_module
from typing import Any

import django
from django.apps import AppConfig
from django.core import checks
from django.core.management import CommandError
from django.db import connections
from django.db.models.signals import post_migrate
from django.utils.module_loading import module_has_submodule

from treadle import Task, TreadleError
from treadle.contrib.django.options import StoreLocation, backend_options, job_options, project_name
from treadle.contrib.django.project import app, stores
from treadle.contrib.django.store import holds_the_jobs
from treadle.extensions import is_registered, provide_name


class TreadleConfig(AppConfig):
    """The Django app."""

    name = "treadle.contrib.django"
    label = "treadle"

    def ready(self) -> None:
        """Registers the checks, and the native tasks in each installed app's `tasks` module."""
        checks.register(_check_settings)
        if (name := project_name()) is not None:
            provide_name(app, name)
        post_migrate.connect(_create_tables, sender=self)
        if django.VERSION >= (6,):
            import_module("treadle.contrib.django.backend")  # which declares the task that runs Django's
        for config in self.apps.get_app_configs():
            if module_has_submodule(config.module, "tasks"):
                found = vars(import_module(f"{config.name}.tasks")).values()
                app.register(*(each for each in found if issubclass(type(each), Task) and not is_registered(each)))


def _check_settings(**_: Any) -> list[Any]:
    try:
        for options in backend_options():
            job_options(options)
        stores.current()
    except TreadleError as error:
        return [checks.Error(str(error), id="treadle.E001")]
    if len(set(map(StoreLocation.of, backend_options()))) > 1:
        message = "Treadle's backends share one store, so they must agree on URL, DATABASE and NAMESPACE."
        return [checks.Error(message, id="treadle.E002")]
    return []


def _create_tables(using: str, **_: Any) -> None:
    connection = connections[using]
    if not holds_the_jobs(connection) or connection.in_atomic_block:
        return
    try:
        app.migrate()
    except TreadleError as error:
        raise CommandError(str(error)) from error
    stores.close()
    if connection.vendor == "postgresql" and "close_pool" not in vars(connection):
        # A test database cannot be cloned or dropped while the store is connected. Django sends no signal
        # before either, but it does call this.
        close_pool = connection.close_pool

        def close_both() -> None:
            stores.close()
            close_pool()

        connection.close_pool = close_both
