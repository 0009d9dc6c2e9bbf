"""Which store an app gets when it names none."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.model.errors import InvalidOption
from treadle.stores.protocol import Store
from treadle.stores.urls import check_namespace, open_store

_INSTALLED = {"site-packages", "dist-packages"}


def default_store(module: Mapping[str, Any], source: str, namespace: str, *, migrate: bool) -> Store:
    """`module` holds the globals of the code that makes the app, and `source` is where that code came from."""
    if url := os.environ.get("TREADLE_URL", "").strip():
        return open_store(url, namespace, migrate=migrate)
    from treadle.stores.sqlite import SqliteStore

    check_namespace(namespace)
    interactive = "__file__" not in module or source.startswith("<")
    folder = Path.cwd() if interactive else Path(module["__file__"]).resolve().parent
    if not interactive and _INSTALLED.intersection(folder.parts):
        raise InvalidOption(
            f"The module {module.get('__name__')} is installed in site-packages, where a reinstall would delete "
            "a treadle.db. Give App a store's URL, or set TREADLE_URL."
        )
    return SqliteStore.file(folder / "treadle.db", namespace, migrate=migrate)
