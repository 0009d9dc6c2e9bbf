"""The app with Django set up, for a process that manage.py did not start, such as a worker's child."""

import logging
from importlib import import_module

import django
from django.apps import apps
from django.conf import settings

from treadle.contrib.django.options import project_location
from treadle.contrib.django.project import app

__all__ = ["app"]

if not apps.ready:
    django.setup()
    if not settings.LOGGING:  # or under DEBUG, both Django's console and the worker would print each line
        logger = logging.getLogger("django")
        logger.handlers = [each for each in logger.handlers if each.name != "console"]
app.namespace = project_location().namespace  # the command line checks --namespace and its variable against this
# The system checks import it in the supervisor, and its children must know the same tasks.
if urls := getattr(settings, "ROOT_URLCONF", None):
    import_module(urls)
