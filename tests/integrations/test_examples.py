"""Runs the examples and the benchmarks as their users do."""

import os
import re
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from support.platforms import linux
from support.waiting import until

from treadle import App

ROOT = Path(__file__).parents[2]
DEMO = ROOT / "examples" / "find_duplicates.py"
PIPELINE = ROOT / "examples" / "pipeline.py"
FILES = 100

# What to pass each example to keep it short.
ARGUMENTS = {DEMO.name: [ROOT / "src" / "treadle" / "model"]}
SERVICE = ROOT / "examples" / "document_service.py"  # its own test runs it


def store_url(folder: Path) -> str:
    return f"sqlite:///{folder / 'jobs.db'}"


def start(folder: Path, *command: str | Path) -> subprocess.Popen[str]:
    env = {**os.environ, "TREADLE_URL": store_url(folder), "COLUMNS": "120"}
    return subprocess.Popen(
        [sys.executable, *command], cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process: subprocess.Popen[str], status: int = 0) -> str:
    try:
        output, _ = process.communicate(timeout=240)
    except subprocess.TimeoutExpired as late:
        pytest.fail(f"It did not end. It printed:\n{(late.output or b'').decode()}")
    finally:
        process.kill()
    assert process.returncode == status, output
    assert "Traceback" not in output, output
    return output


@pytest.fixture
def code(tmp_path: Path) -> Path:
    """Files that take a while to parse. One is broken, and the first and the last share a function."""
    folder = tmp_path / "code"
    folder.mkdir()
    for number in range(FILES - 1):
        (folder / f"m{number:03}.py").write_text(f"def f():\n    a = {number}\n" + "    a += a * 2\n" * 600)
    for name in "m000.py", f"m{FILES - 2:03}.py":
        with (folder / name).open("a") as file:
            file.write(f"def twin(a):  # in {name}\n    a += 1\n    a *= 2\n    return a\n")
    (folder / "broken.py").write_text("def (")
    return folder


@pytest.mark.parametrize("example", sorted({*ROOT.glob("examples/*.py")} - {SERVICE}), ids=lambda path: path.name)
def test_an_example_runs(example: Path, tmp_path: Path) -> None:
    assert finish(start(tmp_path, example, *ARGUMENTS.get(example.name, [])))


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)])
def test_the_demo_resumes_after_it_is_stopped(stop: signal.Signals, status: int, code: Path, tmp_path: Path) -> None:
    with closing(App(store_url(tmp_path))) as app:
        first = start(tmp_path, DEMO, code)
        try:
            until(lambda: app.stats().total_completed >= 3)
        finally:
            first.send_signal(stop)
        assert f"Enqueued {FILES} jobs" in finish(first, status)
        stats = app.stats()
        finished = stats.total_completed + stats.total_failed
        assert finished < FILES

        second = finish(start(tmp_path, DEMO, code))

        assert f"Resuming: {finished} of {FILES} jobs had finished." in second
        assert f"Files: {FILES}. Could not be parsed: 1. Functions with copies: 1." in second
        assert re.search(rf"m000\.py:603 twin.*\n.*m{FILES - 2:03}\.py:603 twin", second)
        assert app.stats().total_completed == FILES - 1


def test_the_demo_starts_afresh_once_it_has_finished(tmp_path: Path) -> None:
    (tmp_path / "only.py").write_text("answer = 42")

    for _ in range(2):
        assert finish(start(tmp_path, DEMO, tmp_path)).startswith("Enqueued 1 jobs")


def test_webhooks_arrive_in_order_and_within_each_customers_rate(tmp_path: Path) -> None:
    output = finish(start(tmp_path, ROOT / "examples" / "webhooks.py"))

    sent = [(event, "204") for event in "12345"]
    for customer, expected in ("acme", [sent[0], ("2", "503"), *sent[1:]]), ("globex", sent):
        arrivals = re.findall(rf"([\d.]+) s +{customer} +event (\d) +(\d+)", output)
        assert [(event, status) for _, event, status in arrivals] == expected
        # Two in each half second. Load can only make them later.
        assert all(float(seconds) >= number // 2 * 0.5 for number, (seconds, _, _) in enumerate(arrivals))


def test_the_document_service_keeps_an_import_from_delaying_others_or_passing_its_budget(tmp_path: Path) -> None:
    output = finish(start(tmp_path, SERVICE, "--import-jobs=2000", "--documents=12"))

    passed, late, refused = map(int, re.findall(r": (\d+)\.$", output, re.MULTILINE))
    assert passed <= 16  # the importer's weight, and the jobs of one claim
    assert refused == 0 or late > 0  # no budget can prevent a 429 once a request is later than its margin
    assert re.findall(r"(?:team|free) +(\d+) ", output) == ["3"] * 4


def test_the_pipeline_counts_every_document_and_skips_what_is_not_text(tmp_path: Path) -> None:
    (tmp_path / "inner").mkdir()
    (tmp_path / "a.txt").write_text("Treadle treadle, needle.")
    (tmp_path / "inner" / "b.md").write_text("A treadle and a needle and a bobbin.")
    (tmp_path / "binary.txt").write_bytes(b"\xff\xfe")

    output = finish(start(tmp_path, PIPELINE, tmp_path))

    assert "Read 2 of 3 documents. Commonest words: treadle (3), needle (2), bobbin (1)." in output


def test_cancelling_the_pipeline_cancels_its_children_and_its_dependant(tmp_path: Path) -> None:
    (tmp_path / "a.txt").write_text("treadle")
    with closing(App(store_url(tmp_path))) as app:
        app.queue("documents").pause()  # holds the pipeline at its fan-out
        process = start(tmp_path, PIPELINE, tmp_path)
        try:
            assert process.stdout and "%" in process.stdout.readline()  # it is watching, and ready for Ctrl-C
            until(lambda: app.jobs.filter(task="survey", state="waiting").count() == 1)
        finally:
            process.send_signal(signal.SIGINT)

        assert "Cancelled." in finish(process, 130)
        assert {info.task: info.state for info in app.jobs} == dict.fromkeys(
            ["survey", "count_words", "summarise"], "cancelled"
        )


def test_the_serverless_function_leaves_its_backlog_for_the_next_call(tmp_path: Path) -> None:
    output = finish(start(tmp_path, ROOT / "examples" / "serverless.py"))

    assert output.startswith("Out of time")  # the work cannot fit in one call, however fast the machine is
    assert output.endswith("Nothing is left. Sent: 80.\n")


def test_the_benchmarks_give_every_figure(tmp_path: Path) -> None:
    options = ["--jobs=200", "--rounds=1", "--parked=200", "--samples=2", "--idle=0.1", "--fan-in=20"]
    options += ["--crowd=200", "--tasks=5"]

    output = finish(start(tmp_path, ROOT / "benchmarks" / "run.py", *options))

    assert len(re.findall(r"^\| (Bulk|Single|Drain|Free|Parking|Fan-in|Idle).* \| \d", output, re.MULTILINE)) == 14
    assert len(re.findall(r"^\| (`import|Worker|One task|Beside|With|[\d,]+ jobs).* \| \d", output, re.MULTILINE)) == 10


@linux
def test_the_feature_benchmark_gives_a_share(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)

    output = finish(start(tmp_path, ROOT / "benchmarks" / "features.py", "sqlite", "--only=app", "--jobs=200"))

    assert re.findall(r"^\| (\w+) \| [\d,]+ \| \d+% ", output, re.MULTILINE) == ["plain", "app"]
