"""The modules in which a worker looks for Django's tasks as it starts.

A worker claims only the tasks that it has declared. So a caller asks `is_discovered` before it stores a job under a
task's own name, and both go by the same rules.
"""

import re
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from django.apps import apps
from django.conf import settings

from treadle.contrib.django.project import app
from treadle.contrib.django.task_options import task_options
from treadle.contrib.django.tasks_api import is_django_task

_NAMES_THE_API = re.compile(rb"^(from|import) +django[._]tasks\b|^from +django +import .*\btasks\b", re.MULTILINE)
_DECORATES = re.compile(rb"^@[\w.]*task\b", re.MULTILINE)
_SKIPPED = re.compile(r"tests?|test_.*|conftest|migrations|__main__")

_seen_at_start_up: set[str] = set()


def note_task(task: Any) -> None:
    """Notes the module of a task that is made while Django starts, since a worker's start imports it too."""
    if not apps.ready:
        _seen_at_start_up.add(task.func.__module__)


def is_discovered(task: Any) -> bool:
    """Whether a worker with this code and these settings declares the task."""
    module = task.func.__module__
    return module in _seen_at_start_up or module in _configured_modules() or _is_in_scan(module)


def discover() -> Iterator[Any]:
    """Imports the modules, and yields their tasks."""
    scanned = {module for name, path in _roots().items() for module in _scan(name, path)}
    for module in sorted(_seen_at_start_up | _configured_modules() | scanned):
        try:
            found = vars(import_module(module))
        except Exception:  # such as a part of a package that needs a library which this project has no use for
            app.logger.warning("%s cannot be imported, so the jobs of its tasks will wait.", module, exc_info=True)
            continue
        for name, value in list(found.items()):
            if is_django_task(value) and value.module_path == f"{module}.{name}":
                yield value


def _configured_modules() -> set[str]:
    return {path.rpartition(".")[0] for path in task_options()}


@cache
def _is_in_scan(module: str) -> bool:
    return any(
        module in _scan(name, path, toward=module) for name, path in _roots().items() if _is_within(module, name)
    )


def _roots() -> dict[str, Path]:
    """The installed apps, and the packages and modules beside the project's settings, by name."""
    roots = {each.name: Path(each.path) for each in apps.get_app_configs() if not _is_within(each.name, "django")}
    top = sys.modules.get((settings.SETTINGS_MODULE or "").partition(".")[0])
    if top and (file := getattr(top, "__file__", None)):
        own = Path(file).parent if hasattr(top, "__path__") else Path(file)
        is_installed = own.parent == Path(sysconfig.get_path("purelib"))  # so all that is beside it is others' code
        roots |= {top.__name__: own} if is_installed else dict(_members(own.parent))
    return roots


def _scan(name: str, path: Path, toward: str | None = None) -> Iterator[str]:
    """The modules in a package whose source seems to declare a task. `toward` narrows the search to one module."""
    if _seems_to_declare(path / "__init__.py" if path.is_dir() else path):
        yield name
    if path.is_dir():
        for member, inner in _members(path):
            if toward is None or _is_within(toward, f"{name}.{member}"):
                yield from _scan(f"{name}.{member}", inner, toward)


def _members(folder: Path) -> Iterator[tuple[str, Path]]:
    for path in folder.iterdir():
        name = path.name.removesuffix(".py")
        is_wanted = name.isidentifier() and name != "__init__" and not _SKIPPED.fullmatch(name)
        if is_wanted and (path.suffix == ".py" or _is_package(path)):
            yield name, path


def _is_package(path: Path) -> bool:
    try:
        return (path / "__init__.py").is_file()
    except PermissionError:
        return False


def _seems_to_declare(path: Path) -> bool:
    try:
        source = path.read_bytes()
    except OSError:
        return False
    return b"task" in source and bool(_NAMES_THE_API.search(source) and _DECORATES.search(source))


def _is_within(module: str, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.")
