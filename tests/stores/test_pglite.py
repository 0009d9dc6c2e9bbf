"""What is particular to PGlite: its Node process, its folder and its single session."""

import os
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import psycopg
import pytest
from faults.harness import TREADLE, is_alive
from support.servers.programs import program
from support.servers.shared import PGLITE_TEMPLATE, shared
from support.waiting import until

import treadle.stores.pglite
from treadle import App, IncompatibleStore, current_job

pytestmark = pytest.mark.usefixtures("node")
on_pglite = pytest.mark.parametrize("backend", ["pglite"], indirect=True)

OWNER = """
import os, sys, time
from treadle import App
app = App(sys.argv[1])
@app.task(name="double")
def double(n: int) -> int:
    return 2 * n
"""


def double(n: int) -> int:
    return 2 * n


@pytest.fixture(scope="module")
def template(tmp_path_factory, node) -> Path:
    """Copying a database is much quicker than creating one."""
    folder = shutil.copytree(shared.url(PGLITE_TEMPLATE), tmp_path_factory.mktemp("template") / "jobs")
    with closing(App(f"pglite:///{folder}")) as app:
        app.stats()
    return folder


@pytest.fixture
def unoptimised_node(tmp_path_factory, monkeypatch) -> None:
    """A Node that lives for a second would spend half of its CPU on optimising PostgreSQL's WebAssembly."""
    wrapper = tmp_path_factory.mktemp("bin") / "node"
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.quote(program("node"))} --liftoff-only "$@"\n')
    wrapper.chmod(0o700)
    monkeypatch.setenv("PATH", str(wrapper.parent), prepend=os.pathsep)


@pytest.fixture
def url(template, unoptimised_node, tmp_path) -> Iterator[str]:
    yield f"pglite:///{shutil.copytree(template, tmp_path / 'my jobs')}"
    shutil.rmtree(tmp_path / "my jobs")


@contextmanager
def owner(url: str, script: str) -> Iterator["subprocess.Popen[str]"]:
    """Another process, which ends when its input does."""
    command = [sys.executable, "-uc", f"{OWNER}{script}\nsys.stdin.read()", url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process


def nodes(url: str, parent: int | None = None) -> list[psutil.Process]:
    folder = str(Path(url.removeprefix("pglite:///")).resolve())
    return [each for each in psutil.Process(parent).children() if is_alive(each.pid) and folder in each.cmdline()]


def sockets(node: psutil.Process) -> Path:
    return Path(node.cmdline()[-1]).parent


def test_apps_on_one_folder_share_a_private_node_until_the_last_one_closes(url):
    with closing(App(url)) as first:
        assert nodes(url) == []
        job = first.task(double).enqueue(4)
        with closing(App(f"{url}/../my jobs")) as same, closing(App(url, namespace="other")) as other:
            assert (same.jobs.count(), other.jobs.count(), first.store.shared) == (1, 0, False)
        [node] = nodes(url)
        assert stat.S_IMODE((folder := sockets(node)).stat().st_mode) == 0o700
        assert node.net_connections("inet") == []
    assert (nodes(url), folder.exists()) == ([], False)
    with closing(first):
        first.worker().run(until_empty=True)
        assert job.result(0) == 8


@pytest.mark.parametrize(
    "afterwards",
    [
        "",
        "if not os.fork(): sys.stdin.read(); os._exit(0)",
        "with app.store.client.connection() as c: c.execute('DO $$BEGIN LOOP END LOOP; END$$')",
    ],
    ids=["idle", "forked", "busy"],
)
def test_node_ends_with_a_killed_owner_and_the_jobs_survive(url, afterwards):
    with owner(url, f"print(double.enqueue(4).id)\n{afterwards}") as process:
        id = process.stdout.readline().strip()
        node = nodes(url, process.pid)[0]
        folder, spent = sockets(node), node.cpu_times().user
        if "fork" in afterwards:
            until(lambda: len(psutil.Process(process.pid).children()) == 2)
        if "LOOP" in afterwards:
            until(lambda: node.cpu_times().user > spent + 1)
        process.kill()
        until(lambda: not is_alive(node.pid))
    assert not folder.exists()
    with closing(App(url)) as app:
        assert app.job(id).info().args == {"n": 4}


def test_a_killed_node_is_replaced_and_has_lost_nothing(url):
    with closing(App(url)) as app:
        task = app.task(double)
        jobs = [task.enqueue(n) for n in range(20)]
        [node] = nodes(url)
        node.send_signal(signal.SIGKILL)
        jobs.append(task.enqueue(20))
        app.worker().run(until_empty=True)
        assert [job.result(0) for job in jobs] == list(range(0, 42, 2))


def test_a_second_process_is_refused_until_the_first_ends(url):
    with closing(App(url)) as app:
        with owner(url, "print(double.enqueue(4).id)") as process:
            assert process.stdout.readline()
            with pytest.raises(IncompatibleStore, match=r"Another process .* one process"):
                app.stats()
        assert app.jobs.count() == 1


def test_a_forked_child_is_refused_and_disturbs_nothing(url):
    script = (
        "double.enqueue(1)\n"
        "if not os.fork():\n"
        "    try: double.enqueue(2)\n"
        "    except Exception as error: print(type(error).__name__)\n"
        "    sys.exit(app.close())\n"
        "os.wait()\n"
        "print(app.jobs.count())"
    )
    with owner(url, script) as process:
        assert process.communicate()[0].split() == ["IncompatibleStore", "1"]


def test_treadle_worker_explains_that_it_cannot_serve_it(tmp_path):
    (tmp_path / "tasks.py").write_text(OWNER.replace("sys.argv[1]", "'pglite:///jobs'"))
    done = subprocess.run([TREADLE, "worker", "tasks:app"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode
    assert "one process" in done.stderr


def test_without_node_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with closing(App(f"pglite:///{tmp_path}/jobs")) as app, pytest.raises(IncompatibleStore, match="Install Node"):
        app.stats()


@pytest.mark.parametrize(("name", "message"), [("", "other files"), ("notes.txt", "cannot use")])
def test_a_path_that_holds_something_else_is_left_alone(tmp_path, name, message):
    (tmp_path / "notes.txt").write_text("mine")
    with closing(App(f"pglite:///{tmp_path / name}")) as app, pytest.raises(IncompatibleStore, match=message):
        app.stats()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes.txt": "mine"}


def test_processes_that_install_at_once_share_one_copy(tmp_path):
    command = [sys.executable, "-c", "from treadle.stores.pglite.packages import *; print(installed_script())"]
    environment = {**os.environ, "TREADLE_CACHE_DIR": str(tmp_path)}
    processes = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    [script] = {process.communicate()[0].strip() for process in processes}
    [folder] = filter(Path.is_dir, tmp_path.iterdir())
    assert Path(script).parent == folder
    assert (folder / "node_modules/@electric-sql/pglite/package.json").exists()
    shutil.rmtree(folder)


def test_the_lock_file_pins_by_hash_and_names_no_host():
    text = (Path(treadle.stores.pglite.__file__).with_name("node") / "package-lock.json").read_text()
    assert ("sha512-" in text, "://" in text) == (True, False)


@on_pglite
def test_a_job_exists_only_if_its_transaction_commits_and_then_wakes_a_listener(app):
    task = app.task(double)
    with app.store.client.connection() as connection:
        with connection.transaction(force_rollback=True):
            task.using(tx=connection).enqueue(1)
        with closing(app.store.listen()) as listener:
            until(lambda: not listener.wait(0.1))
            with connection.transaction():
                task.using(tx=connection).enqueue(2)
            assert listener.wait(30)
    assert [info.args for info in app.jobs] == [{"n": 2}]


@on_pglite
def test_a_handler_completes_in_its_own_transaction(app, backend):
    ledger = f"ledger_{backend.namespace}"

    @app.task(name="credit")
    def credit(n: int) -> int:
        with app.store.client.connection() as connection, connection.transaction():
            connection.execute(f"INSERT INTO {ledger} VALUES (%s)", [n])
            current_job().progress(n)
            current_job().complete(n, tx=connection)
        return n

    with app.store.client.connection() as connection:
        connection.execute(f"CREATE TABLE {ledger} (n int)")
    jobs = [credit.enqueue(n) for n in range(30)]
    app.worker().run(until_empty=True)
    with app.store.client.connection() as connection:
        entries = [n for (n,) in connection.execute(f"SELECT n FROM {ledger} ORDER BY n")]
        connection.execute(f"DROP TABLE {ledger}")
    assert entries == [job.result(0) for job in jobs] == [job.info().progress for job in jobs] == list(range(30))


@on_pglite
def test_another_threads_job_never_joins_a_transaction_that_is_abandoned(app):
    task = app.task(double)
    app.stats()
    other = threading.Thread(target=task.enqueue, args=[2])
    with app.store.client.connection() as connection:
        connection.execute("BEGIN")
        task.using(tx=connection).enqueue(1)
        other.start()
        other.join(0.3)
        assert other.is_alive()
        connection.close()
    other.join()
    assert [info.args for info in app.jobs] == [{"n": 2}]


@on_pglite
def test_a_users_failing_statements_leave_the_session_usable(app):
    for statement in "SELECT 1 / %s", "SELEC %s":
        with pytest.raises(psycopg.DatabaseError), app.store.client.connection() as connection:
            connection.execute(statement, [0])
    with pytest.raises(psycopg.NotSupportedError, match="INSERT"), app.store.client.connection() as connection:
        connection.execute("COPY anything FROM STDIN")
    assert app.task(double).enqueue(1).info().state == "ready"


def test_dead_rows_are_vacuumed_and_the_log_is_checkpointed(url):
    progress = """SELECT vacuum_count > 0 AND redo_lsn > %s::pg_lsn
                  FROM pg_stat_user_tables, pg_control_checkpoint() WHERE relname = 'churn'"""
    with closing(App(url)) as app, app.store.client.connection() as connection:
        connection.autocommit = True
        connection.execute("CREATE TABLE churn (filler text)")
        [(start,)] = connection.execute("SELECT pg_current_wal_lsn()::text")

        def churn() -> bool:
            connection.execute("INSERT INTO churn SELECT repeat('x', 200) FROM generate_series(1, 20000)")
            connection.execute("DELETE FROM churn")
            return connection.execute(progress, [start]).fetchone()[0]

        assert until(churn, 90)
