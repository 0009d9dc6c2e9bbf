"""Finds the user's app from MODULE:APP."""

import importlib
import sys
from pathlib import Path

import click

from treadle.app import App
from treadle.model.errors import suggest


def load_app(target: str) -> App:
    """The module is looked for in the current folder first. With one app in it, `:APP` can be left out."""
    path, _, attribute = (part.strip() for part in target.partition(":"))
    name = ".".join(Path(path.removesuffix(".py")).parts)
    if not all(part.replace("-", "_").isidentifier() for part in name.split(".")):
        raise click.ClickException(f"{target!r} is not MODULE:APP, such as jobs:app for `app` in ./jobs.py.")
    if (here := str(Path.cwd())) not in sys.path[:1]:
        sys.path.insert(0, here)
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module itself lacks something, and its traceback says where
        nearby = [each.stem for each in Path.cwd().glob("*.py")]
        raise click.ClickException(
            f"There is no module {name!r} in {here} or installed.{suggest(name, nearby)}"
        ) from None
    apps = {key: value for key, value in vars(module).items() if isinstance(value, App)}
    if attribute in apps:
        return apps[attribute]
    if not attribute and len(set(apps.values())) == 1:
        return next(iter(apps.values()))
    advice = suggest(attribute, apps) or "".join(f" Try {name}:{key}." for key in apps)
    if hasattr(module, attribute):
        found = type(getattr(module, attribute)).__name__
        raise click.ClickException(f"{name}:{attribute} is a {found}, not a treadle.App.{advice}")
    what = f"no App named {attribute!r}" if attribute else "several apps" if apps else "no App"
    raise click.ClickException(f"The module {name} has {what}.{advice}")
