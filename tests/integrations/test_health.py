"""What fails `treadle health`, and what does not."""

import json
import shutil
from contextlib import closing

from click.testing import CliRunner

from treadle import App, Concurrency
from treadle.cli import main
from treadle.stores.types import SECOND, ClaimRequest, LeaseOwner


def health(url, *arguments):
    return CliRunner().invoke(main, ["health", "--store", url, *arguments])


def status(url):
    return CliRunner().invoke(main, ["status", "--store", url]).output


def test_max_wait_and_status_pass_over_jobs_that_a_limit_holds(tmp_path):
    url = f"sqlite:///{tmp_path}/jobs.db"
    with closing(App(url)) as app:

        @app.task(name="work", limits=[Concurrency(2)])
        def work() -> None: ...

        app.worker().run(until_empty=True)
        about = {"host": "h", "pid": 1, "queues": None, "tasks": ["work"], "since": 0}
        owner = LeaseOwner("w", 3600 * SECOND, json.dumps(about))
        earlier = app.store.now() - 600 * SECOND
        app.store.clock = lambda: earlier
        app.enqueue_many(work.prepare() for _ in range(50))
        app.store.clock = None
        app.store.heartbeat(owner)
        assert "At least 2 jobs could start, and the oldest has waited 10 min" in status(url)
        assert "a job has waited" in health(url, "--max-wait", "5m").output
        app.store.exchange(owner, 1, [], [ClaimRequest(["work"], None, 50)])
        assert health(url, "--max-wait", "5m").exit_code == 0
        assert "Nothing needs attention" in status(url)


def test_a_disk_warns_when_it_is_low_and_fails_health_when_it_is_full(tmp_path, monkeypatch):
    url, usage = f"sqlite:///{tmp_path}/jobs.db", shutil.disk_usage(tmp_path)
    with closing(App(url)) as app:
        app.migrate()
    for free, warns, code in (1 << 30, False, 0), (30 << 20, True, 0), (4096, True, 1):
        monkeypatch.setattr(shutil, "disk_usage", lambda path, free=free: usage._replace(total=1 << 40, free=free))
        result = health(url)
        assert ("MB free" in result.output, result.exit_code) == (warns, code)
