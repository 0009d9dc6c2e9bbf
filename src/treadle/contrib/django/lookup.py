"""From a stored path to its Django task. Importing runs code, so a path alone is no reason to import."""

import re
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any

from django.apps import apps

from treadle.contrib.django.tasks_api import TasksApi, apis, is_django_task


def find_task(path: str, api: TasksApi | None = None) -> Any:
    """The Django task at a dotted path. Raises the InvalidTask of `api`, or of the first there is."""
    module, _, name = path.rpartition(".")
    parts = path.split(".")
    is_path = module and all(map(str.isidentifier, parts)) and "__main__" not in parts
    if is_path and (module in sys.modules or _seems_to_declare(module, name)):
        found = vars(import_module(module)).get(name)  # which waits, if another thread is importing it
        if is_django_task(found):
            return found
    invalid_task = (api or apis()[0]).invalid_task
    raise invalid_task(f"{path!r:.200} is not a function under Django's @task in a module that a worker can import.")


def _seems_to_declare(module: str, name: str) -> bool:
    source = _source(module)
    is_related = re.search(r"django[._]tasks", source) or apps.get_containing_app_config(module)
    return bool(is_related and re.search(rf"^(async +)?def +{name}\b", source, re.MULTILINE))


def _source(module: str) -> str:
    """A module's source, read without importing the module or its packages."""
    top, *rest = module.split(".")
    spec = find_spec(top)
    for part in rest:
        folders = list(spec.submodule_search_locations or ()) if spec else []
        spec = PathFinder.find_spec(part, folders)
    read = getattr(spec.loader, "get_source", None) if spec else None
    return (read(spec.name) if spec and read else None) or ""
