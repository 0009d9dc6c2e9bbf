"""The pytest plugin for one shard: it adopts each app that Celery's fixtures make, and supplies Treadle's worker."""

import inspect
import json
import logging
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import celery.contrib.testing.worker
import pytest

from treadle import App
from treadle.contrib.celery import adopt

SHARD = os.environ["SUITE_SHARD"]  # "embedded", or such as "0/3"
FOLDER = Path(os.environ["SUITE_FOLDER"])
LONGEST_TEST = 200  # seconds; some tests wait 70 to see that nothing happens
# Celery's fixture runs its worker in pytest's process, and these tests watch that worker's signals, log or memory.
# No worker in another process could pass them, so they get `app.worker()`.
WATCHES_THE_WORKER = re.compile(r"task_received|caplog|_SignalRecorder|worker_state")

store = App(os.environ["SUITE_STORE"]).store
apps = {}
outcomes = {}


def pytest_configure():
    celery.contrib.testing.worker.start_worker = embedded_worker if SHARD == "embedded" else worker_process


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef):
    value = yield
    if fixturedef.argname in ("celery_app", "celery_session_app"):
        apps[fixturedef.argname] = App(store)
        adopt(value, apps[fixturedef.argname], isolated=SHARD != "embedded")
    return value


@pytest.fixture(autouse=True, scope="session")
def worker_for_every_test(celery_session_worker):
    """Some tests ask for no worker, and count on an earlier test's."""


@contextmanager
def embedded_worker(celery_app, **_):
    celery_app.set_current()
    celery_app.set_default()
    logging.getLogger("celery").setLevel(logging.INFO)
    with apps["celery_session_app"].worker(concurrency=4) as worker:
        yield worker


@contextmanager
def worker_process(celery_app, **_):
    command = [sys.executable, "-m", "treadle", "worker", "celery_suite.project:app", "--processes", "2"]
    with (FOLDER / "worker.log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as worker:
        try:
            while not store.workers():
                assert worker.poll() is None, f"The worker did not start. See {log.name}."
                time.sleep(0.1)
            yield worker
        finally:
            worker.terminate()


@pytest.hookimpl(trylast=True)  # after `-k`
def pytest_collection_modifyitems(items):
    embedded = [item for item in items if WATCHES_THE_WORKER.search(inspect.getsource(item.function))]
    if SHARD == "embedded":
        items[:] = embedded
    else:
        index, count = map(int, SHARD.split("/"))
        items[:] = [item for item in items if item not in embedded][index::count]
    for item in items:
        outcomes[item.nodeid] = ("failed", "It did not run.")
        item.add_marker(pytest.mark.timeout(LONGEST_TEST), append=False)


def pytest_runtest_logstart(nodeid):
    del outcomes[nodeid]


def pytest_runtest_logreport(report):
    """A test passes if its call does, and no subtest, set-up or tear-down does otherwise."""
    before, _ = outcomes.get(report.nodeid, ("passed", ""))
    if before == "failed" or (before != "passed" and not report.failed):
        return
    if report.failed:
        crash = getattr(report.longrepr, "reprcrash", None)
        outcomes[report.nodeid] = ("failed", (crash.message if crash else report.longreprtext).partition("\n")[0])
    elif report.skipped:
        outcomes[report.nodeid] = ("skipped", report.longrepr[2])
    elif report.when == "call":
        outcomes[report.nodeid] = ("passed", "")


def pytest_sessionfinish():
    (FOLDER / "outcomes.json").write_text(json.dumps(outcomes))
