"""Celery apps for the tests, each adopted by a Treadle app."""

import pytest
from celery import Celery, _state

from treadle import App
from treadle.contrib.celery import adopt
from treadle.testing import isolate


@pytest.fixture(autouse=True)
def _own_celery_state(monkeypatch):
    """Keeps one test's tasks and its current app out of the next test."""
    monkeypatch.setattr(_state, "_on_app_finalizers", set(_state._on_app_finalizers))
    monkeypatch.setattr(_state, "default_app", None)
    monkeypatch.setattr(_state._tls, "current_app", None)


@pytest.fixture
def memory_app():
    return App("memory://")


@pytest.fixture
def celery(memory_app):
    celery = Celery("test", fixups=[])
    adopt(celery, memory_app)
    return celery


@pytest.fixture
def sandbox(celery, memory_app):
    with isolate(memory_app) as sandbox:
        yield sandbox
