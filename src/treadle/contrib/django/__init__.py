"""Treadle in a Django project: `app` for native tasks, and `Backend` for django.tasks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from treadle.contrib.django.project import app

if TYPE_CHECKING:
    from treadle.contrib.django.backend import Backend

__all__ = ["Backend", "app"]


def __getattr__(name: str) -> Any:
    if name == "Backend":  # only on request, since Django 5.2 has no django.tasks
        return import_module(f"{__name__}.backend").Backend
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
