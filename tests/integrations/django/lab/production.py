"""Run as `python -m lab.production test`, on a stock project's SQLite file. Much about it looks like a test run."""

import os
import sqlite3
import threading
import time
from contextlib import closing
from pathlib import Path

import django
import django.test.utils
import pytest  # noqa: F401
from django.core.management import call_command
from django.db import connection, transaction

from treadle import IncompatibleStore, current_job
from treadle.contrib.django import app
from treadle.stores.sqlite.database import WAL_LIMIT

ended = []


def lifespan(app):
    from django.contrib.auth.models import User

    yield User.objects.count()
    ended.append(User.objects.count())


@app.task  # before the settings are read
def resources() -> int:
    return current_job().resources


def check_settings():
    try:
        resources.enqueue()
        raise AssertionError("MIGRATE is off")
    except IncompatibleStore:
        call_command("migrate", verbosity=0)
    job = resources.enqueue()
    call_command("flush", interactive=False)
    assert (app.store.description.endswith("db.sqlite3"), job.info().queue) == (True, "slow")
    app.worker().run(until_empty=True)
    assert (job.result(0), ended) == (0, [0])
    assert "DJANGO_ALLOW_ASYNC_UNSAFE" not in os.environ


def check_a_read_before_a_write(run):
    with transaction.atomic():
        run("SELECT * FROM notes").fetchall()
        (other := threading.Thread(target=resources.enqueue)).start()
        other.join(0.1)
        run("INSERT INTO notes VALUES (1)")
    other.join()


def check_the_log(run):
    assert run("PRAGMA wal_autocheckpoint").fetchall() == [(0,)]
    with closing(sqlite3.connect("db.sqlite3")) as idle:  # or the last connection's close would remove the log
        idle.execute("SELECT * FROM notes").fetchall()
        for _ in range(3):
            run("INSERT INTO notes VALUES (zeroblob(%s))", [WAL_LIMIT])
            time.sleep(0.06)
        assert Path("db.sqlite3-wal").stat().st_size < 1.5 * WAL_LIMIT


def check_own_settings_win():
    connection.close()
    connection.settings_dict["OPTIONS"] = {
        "transaction_mode": "DEFERRED",
        "timeout": 2,
        "init_command": "PRAGMA wal_autocheckpoint = 7",
    }
    found = [
        connection.cursor().execute(f"PRAGMA {name}").fetchone() for name in ("busy_timeout", "wal_autocheckpoint")
    ]
    assert (found, connection.transaction_mode) == ([(2000,), (7,)], "DEFERRED")


if __name__ == "__main__":
    os.environ |= {"DJANGO_SETTINGS_MODULE": "mysite.settings", "PYTEST_VERSION": "9"}
    django.setup()
    django.test.utils.setup_test_environment()
    check_settings()
    execute = connection.cursor().execute
    execute("CREATE TABLE notes (body)")
    check_a_read_before_a_write(execute)
    check_the_log(execute)
    check_own_settings_win()
    print("all checked")
