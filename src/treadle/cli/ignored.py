"""Refuses an option or a variable that a command would otherwise ignore."""

import os
from collections import Counter
from contextlib import closing, suppress
from difflib import get_close_matches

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
    """Refuses a near miss of a variable that says where the jobs are, for a command that has no app."""
    for name, meant in _near_misses().items():
        raise click.UsageError(f"Treadle does not read {name}. Set {meant}, or unset {name}.")


def check_agrees(app: App, store: str | None, namespace: str | None) -> None:
    """Refuses a store or a namespace, from an option or else the environment, that is not the app's own."""
    for source, wanted in _sources("--namespace", namespace, "TREADLE_NAMESPACE").items():
        if wanted != app.namespace:
            _refuse(source, f"namespace, {app.namespace!r}")
    for source, url in _sources("--store", store, "TREADLE_URL").items():
        if not _is_store_of(app, url):
            _refuse(source, f"store, {app.store.description}")


def _sources(option: str, given: str | None, variable: str) -> dict[str, str]:
    """The option's value, or else that of its variable or of a near miss, by name."""
    names = [variable, *(name for name, meant in _near_misses().items() if meant == variable)]
    return {option: given} if given else {name: _variable(name) for name in names if _variable(name)}


def _near_misses() -> dict[str, str]:
    """The unset variable that each misspelt one was meant to be. Other TREADLE_ names may be anybody's."""
    return {
        name: meant
        for name in os.environ
        if name.startswith("TREADLE_") and _variable(name)
        for near in get_close_matches(name.removeprefix("TREADLE_"), _VARIABLES, n=1, cutoff=0.85)
        if not _variable(meant := f"TREADLE_{_VARIABLES[near]}")
    }


def _refuse(source: str, own: str) -> None:
    remedy = "Leave it out" if source.startswith("--") else "Unset it, or rename it if your own code reads it"
    raise click.UsageError(
        f"The app has its own {own}, so {source} would be ignored. {remedy}, or give --store and no app."
    )


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _is_store_of(app: App, url: str) -> bool:
    with suppress(TreadleError), closing(open_store(url, app.namespace, migrate=False)) as store:
        return store.description == app.store.description
    return False
