"""The store that a project's settings name."""

import re
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from django.db import connections

from treadle import IncompatibleStore, InvalidOption, Store
from treadle.contrib.django.options import StoreLocation, app_option, project_location
from treadle.extensions import TransactionAdapter, adapt_transaction, suggest
from treadle.stores.sqlite import SqliteStore
from treadle.stores.urls import check_namespace, open_store


class ProjectStores:
    """The stores that the settings have named so far. A test run renames the database after start-up."""

    def __init__(self) -> None:
        self._opened: dict[tuple[object, ...], Store] = {}

    def at(self, location: StoreLocation) -> Store:
        """The store that is at a location now. It connects at its first use."""
        database = {} if location.url else connections.settings.get(location.database, {})
        key = location, database.get("NAME"), database.get("HOST"), database.get("PORT")
        return self._opened.get(key) or self._opened.setdefault(key, _open(location))

    def close(self) -> None:
        """Closes the connections of them all."""
        for store in list(self._opened.values()):
            store.close()

    def forget(self) -> None:
        """Closes them all, and makes new ones from here on."""
        self.close()
        self._opened = {}


def is_store_database(connection: Any) -> bool:
    """Whether a Django connection is to the database that the settings put the store in."""
    location = project_location()
    return not location.url and connection.alias == location.database and not _is_in_memory(connection)


def has_transaction(connection: Any) -> bool:
    """Whether a Django connection has a transaction open."""
    if connection.in_atomic_block:
        return True
    if connection.connection is None or connection.autocommit:
        return False
    if connection.settings_dict["AUTOCOMMIT"]:
        return True  # after set_autocommit(False)
    # Where autocommit is always off, only the driver knows whether anything is left to commit.
    if connection.vendor == "postgresql":
        return bool(connection.connection.info.transaction_status)
    return bool(getattr(connection.connection, "in_transaction", True))


def _is_in_memory(connection: Any) -> bool:
    return bool(connection.vendor == "sqlite" and connection.is_in_memory_db())


def _open(location: StoreLocation) -> Store:
    if not isinstance(migrate := app_option("MIGRATE", True), bool):
        raise InvalidOption(f"MIGRATE must be True or False, not {migrate!r:.80}.")
    if location.url:
        return open_store(str(location.url), location.namespace, migrate=migrate)
    if location.database not in connections:
        raise InvalidOption(f"DATABASES has no {location.database!r}.{suggest(location.database, list(connections))}")
    check_namespace(location.namespace)
    connection = connections[location.database]
    if _is_in_memory(connection):
        return SqliteStore.memory(location.namespace)
    if connection.vendor == "sqlite" and not str(connection.settings_dict["NAME"]).startswith("file:"):
        store = SqliteStore.file(Path(name := connection.settings_dict["NAME"]), location.namespace, migrate=migrate)
        store.find_transaction = partial(_transaction_on, location.database, name)
        return store
    if connection.vendor == "postgresql":
        return open_store(_postgres_url(connection), location.namespace, migrate=migrate)
    raise IncompatibleStore(
        f"Treadle keeps jobs in PostgreSQL or in a SQLite file named by its path, and the database "
        f"{location.database!r} ({connection.vendor}) is neither. "
        "Name a store in the backend's OPTIONS, as {'URL': 'redis://…'}."
    )


def _transaction_on(alias: str, name: object) -> TransactionAdapter | None:
    connection = connections[alias]
    is_open = has_transaction(connection) and connection.settings_dict["NAME"] == name
    return adapt_transaction(connection) if is_open else None


def _postgres_url(connection: Any) -> str:
    # The rest are the driver's own objects and settings, which libpq does not know.
    given = connection.get_connection_params().items()
    params = {name: value for name, value in given if isinstance(value, str | int | PathLike)}
    params.pop("prepare_threshold", None)
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        params["options"] = f"{params.get('options', '')} -c role=" + re.sub(r"[\s\\]", r"\\\g<0>", role)
    return f"postgresql://?{urlencode(params, quote_via=quote)}"
