import json
import re
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families
from support.servers.programs import program

from treadle import App, Backoff, Concurrency, Every, Fail
from treadle.stores.types import SECOND, ClaimRequest, LeaseOwner
from treadle.web.metrics import QueueCollector, render

ROOT = Path(__file__).parents[2]
RULES = ROOT / "examples/prometheus/alerts.yml"


def scrape(app: App) -> dict[tuple[str, ...], float]:
    body, content_type = render(app)
    assert content_type.startswith("text/plain")
    families = text_string_to_metric_families(body.decode())
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_a_scrape_counts_each_queue() -> None:
    app = App("memory://")

    @app.task
    def check(n: int) -> None:
        if n < 0:
            raise Fail("negative")

    app.enqueue_many(check.prepare(n) for n in (1, 2, -1))
    app.worker().run(until_empty=True)
    check.using(queue="held").enqueue(3)
    app.queue("held").pause()

    found = scrape(app)
    assert found["treadle_jobs", "default", "failed"] == found["treadle_jobs_failed_total", "default"] == 1
    assert found["treadle_jobs_completed_total", "default"] == found["treadle_run_seconds_count", "default"] == 2
    assert found["treadle_attempts_started_total", "default"] == found["treadle_wait_seconds_count", "default"] == 3
    assert found["treadle_run_seconds_sum", "default"] == pytest.approx(app.stats().total_time.total_seconds())
    assert found["treadle_jobs", "held", "ready"] == found["treadle_unserved_tasks", "held"] == 1
    assert (found["treadle_queue_paused", "held"], found["treadle_queue_paused", "default"]) == (1, 0)
    assert found["treadle_oldest_ready_age_seconds", "default"] == 0


def test_an_empty_store_has_no_workers() -> None:
    found = scrape(App("memory://"))
    assert found["treadle_workers",] == 0
    assert not any(found.values())


def test_registering_the_collector_does_not_connect(tmp_path: Path) -> None:
    registry = CollectorRegistry(auto_describe=True)
    app = App(f"sqlite:///{tmp_path}/jobs.db")
    registry.register(QueueCollector(app))
    assert not list(tmp_path.iterdir())
    assert registry.get_sample_value("treadle_workers") == 0
    app.close()


def test_a_scrape_counts_each_task_up_to_a_bound(monkeypatch):
    app = App("memory://")

    @app.task(name="check", attempts=2, backoff=Backoff.fixed(0))
    def check(n: int) -> None:
        if n < 0:
            raise ValueError(n)

    @app.task(name="rare")
    def rare() -> None: ...

    app.enqueue_many([*(check.prepare(n) for n in (1, 2, -1)), rare.prepare()])
    app.worker().run(until_empty=True)
    monkeypatch.setattr("treadle.web.task_metrics.MAX_TASKS", 1)
    found = scrape(app)
    assert [found[f"treadle_task_{name}_total", "check"] for name in ("completed", "failed", "retried")] == [2, 1, 1]
    assert found["treadle_task_jobs", "completed", "check"] == 2
    assert found["treadle_task_run_seconds_bucket", "60.0", "check"] == 2
    assert found["treadle_task_wait_seconds_count", "check"] == 4
    assert found["treadle_tasks_left_out",] == 1
    assert not any("rare" in key for key in found)


def test_held_jobs_ask_for_no_slots_and_a_lost_worker_has_none():
    app = App("memory://")

    @app.task(name="work", limits=[Concurrency(2)])
    def work() -> None: ...

    with app.worker(concurrency=7):
        assert scrape(app)["treadle_slots",] == 7
        about = app.store.workers()[0].about
    app.enqueue_many(work.prepare() for _ in range(50))
    assert scrape(app)["treadle_startable_jobs", "default"] == 2

    owner = LeaseOwner("w", 60 * SECOND, json.dumps({**json.loads(about), "lease": 60 * SECOND}))
    app.store.heartbeat(owner)
    app.store.exchange(owner, 1, [], [ClaimRequest(["work"], None, 7)])
    app.schedules.add("often", work.prepare(), Every(5))
    found = scrape(app)
    assert (found["treadle_jobs", "default", "ready"], found["treadle_startable_jobs", "default"]) == (48, 0)
    assert (found["treadle_queue_slots", "default"], found["treadle_queue_slots_in_use", "default"]) == (7, 2)
    names = "slots", "slots_in_use", "lost_workers", "overdue_schedules"
    assert [found[f"treadle_{name}",] for name in names] == [7, 2, 0, 0]

    later = app.store.now() + 40 * SECOND
    app.store.clock = lambda: later
    found = scrape(app)
    assert [found[f"treadle_{name}",] for name in names] == [0, 0, 1, 1]


def promtool(*arguments, given=b""):
    done = subprocess.run([program("promtool"), *arguments], input=given, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def test_promtool_accepts_a_scrape_which_has_each_series_that_the_rules_and_the_manual_name(tmp_path):
    with closing(App(f"sqlite:///{tmp_path}/jobs.db")) as app:

        @app.task(name='a "quoted" \\ täsk')
        def work() -> None: ...

        work.enqueue()
        app.worker().run(until_empty=True)
        promtool("check", "metrics", given=render(app)[0])
        series = {name for name, *_ in scrape(app)}
    named = set(re.findall(r"\btreadle_\w+", RULES.read_text() + (ROOT / "docs/monitoring.md").read_text()))
    families = {re.sub("_(bucket|sum|count)$", "", name) for name in series}
    assert families <= named <= series | families


def test_the_alert_rules_fire_past_their_thresholds_and_not_before():
    promtool("check", "rules", RULES)
    promtool("test", "rules", Path(__file__).with_name("alert_cases.yml"))
