"""Refuses an option or a variable that a command would otherwise ignore."""

import ast
import os
import sys
from collections import Counter
from contextlib import closing, suppress
from difflib import get_close_matches
from pathlib import Path

import click

from treadle import App, TreadleError
from treadle.stores.urls import open_store

_VARIABLES = {"APP": "APP", "URL": "URL", "STORE": "URL", "STORE_URL": "URL", "NAMESPACE": "NAMESPACE"}


def refuse_repeats(command: click.Command, parent: click.Context, args: list[str]) -> None:
    """Refuses an option that takes one value and is given twice, since click would keep only the last."""
    ctx = click.Context(command, parent, resilient_parsing=True)  # other mistakes are left to the real parse
    _, rest, given = command.make_parser(ctx).parse_args(list(args))
    if isinstance(command, click.Group) and rest and (inner := command.get_command(ctx, rest[0])):
        refuse_repeats(inner, ctx, rest[1:])
    for option, times in Counter(given).items():
        is_plain = isinstance(option, click.Option) and (
            option.multiple or (option.is_flag and not option.secondary_opts)
        )
        if times > 1 and not is_plain:
            raise click.UsageError(f"{'/'.join(option.opts + option.secondary_opts)} can be given only once.")


def refuse_misspelt_variables() -> None:
    """Refuses a near miss of a variable that says where the jobs are. Other TREADLE_ names may be anybody's."""
    for name in os.environ:
        if name.startswith("TREADLE_") and _variable(name):
            for near in get_close_matches(name.removeprefix("TREADLE_"), _VARIABLES, n=1, cutoff=0.85):
                if not _variable(meant := f"TREADLE_{_VARIABLES[near]}") and not _project_reads(name):
                    raise click.UsageError(f"Treadle does not read {name}. Set {meant}, or unset {name}.")


def check_agrees(app: App, store: str | None, namespace: str | None) -> None:
    """Refuses a store or a namespace, from an option or else the environment, that is not the app's own."""
    if (wanted := namespace or _variable("TREADLE_NAMESPACE")) and wanted.strip() != app.namespace:
        _refuse("--namespace" if namespace else "TREADLE_NAMESPACE", f"namespace, {app.namespace!r}")
    if (url := store or _variable("TREADLE_URL")) and not _is_store_of(app, url):
        _refuse("--store" if store else "TREADLE_URL", f"store, {app.store.description}")


def _refuse(source: str, own: str) -> None:
    is_option = source.startswith("--")
    if is_option or not _project_reads(source):
        raise click.UsageError(
            f"The app has its own {own}, so {source} would be ignored. "
            f"{'Leave it out' if is_option else 'Unset it'}, or change the app, or give --store and no app."
        )


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _is_store_of(app: App, url: str) -> bool:
    with suppress(TreadleError), closing(open_store(url, app.namespace, migrate=False)) as store:
        return store.description == app.store.description
    return False


def _project_reads(variable: str) -> bool:
    """Whether an imported module of the current folder names the variable, as one does that derives a value from it."""
    here = Path.cwd()
    for name, module in list(sys.modules.items()):
        path = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        is_own = path.is_relative_to(here) and not {"site-packages", "dist-packages"}.intersection(path.parts)
        if is_own and path.suffix == ".py" and name.partition(".")[0] != "treadle":
            with suppress(OSError, SyntaxError):
                nodes = ast.walk(ast.parse(source)) if variable.encode() in (source := path.read_bytes()) else ()
                if any(isinstance(node, ast.Constant) and node.value == variable for node in nodes):
                    return True
    return False
