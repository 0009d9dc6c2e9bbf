"""A ledger that is written with tx= gets each entry once, however often its workers are killed."""

import os
import runpy
import signal
import subprocess
import sys
from contextlib import closing

import pytest
from support.waiting import until

ENTRIES = 60
LEDGER = """
import os, signal, sqlite3, psycopg
from contextlib import closing
from treadle import App, current_job

URL, NAMESPACE = {url!r}, {namespace!r}
TABLE = "ledger" if URL.startswith("sqlite") else NAMESPACE + ".ledger"
app = App(URL, namespace=NAMESPACE)

def connect():
    if URL.startswith("sqlite"):
        return sqlite3.connect(URL.removeprefix("sqlite:///"), timeout=30)
    return psycopg.connect(URL)

def die_at(point, entry):
    if entry % 20 == point and not os.path.exists(marker := f"died-{{entry}}"):
        open(marker, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)

@app.task(attempts=100)
def book(entry: int) -> None:
    with closing(connect()) as tx:
        tx.execute(f"INSERT INTO {{TABLE}} VALUES ({{entry}})")
        die_at(1, entry)
        current_job().complete(tx=tx)
        die_at(2, entry)
        tx.commit()
        die_at(3, entry)

def insert(tx, entry):
    tx.execute(f"INSERT INTO {{TABLE}} VALUES ({{entry}})")

@app.task(attempts=100)
def book_in_steps() -> None:
    for entry in range(2, 5):
        with closing(connect()) as tx:
            current_job().using(tx=tx).step(f"book {{entry}}", insert, tx, entry)
            die_at(2, entry)
            tx.commit()
            die_at(3, entry)

if __name__ == "__main__":
    app.worker(concurrency=4, lease=0.5).run(until_empty=True)
"""


@pytest.mark.parametrize("backend", ["sqlite", "postgres"], indirect=True)
def test_each_entry_is_booked_exactly_once(backend, tmp_path):
    script = tmp_path / "ledger.py"
    script.write_text(LEDGER.format(url=backend.url, namespace=backend.namespace))
    ledger = runpy.run_path(str(script))
    with closing(ledger["app"]) as app, closing(ledger["connect"]()) as connection:
        app.enqueue_many(ledger["book"].prepare(entry) for entry in range(ENTRIES))
        connection.execute(f"CREATE TABLE {ledger['TABLE']} (entry integer)")
        connection.commit()
        codes = []

        def work():
            codes.append(subprocess.run([sys.executable, script], cwd=tmp_path, timeout=60).returncode)
            return codes[-1] != -signal.SIGKILL

        until(work, 100)
        assert (codes[-1], len(codes) > 3) == (0, True)
        # A death after a commit is not certain: a neighbour's may come first, and the job never runs again.
        assert {f"died-{entry}" for entry in range(ENTRIES) if entry % 20 in (1, 2)} <= set(os.listdir(tmp_path))
        assert sorted(connection.execute(f"SELECT entry FROM {ledger['TABLE']}")) == [(n,) for n in range(ENTRIES)]
        assert app.stats().counts["completed"] == ENTRIES


@pytest.mark.parametrize("backend", ["sqlite", "postgres"], indirect=True)
def test_each_steps_entry_is_booked_exactly_once(backend, tmp_path):
    script = tmp_path / "ledger.py"
    script.write_text(LEDGER.format(url=backend.url, namespace=backend.namespace))
    ledger = runpy.run_path(str(script))
    with closing(ledger["app"]), closing(ledger["connect"]()) as connection:
        job = ledger["book_in_steps"].enqueue()
        connection.execute(f"CREATE TABLE {ledger['TABLE']} (entry integer)")
        connection.commit()
        codes = [subprocess.run([sys.executable, script], cwd=tmp_path, timeout=30).returncode for _ in range(3)]
        assert (codes, job.info().state) == ([-signal.SIGKILL] * 2 + [0], "completed")
        assert sorted(connection.execute(f"SELECT entry FROM {ledger['TABLE']}")) == [(2,), (3,), (4,)]
