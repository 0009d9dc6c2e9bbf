"""The options by which a command finds its app or its store."""

import os
from collections.abc import Callable
from contextlib import closing
from functools import wraps
from pathlib import Path
from typing import Any

import click

from treadle import App
from treadle.app import context_of
from treadle.cli.ignored import check_agrees, refuse_misspelt_variables
from treadle.cli.target import load_app
from treadle.stores import SelfCreatingStore


def store_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --app, --store and --namespace to a command."""
    command = click.option("--namespace", help="With --store. [env: TREADLE_NAMESPACE; default: treadle]")(command)
    command = click.option("--store", metavar="URL", help="Or just its store. [env: TREADLE_URL]")(command)
    return click.option("--app", "target", metavar="MODULE:APP", help="The app. [env: TREADLE_APP]")(command)


def given_anywhere(name: str, *here: str | None) -> str | None:
    """The value of one of the store options, which can come before the command's name or after it."""
    option = "--app" if name == "target" else f"--{name}"
    before = click.get_current_context().find_root().params.get(name)
    values = {each.strip() for each in (before, *here) if each is not None}
    if "" in values:  # from a shell variable that is not set, say, where the default would be the wrong place
        raise click.UsageError(f"{option} is empty. Give it a value, or leave it out.")
    if len(values) > 1:
        raise click.UsageError(f"{option} is given twice, with different values.")
    return next(iter(values), None)


def load_agreeing_app(target: str, store: str | None, namespace: str | None) -> App:
    """Imports the app, and refuses any option or variable that names another store or namespace."""
    app = load_app(target)
    context_of(app).load_tasks()
    check_agrees(app, store, namespace)
    return app


def chosen_namespace(given: str | None) -> str:
    """The namespace that goes with a bare URL: the option's, or else the environment's, or else the default."""
    if not given:
        refuse_misspelt_variables()
    return (given or os.environ.get("TREADLE_NAMESPACE") or "treadle").strip()


def with_app(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the store options, and passes it the open app as its first argument.

    From a bare URL, only `migrate` and `import` create a store or a namespace.
    """

    @store_options
    @wraps(command)
    def connected(**options: Any) -> None:
        app = _open(*(given_anywhere(name, options.pop(name)) for name in ("target", "store", "namespace")))
        try:
            command(app, **options)
        finally:
            app.close()

    return connected


def _open(target: str | None, store: str | None, namespace: str | None) -> App:
    if target := target or (None if store else os.environ.get("TREADLE_APP")):
        return load_agreeing_app(target, store, namespace)
    if store := store or os.environ.get("TREADLE_URL"):
        command = click.get_current_context().command.name
        app = App(store, namespace=chosen_namespace(namespace), migrate=command == "import")
        if command not in ("migrate", "import"):
            check_exists(app)
        return app
    raise click.UsageError("Say where the jobs are: --app MODULE:APP or --store URL, or TREADLE_APP or TREADLE_URL.")


def check_exists(app: App) -> None:
    """Refuses a store that does not exist, where migrate=False alone would not, and creates nothing.

    A path is checked before connecting, since PGlite would make a whole database just to find no tables in it.
    """
    if isinstance(store := app.store, SelfCreatingStore) and not store.exists():
        app.close()
        raise click.ClickException(
            f"There is no namespace {app.namespace!r} in {app.store.description}. "
            "Check the URL and the namespace, or make it with `treadle migrate`."
        )
    url = app.store.description
    if url.startswith("broadcast://"):
        from treadle.stores.sqlite import SqliteStore

        with closing(SqliteStore.broadcast(url.removeprefix("broadcast://"), app.namespace, migrate=False)) as probe:
            probe.workers()  # any read will do
    scheme, _, path = url.partition(":///")
    sign = {"sqlite": Path(path), "pglite": Path(path, "data")}.get(scheme)
    if sign and not os.path.exists(sign):
        raise click.ClickException(f"There is no store at {path}. Check the path, or make one with `treadle migrate`.")
