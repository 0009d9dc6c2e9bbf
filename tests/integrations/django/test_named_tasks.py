"""Django's tasks under their own names, on Django 6 and on the backport."""

import sys

import pytest

from .environment import python_with_django_6
from .test_project import Project

SETTINGS = """
from treadle import Concurrency, Every, Unique
INSTALLED_APPS = ["treadle.contrib.django", "lab", "django.contrib.auth", "django.contrib.contenttypes"]
MIDDLEWARE, ROOT_URLCONF = [], None
DATABASES["default"]["TEST"] = {"NAME": BASE_DIR / "test_db.sqlite3"}
DATABASES["other"] = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
OF_TASKS = {
    "lab.named.send": {"attempts": 3, "limits": [Concurrency(1, per="user")]},
    "lab.named.report": {"dedupe": Unique(), "schedule": Every(3600, args={"kind": "hourly"})},
    "lab.named.outstay": {"timeout": 0.05, "logs": True},
    "lab.named.threaded": {"isolated": False},
}
TASKS = {"default": {"BACKEND": "treadle.contrib.django.Backend", "QUEUES": [], "OPTIONS": {"TASKS": OF_TASKS}}}
"""


@pytest.fixture(autouse=True)
def no_outer_settings(monkeypatch):
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE", raising=False)


def test_the_scenarios_on_django_6(tmp_path):
    project = Project(python_with_django_6(), tmp_path).start()
    project.configure(SETTINGS)
    assert "Ran 16 tests" in project.manage("test", "lab.named_scenarios")


def test_a_worker_discovers_and_isolates_the_backports_tasks(tmp_path):
    project = Project(sys.executable, tmp_path).start()
    project.configure(SETTINGS)
    source = (tmp_path / "lab/named.py").read_text().replace("django.tasks", "django_tasks")
    (tmp_path / "lab/named.py").write_text(source)
    (tmp_path / "mysite/elsewhere.py").write_text(source)  # in no app, and in no setting
    (tmp_path / "mysite/newer.py").write_text(source)
    script = """
import os, subprocess, sys
from lab import named
from mysite import elsewhere, newer
named.be_heard_slowly.using(priority=1).enqueue()  # just before the crash, in its process
made = [each.enqueue() for each in (named.crash, elsewhere.on_main_thread, named.threaded, newer.threaded)]
os.remove(newer.__file__)  # so the worker is of an older release
subprocess.run([sys.executable, "manage.py", "treadle", "worker", "--until-empty", "--isolated=1"], check=True)
for each in made:
    each.refresh()
print([each.return_value if each.status == "SUCCESSFUL" else str(each.status) for each in made])
"""
    output = project.shell(script)
    assert "['FAILED', True, False, 'READY']" in output
    assert "heard" in output.splitlines()
