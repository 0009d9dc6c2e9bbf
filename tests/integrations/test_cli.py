"""The command line, as someone on call uses it."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.waiting import until

from treadle import App, Concurrency, Every, Ordered, Signal, current_job
from treadle.cli import main

on_one_store = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
on_each_engine = pytest.mark.parametrize("backend", ["sqlite", "postgres", "redis"], indirect=True)


@pytest.fixture
def broken():
    return {"bad"}


@pytest.fixture
def send(app, broken):
    @app.task(attempts=1, limits=[Ordered(per="to")], schedule=Every(3600, args={"to": "", "text": ""}))
    def send(to: str, text: str) -> str:
        if text in broken:
            raise ConnectionError("[red]refused\x1b[2J")
        return text

    app.worker().run_once()
    return send


@pytest.fixture
def treadle(backend):
    def run(*arguments, code=0, input=None):
        where = ["--store", backend.url, "--namespace", backend.namespace]
        result = CliRunner().invoke(main, [*map(str, arguments), *where], input=input, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return [json.loads(line) for line in result.stdout.splitlines()] if "--json" in arguments else result.output

    return run


@on_each_engine
def test_a_dead_job_that_blocks_a_key_is_found_and_mended(app, send, broken, treadle):
    dead, behind = send.enqueue("acme", "bad"), send.enqueue("acme", "good")
    app.worker().drain(30)
    assert dead.id in treadle("stats")
    assert f"job {dead.id} is ahead, and is failed" in treadle("jobs", "list", "--state", " Ready")
    shown = treadle("jobs", "show", dead.id)
    assert ("Traceback" in shown, "[red]refused\\x1b[2J" in shown) == (True, True)
    broken.clear()
    assert "Retried 1 job." in treadle("jobs", "retry", "--error", "connectionerror", input="y\n")
    app.worker().drain(30)
    assert behind.result(0) == "good"


@on_one_store
def test_a_job_whose_result_was_not_stored_is_shown_and_moved(app, treadle, tmp_path):
    @app.task
    def pair():
        return 1, 2

    job = pair.enqueue()
    app.worker().run_once()
    [record] = treadle("jobs", "list", "--json")
    assert (record["result"], record["result_error"]) == (None, job.info().result_error)
    assert "Annotate it as tuple[int, int]" in treadle("jobs", "show", job.id)
    treadle("export", tmp_path / "moved")
    url = f"sqlite:///{tmp_path}/other.db"
    assert CliRunner().invoke(main, ["import", str(tmp_path / "moved"), "--store", url]).exit_code == 0
    with closing(App(url)) as other:
        assert other.job(job.id).info().result_error == record["result_error"]


@on_each_engine
def test_a_queue_with_no_worker_is_found_and_mended(app, send, treadle):
    id = treadle("enqueue", "send", '{"to": "a"}', "--arg", "text=hi", "--queue", "lost").strip()
    assert "no worker for send" in treadle("queues")
    assert "Unhealthy: no worker" in treadle("health", "--worker", code=1)
    assert treadle("queues", "pause", "lost", "--json")[0]["paused"] is True
    assert treadle("jobs", "retry", id, "--to-queue", "default", "--json") == [{"changed": 1}]
    moved = ("jobs", "move", id, "--to-queue")
    assert "which is in that queue" in treadle(*moved, "default", code=1)
    assert "Moved 1 job" in treadle(*moved, "lost")
    assert "Moved 1 job" in treadle("jobs", "move", "--queue", "lost", "--to-queue", "default", "--yes")
    with app.worker(queues=["default"]):
        assert app.job(id).result(30) == "hi"
        assert "Healthy" in treadle("health", "--worker", "--max-wait", "1h")
        assert [each["pid"] for each in treadle("workers", "--json")] == [os.getpid()]
        assert "every 3600 s" in treadle("schedules")
    assert treadle("stats", "--json")[0]["total_completed"] == 1
    assert "Archived 1 job" in treadle("jobs", "archive", id)
    assert "which is archived already" in treadle("jobs", "archive", id, code=1)


@on_one_store
def test_a_bulk_action_asks_first(send, treadle):
    for text in "ab":
        send.enqueue("a", text)
    assert "Remove 2 jobs?" in treadle("jobs", "remove", "--all", input="", code=1)
    assert treadle("jobs", "fail", "--arg", "text=a", "--since", "1h", "--yes") == "Failed 1 job.\n"
    assert [each["state"] for each in treadle("jobs", "list", "--json")] == ["ready", "failed"]
    assert treadle("jobs", "remove", "--all", "--yes") == "Removed 2 jobs.\n"


@on_one_store
def test_a_file_is_enqueued_all_or_none(send, treadle, tmp_path):
    file = tmp_path / "jobs.jsonl"
    good = '\ufeff{"task": "send", "args": {"to": "a", "text": "é"}, "priority": 2}\r\n\r\n'
    file.write_text(good + '{"task": "send", "args": {"too": "a"}}\r\n', newline="")
    assert "Line 3 of" in treadle("enqueue", "--file", file, code=1)
    assert "Item 1 of" in treadle("enqueue", "--file", "-", input="[\n{}\n]", code=1)
    assert send.jobs.count() == 0
    file.write_text(good, newline="")
    assert treadle("enqueue", "--file", file) == "Enqueued 1.\n"
    assert treadle("enqueue", "send", "--file", "-", input='{"to": "b", "text": ""}') == "Enqueued 1.\n"
    assert [(each.args["text"], each.priority) for each in send.jobs] == [("", 0), ("é", 2)]


@on_one_store
def test_cancel_reaches_upstream(send, treadle):
    first = send.enqueue("a", "hi")
    treadle("jobs", "cancel", send.using(after=[first]).enqueue("b", "hi").id, "--upstream")
    assert first.info().state == "cancelled"


@on_one_store
@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["jobs", "list", "--state", "faild"], 1, "Did you mean 'failed'"),
        (["jobs", "list", "--since", "2030-01-01"], 2, "no time zone"),
        (["jobs", "show", "nope"], 1, "no job 'nope'"),
        (["jobs", "cancel"], 2, "either job ids"),
        (["jobs", "cancel", "--all", "--upstream"], 2, "takes job ids"),
        (["enqueue", "sned"], 1, "Did you mean 'send'"),
        (["enqueue", "send", "{to: 1}"], 1, "not JSON"),
        (["queues", "pause", "nope"], 1, "no queue 'nope'"),
    ],
)
def test_a_mistake_gets_one_line(send, treadle, arguments, code, message):
    [line] = treadle(*arguments, code=code).splitlines()
    assert message in line


@pytest.mark.parametrize("scheme", ["sqlite", "pglite"])
def test_reading_creates_no_store(tmp_path, scheme):
    result = CliRunner().invoke(main, ["--store", f"{scheme}:///{tmp_path}/typo", "stats"])
    assert (result.exit_code, "There is no store at" in result.output, list(tmp_path.iterdir())) == (1, True, [])


@pytest.mark.parametrize("backend", ["sqlite", "postgres", "redis", "broadcast"], indirect=True)
def test_a_mistyped_namespace_fails_and_creates_nothing(app, backend, treadle, tmp_path):
    app.migrate()
    assert "Healthy" in treadle("health")
    for words in (
        ["health", "--store", backend.url],
        ["export", f"{tmp_path}/jobs.jsonl", "--store", backend.url],
        ["copy", backend.url, f"sqlite:///{tmp_path}/copy.db"],
        ["stats", "--store", backend.url],
    ):
        result = CliRunner().invoke(main, [*words, "--namespace", backend.namespace + "x"], catch_exceptions=False)
        assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
        assert "treadle migrate" in result.output


@pytest.mark.parametrize("backend", ["broadcast"], indirect=True)
def test_a_mistyped_broadcast_name_creates_nothing(backend, treadle):
    assert "treadle migrate" in treadle("health", code=1)
    roots = Path("/dev/shm"), Path(tempfile.gettempdir())
    assert [path for root in roots for path in root.glob(f"treadle*/{backend.namespace}*")] == []


@pytest.mark.parametrize("backend", ["redis", "broadcast"], indirect=True)
def test_a_store_that_needs_no_set_up_is_made_by_an_app_that_may_not_migrate(backend, treadle):
    with closing(App(backend.url, namespace=backend.namespace, migrate=False)) as app:
        app.queue("mail").pause()
    assert "Healthy" in treadle("health")


def test_migrate_creates_a_store(tmp_path):
    for command, said in ("migrate", "up to date"), ("stats", "No queue has had a job"):
        assert said in CliRunner().invoke(main, ["--store", f"sqlite:///{tmp_path}/new.db", command]).output


@on_one_store
@pytest.mark.skipif(os.name != "posix", reason="It needs a pseudo-terminal.")
def test_a_narrow_terminal_folds_no_cell(send, backend):
    send.using(queue="monthly-customer-reports").enqueue("a", "b")
    screen, terminal = os.openpty()
    where = "--store", backend.url, "--namespace", backend.namespace
    env = os.environ | {"COLUMNS": "80", "TERM": "dumb"}
    subprocess.run([sys.executable, "-m", "treadle", "queues", *where], stdout=terminal, env=env, check=True)
    os.close(terminal)
    with open(screen, "rb") as output:
        headings, row, note = (output.readline().decode().rstrip() for _ in range(3))
    assert headings.split() == ["Queue", "Ready", "Oldest"]
    assert (row.split()[:2], note) == (["monthly-customer-reports", "1"], "  no worker for send")


def test_a_reloading_worker_runs_the_new_code_and_logs_json(tmp_path):
    source = (
        "import logging, treadle\napp = treadle.App('sqlite:///jobs.db')\n"
        "@app.task(schedule=treadle.Every(0.2, args={'secret': 'hunter2'}))\n"
        "def speak(secret: str): logging.getLogger('mine').info('WORD')\n"
    )
    (tmp_path / "jobs.py").write_text(source.replace("WORD", "first"))
    command = [sys.executable, "-B", "-m", "treadle", "worker", "jobs", "--reload", "--log-format", "json"]
    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, cwd=tmp_path, stderr=log) as process:
        try:
            until(lambda: '"first"' in (tmp_path / "log").read_text(), 45)
            (tmp_path / "jobs.py").write_text(source.replace("WORD", "second"))
            until(lambda: '"second"' in (tmp_path / "log").read_text(), 45)
        finally:
            process.terminate()
    text = (tmp_path / "log").read_text()
    record = next(json.loads(line) for line in text.splitlines() if '"second"' in line)
    assert (process.returncode, record["task"], record["attempt"], "hunter2" in text) == (0, "speak", 1, False)
    assert len(record["job_id"]) == 28


@on_one_store
def test_two_apps_with_one_task_name_are_reported_and_a_name_is_released(app, treadle):
    for turn in range(6):
        other = App(app.store)
        other.task(lambda: None, name="cleanup", attempts=1 + turn % 2)
        other.worker().run_once()
    for command in "health", "stats":
        assert "The task 'cleanup' keeps changing back" in treadle(command)
    assert len(treadle("health", "--json")[0]["warnings"]) == 1
    named = App(app.store, name="shop")
    named.task(lambda: None, name="cleanup")
    named.worker().run_once()
    assert treadle("health", "--json") == [{"healthy": True, "problems": []}]
    assert "Released cleanup." in treadle("release", "cleanup")
    assert "No app holds" in treadle("release", "cleanup", code=1)


@on_each_engine
def test_limits_are_listed_set_paused_resumed_and_reset(app, treadle):
    @app.task(limits=[Concurrency(1, per="customer", name="api"), Concurrency(1, per="either", name="loose")])
    def call(customer: int, either: int | str) -> None: ...

    def changed():
        listed = treadle("limits", "--json")
        return [(each["limit"], each["key"], each["override"], each["paused"]) for each in listed if each["key"]]

    app.worker().run_once()
    assert [(each["limit"], each["declared"]) for each in treadle("limits", "--json")] == [("api", 1), ("loose", 1)]
    assert "for key 42" in treadle("limits", "set", "api", 5, "--key", 42)
    assert "paused, ending in 10 min" in treadle("limits", "pause", "api", "--key", 7, "--for", "10m")
    assert "--key-json" in treadle("limits", "set", "loose", 2, "--key", 42, code=1)
    treadle("limits", "set", "loose", 2, "--key-json", '"42"')
    assert changed() == [("api", "7", None, True), ("api", "42", 5, False), ("loose", '"42"', 2, False)]
    assert "Did you mean 'api'" in treadle("limits", "list", "apy", code=1)
    assert "takes no --for" in treadle("limits", "set", "api", 5, "--for", "1h", code=2)
    treadle("limits", "resume", "api", "--key", 7)
    treadle("limits", "reset", "api", "--key", 42)
    treadle("limits", "reset", "loose", "--all-keys")
    assert changed() == []


@on_one_store
def test_a_value_is_sent_to_a_job_that_waits(app, treadle):
    @app.task
    def refund() -> int:
        return current_job().wait("amount", Signal("amount", int))

    job = refund.enqueue()
    app.worker().drain(30)
    assert "signal 'amount'" in treadle("jobs", "show", job.id)
    assert "double quotes" in treadle("jobs", "send", job.id, "amount", "five", code=2)
    assert "missing" in treadle("jobs", "send", "missing", "amount", 5, code=1)
    assert "takes int" in treadle("jobs", "send", job.id, "amount", '"five"', code=1)
    assert "Did you mean 'amount'?" in treadle("jobs", "send", job.id, "amuont", 5)
    assert "logs=True" in treadle("jobs", "logs", job.id)
    assert treadle("jobs", "send", job.id, "amount", -5, "--id", "a", "--json") == [{"sent": True}]
    assert "'a' before" in treadle("jobs", "send", job.id, "amount", 6, "--id", "a", code=1)
    app.worker().drain(30)
    assert job.result(0) == -5
