"""A Django project with Celery and Sentry under `manage.py treadle worker`, and the check of settings."""

import json
import math
import os
import subprocess
import sys

from celery import Celery, bootsteps, signals
from kombu.common import Broadcast

from treadle import App
from treadle.contrib.celery import adopt
from treadle.contrib.celery.lifecycle import Lifecycle
from treadle.contrib.celery.settings import report_settings

FILES = {
    "manage.py": """
import os, sys
os.environ.setdefault("DJANGO_SETTINGS_MODULE", "proj.settings")
if __name__ == "__main__":
    from django.core.management import execute_from_command_line
    execute_from_command_line(sys.argv)
""",
    "proj/__init__.py": "from .celery import app as celery_app",
    "proj/settings.py": """
from celery.schedules import crontab
INSTALLED_APPS = ["treadle.contrib.django", "shop"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}}
TIME_ZONE = "Asia/Tokyo"
CELERY_BROKER_URL = "memory://user:hunter2@/"
CELERY_WORKER_CONCURRENCY = 1
CELERY_WORKER_SEND_TASK_EVENTS = True
CELERY_BEAT_SCHEDULE = {
    "often": {"task": "shop.tasks.look", "schedule": 0.5},
    "yearly": {"task": "shop.tasks.look", "schedule": crontab(0, 0, "*", 1, 1)},
}
""",
    "proj/celery.py": """
import json, os
import sentry_sdk
from celery import Celery, signals
from sentry_sdk.integrations.celery import CeleryIntegration
from treadle.contrib import django as treadle_django
from treadle.contrib.celery import adopt

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "proj.settings")
app = Celery("proj")
adopt(app, treadle_django.app)
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()

def note(*what):
    with open("notes", "a") as file:
        file.write(json.dumps([os.getpid(), *what]) + "\\n")

for name in (
    "celeryd_init worker_init after_setup_logger after_setup_task_logger celeryd_after_setup worker_ready "
    "worker_process_init worker_shutting_down worker_process_shutdown worker_shutdown"
).split():
    getattr(signals, name).connect(lambda name=name, **_: note(name), weak=False, dispatch_uid=name)

class Transport(sentry_sdk.transport.Transport):
    def capture_envelope(self, envelope):
        for item in envelope.items:
            if item.type == "event":
                note("sentry", item.payload.json["exception"]["values"][0]["type"], item.payload.json["transaction"])

@signals.celeryd_init.connect
def start_sentry(**_):
    integrations = [CeleryIntegration()]
    sentry_sdk.init(transport=Transport(), integrations=integrations, default_integrations=False)
""",
    "shop/__init__.py": "",
    "shop/tasks.py": """
import os, signal
from celery import shared_task
from celery.utils.log import get_task_logger
from django.db import connection
from proj.celery import note, treadle_django

@shared_task
def look():
    note("look", connection.connection is None, [str(each.when) for each in treadle_django.app.schedules])
    connection.ensure_connection()
    get_task_logger(__name__).info("looked")
    if open("notes").read().count('"look"') == 2:
        os.kill(os.getppid(), signal.SIGTERM)
    raise KeyError("x")
""",
}


def test_a_django_projects_worker_sends_celerys_signals(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    env = {name: value for name, value in os.environ.items() if not name.startswith(("TREADLE", "SENTRY", "DJANGO"))}

    command = [sys.executable, "manage.py", "treadle", "worker"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60)

    assert done.returncode == 0, done.stderr
    notes = [json.loads(line) for line in (tmp_path / "notes").read_text().splitlines()]
    heard = {}
    for pid, name, *details in notes:
        heard.setdefault(pid, []).extend([] if details else [name])
    supervisor, *children = heard.values()
    set_up = ["celeryd_init", "worker_init", "after_setup_logger", "after_setup_task_logger", "celeryd_after_setup"]
    assert supervisor == [*set_up, "worker_ready", "worker_shutting_down", "worker_shutdown"]
    assert children == [[*set_up, "worker_process_init", "worker_process_shutdown"]] * 2
    said = [each[1:] for each in notes]
    assert [each for each in said if each[0] == "look"][:2] == [
        ["look", True, ["every 0.5 s", "0 0 1 1 * Asia/Tokyo"]]
    ] * 2
    assert ["sentry", "KeyError", "shop.tasks.look"] in said
    assert "1 x 11 jobs at once, up to 1 isolated" in done.stdout
    assert "Running jobs have as long as they need" in done.stderr
    assert "] shop.tasks.look[" in done.stderr
    assert done.stderr.count("Celery: ") == done.stderr.count("worker_send_task_events has no effect") == 1
    assert "hunter2" not in done.stdout + done.stderr


def adopted(**settings):
    celery = Celery(set_as_current=False, fixups=[], **settings)
    adopt(celery, App("memory://"))
    return celery


def defaults(celery, isolated=True):
    chosen = Lifecycle(celery, isolated=isolated).defaults()
    assert chosen.pop("grace") == math.inf
    return chosen


def test_the_pools_settings_are_the_workers_defaults():
    celery = adopted(worker_pool="solo", worker_max_tasks_per_child=7, worker_max_memory_per_child=2048)

    assert defaults(celery) == {"isolated": 1, "concurrency": 11, "max_jobs": 7, "max_memory": 2 * 2**20}
    assert defaults(adopted(worker_concurrency="auto")) == {}
    celery = adopted(worker_pool="gevent", worker_concurrency=500)
    assert (defaults(celery), defaults(celery, isolated=False)) == ({}, {"concurrency": 500})


def test_a_concurrency_that_only_greenlets_could_have_is_no_count_of_processes(caplog):
    celery = adopted(worker_concurrency=5000)
    report_settings(celery)

    assert (defaults(celery), defaults(celery, isolated=False)) == ({}, {"concurrency": 5000})
    assert ["worker_concurrency" in each for each in caplog.messages] == [True]
    assert defaults(adopted(worker_concurrency=32))["isolated"] == 32


def test_the_soft_shutdown_timeout_is_the_grace_where_sigterm_means_a_cold_shutdown(monkeypatch, caplog):
    celery = adopted(worker_soft_shutdown_timeout=7)
    report_settings(celery)
    assert defaults(celery) == {}

    monkeypatch.setenv("REMAP_SIGTERM", "SIGQUIT")
    report_settings(celery)
    assert Lifecycle(celery, isolated=True).defaults() == {"grace": 7}
    assert ["worker_soft_shutdown_timeout" in each for each in caplog.messages] == [True]


def test_only_what_is_not_honoured_is_named(caplog):
    report_settings(adopted(worker_prefetch_multiplier=1, broker_transport_options={"visibility_timeout": 9}))
    assert caplog.messages == []

    class Probe(bootsteps.Step):
        pass

    def receiver(**_):
        pass

    celery = adopted(worker_pool="gevent", worker_agent="hunter2", task_queues=[Broadcast("everyone")])
    celery.steps["consumer"].add(Probe)
    celery.task(receiver, name="batched", Strategy="batches:Strategy", shared=False)
    for signal in signals.heartbeat_sent, signals.beat_init:
        signal.connect(receiver)
    report_settings(celery)
    for signal in signals.heartbeat_sent, signals.beat_init:
        signal.disconnect(receiver)

    named = ["worker_agent", "worker_pool", "everyone", "Probe", "batched", "heartbeat_sent", "beat_init"]
    assert [word for line in caplog.messages for word in named if word in line] == named
    assert "hunter2" not in caplog.text
