"""A test run stays away from the real store, and production does not."""

import subprocess
import sys
from pathlib import Path

import pytest

from .test_project import Project, no_outer_settings  # noqa: F401

FUNCTIONS = """
import pytest
from lab.leaks import Flushed, RolledBack, Simple, leave_a_job

@pytest.mark.parametrize("turn", range(2))
@pytest.mark.parametrize("fixture", ["tmp_path", "db", "transactional_db"])
def test_function(request, fixture, turn):
    request.getfixturevalue(fixture)
    leave_a_job()

@pytest.mark.django_db
def test_the_database_is_made():
    pass
"""


@pytest.fixture
def project(tmp_path: Path) -> Project:
    project = Project(sys.executable, tmp_path).start()
    (tmp_path / "mysite/__init__.py").write_text("from treadle.contrib.django import app")  # as a celery.py would
    project.configure("INSTALLED_APPS += ['treadle.contrib.django', 'lab']")
    project.configure("TASKS = {'default': {'BACKEND': 'treadle.contrib.django.Backend', 'OPTIONS': (options := {})}}")
    return project


def enqueue_at_start(project: Project) -> None:
    (project.folder / "lab/models.py").write_text("from .tasks import acount; acount.enqueue()")
    project.configure("DATABASES['default']['TEST'] = {'NAME': BASE_DIR / 'test_db.sqlite3'}")


def run(project: Project, *args: str) -> str:
    done = subprocess.run([project.python, *args], cwd=project.folder, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


GET_IN_ATOMIC = """
from celery import Celery
from django.db import transaction
from treadle import TreadleError
from treadle.contrib.celery import adopt
from treadle.contrib.django import app

celery = Celery("shop")
adopt(celery, app)
app.migrate()
celery.backend.mark_as_done("finished", 7)
with transaction.atomic():
    try:
        print(celery.AsyncResult("finished").get())
        celery.AsyncResult("unfinished").get(timeout=30)
    except TreadleError as error:
        print(error)
"""


def test_celerys_get_is_refused_under_sqlites_write_lock(project: Project) -> None:
    assert project.shell(GET_IN_ATOMIC).startswith("7\nTask unfinished cannot end while this transaction")


WAITS_IN_ATOMIC = """
from django.db import transaction
from treadle import Signal, current_job
from treadle.contrib.django import app

idle = app.task(lambda: None, name="idle")
waits = {
    "gather": lambda: current_job().gather("it", [idle.prepare()]),
    "sleep": lambda: current_job().sleep("it", 60),
    "wait": lambda: current_job().wait("it", Signal("go", int)),
}
inside = app.task(lambda kind: transaction.atomic(waits[kind])(), name="inside")
surrounded = app.task(lambda: waits["gather"](), name="surrounded")
app.migrate()
jobs = [inside.enqueue(kind) for kind in waits]
app.worker().run_once()
print(*[error.type for job in jobs for error in job.info().errors], app.jobs.cancel())

@app.middleware
def in_transaction(job):
    with transaction.atomic():
        yield

job = surrounded.enqueue()
app.worker().run(until_empty=True)
print(job.result(0), job.info().errors)
"""


def test_a_wait_that_its_own_unwinding_rolls_back_fails_the_attempt(project: Project) -> None:
    assert project.shell(WAITS_IN_ATOMIC).startswith(f"{'StepNotCommitted ' * 3}3\n[None] []")


def test_djangos_runner_leaves_a_url_alone(project: Project) -> None:
    enqueue_at_start(project)
    project.configure("options['URL'] = 'sqlite:///jobs.db'")
    assert "Ran 8 tests" in project.manage("test", "lab.leaks", "--parallel=2")
    assert not [*project.folder.glob("jobs.db*"), *project.folder.glob("db.sqlite3*")]


def test_pytest_leaves_the_database_alone(project: Project, monkeypatch: pytest.MonkeyPatch) -> None:
    enqueue_at_start(project)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (project.folder / "test_it.py").write_text(FUNCTIONS)
    assert "13 passed" in run(
        project, "-m", "pytest", "-p", "pytest_django.plugin", "--ds=mysite.settings", "test_it.py"
    )
    assert not list(project.folder.glob("db.sqlite3*"))


def test_production_gets_its_settings_and_a_safe_sqlite_file(project: Project) -> None:
    project.configure("options |= {'DEFAULTS': {'queue': 'slow'}, 'LIFESPAN': '__main__.lifespan', 'MIGRATE': False}")
    assert "all checked" in run(project, "-m", "lab.production", "test")
