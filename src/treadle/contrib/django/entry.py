"""The app with Django set up, for a process that manage.py did not start, such as a worker's child."""

from importlib import import_module

import django
from django.apps import apps
from django.conf import settings

from treadle.contrib.django.project import app

__all__ = ["app"]

if not apps.ready:
    django.setup()
# The system checks import it in the supervisor, and its children must know the same tasks.
if urls := getattr(settings, "ROOT_URLCONF", None):
    import_module(urls)
