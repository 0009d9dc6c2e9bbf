"""The options by which a command finds its app or its store."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from treadle.app import App
from treadle.cli.target import load_app


def with_app(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --app, --store and --namespace, and passes the app first. From a bare URL, it creates no tables."""

    @click.option("--app", "target", metavar="MODULE:APP", help="The app. [env: TREADLE_APP]")
    @click.option("--store", metavar="URL", help="Or just its store. [env: TREADLE_URL]")
    @click.option("--namespace", envvar="TREADLE_NAMESPACE", help="With --store. [default: treadle]")
    @wraps(command)
    def connected(target: str | None, store: str | None, namespace: str | None, **options: Any) -> None:
        app = _open(target, store, namespace)
        try:
            command(app, **options)
        finally:
            app.close()

    return connected


def _open(target: str | None, store: str | None, namespace: str | None) -> App:
    if target and store:
        raise click.UsageError("Give --app or --store, not both.")
    if not store and (target := target or os.environ.get("TREADLE_APP")):
        return load_app(target)
    if store := store or os.environ.get("TREADLE_URL"):
        return App(store, namespace=(namespace or "treadle").strip(), migrate=False)
    raise click.UsageError("Say where the jobs are: --app MODULE:APP or --store URL, or TREADLE_APP or TREADLE_URL.")
