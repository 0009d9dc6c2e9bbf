"""Celery's tasks under `treadle worker`, where a process can die or be stopped."""

import importlib
import subprocess
import sys

import pytest
from celery.exceptions import TaskRevokedError, TimeLimitExceeded, WorkerLostError
from support.waiting import until

PROJECT = """
import os, pathlib, time
from celery import Celery
from treadle import App
from treadle.contrib.celery import adopt

here = pathlib.Path(__file__).parent
celery, app = Celery("p", fixups=[]), App(f"sqlite:///{here}/jobs.db")
celery.conf.task_track_started = True
adopt(celery, app)

@celery.task(name="sleep")
def sleep():
    time.sleep(60)

@celery.task(name="crash")
def crash():
    os._exit(3)

@celery.task(name="note")
def note(request, error, traceback):
    (here / request.id).write_text(type(error).__name__)

@celery.task(name="late", bind=True, acks_late=True)
def late(self):
    time.sleep(60)
"""


def test_limits_a_terminate_a_crash_and_a_stop(tmp_path, monkeypatch):
    (tmp_path / "stopped_project.py").write_text(PROJECT)
    monkeypatch.syspath_prepend(tmp_path)
    project = importlib.import_module("stopped_project")
    celery, errback = project.celery, project.note.s()
    soft = project.sleep.apply_async(soft_time_limit=0.05)
    hard = project.sleep.apply_async(time_limit=0.05, link_error=errback)
    running, late = project.sleep.delay(), project.late.delay()
    command = [sys.executable, "-m", "treadle", "worker", "stopped_project:app", "--isolated=1", "--grace=0"]
    with subprocess.Popen([*command, "--processes=1"], cwd=tmp_path) as worker:
        try:
            assert type(soft.get(timeout=30, propagate=False)).__name__ == "SoftTimeLimitExceeded"
            with pytest.raises(TimeLimitExceeded):
                hard.get(timeout=30)
            until(lambda: running.state == "STARTED")
            [[active]] = celery.control.inspect().active().values()
            assert (active["id"], active["name"], len(celery.control.ping())) == (running.id, "sleep", 1)
            [registered] = celery.control.inspect().registered().values()
            assert registered == ["crash", "late", "note", "sleep"]
            crash = project.crash.apply_async(link_error=errback, priority=9)
            running.revoke(terminate=True)
            with pytest.raises(TaskRevokedError, match="terminated"):
                running.get(timeout=30)
            with pytest.raises(WorkerLostError):
                crash.get(timeout=30)
            until(lambda: late.state == "STARTED")
        finally:
            worker.terminate()
    assert [(tmp_path / each.id).read_text() for each in (hard, crash)] == ["TimeLimitExceeded", "WorkerLostError"]
    project.app.worker(tasks=["celery.report_ending"]).run(until_empty=True)
    assert [job.state for job in project.app.jobs.filter(task="late")] == ["ready"]
    project.app.close()
