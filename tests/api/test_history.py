"""Each task's history: what it counts, how exactly, and how much it stores."""

import asyncio
import math
import random
import sqlite3
import time
from contextlib import closing
from datetime import timedelta

import pytest

from treadle import App, Backoff, Fail, InvalidOption, StoreUnavailable, current_job
from treadle.app import context_of
from treadle.jobs import history_records as records
from treadle.jobs.history import compare_tasks, read_steps, read_totals
from treadle.jobs.history_counts import Counts, Histogram
from treadle.jobs.history_merge import merge_history
from treadle.jobs.history_recorder import HistoryRecorder
from treadle.stores.types import SECOND, Change, Claim, ExchangeReply, Outcome, Put
from treadle.testing import isolate

HOUR, DAY = 3600, 86_400
SCOPES = records.REPORTS, records.RECEIPTS, records.TOTALS, records.CHECKPOINTS


def ends(task, span=DAY):
    history = task.history(span)
    return history.completed, history.failed, history.retried


def stored(app):
    return [len(records.read_scope(app.store, scope)) for scope in SCOPES]


def report(app, task, counts):
    app.store.apply(Change(puts=[records.put_report(records.report_name(app.store.now()), {task: counts})]))


@pytest.fixture
def kit():
    app = App("memory://")
    with isolate(app) as sandbox:
        yield app, sandbox


def test_a_short_run_counts_each_end_and_removing_the_jobs_changes_nothing(app):
    @app.task(attempts=3, backoff=Backoff.fixed(0))
    def work(kind: str) -> None:
        job = current_job()
        if kind == "early":
            job.complete(None)
        elif kind == "slow":
            time.sleep(0.02)
        elif kind == "sleeps":
            job.sleep("nap", 0.001)
        elif kind == "broken" or (kind == "flaky" and job.attempt == 1):
            raise ValueError(kind)

    for kind in "fine", "early", "sleeps", "flaky", "broken":
        work.enqueue(kind)
    work.using(timeout=0.01, attempts=1).enqueue("slow")
    while work.jobs.filter(state=["ready", "scheduled", "retrying"]).count():
        app.worker().run(until_empty=True)
    assert ends(work) == (4, 2, 3)
    assert app.jobs.remove() == 6
    later = app.store.now() + 60 * SECOND
    app.store.clock = lambda: later
    before = read_totals(context_of(app))
    merge_history(app.store)
    assert stored(app)[:3] == [0, 0, 1]
    assert ends(work) == (4, 2, 3)
    assert read_totals(context_of(app)) == before


def test_percentiles_are_within_a_tenth():
    rng = random.Random(1)
    for _ in range(300):
        durations = sorted(int(10 ** rng.uniform(1.1, 12.5)) for _ in range(rng.randint(1, 200)))
        for percent, found in zip((50, 95, 99), Histogram.of(durations).percentiles((50, 95, 99)), strict=True):
            assert found == pytest.approx(durations[math.ceil(len(durations) * percent / 100) - 1], rel=0.1)
    histogram = Histogram.of([-5, SECOND, SECOND + 1, 10**15])
    assert (histogram.up_to(SECOND), histogram.size, histogram.total) == (2, 4, 2 * SECOND + 1 + 10**15)


def test_spans_and_the_spans_before_them(kit):
    app, sandbox = kit

    @app.task(name="slow")
    def slow(seconds: int) -> None:
        sandbox.advance(seconds)

    for seconds, wait, then in (10, 100, 9 * DAY), (20, 200, 2 * HOUR), (40, 400, 0):
        slow.enqueue(seconds)
        sandbox.advance(wait)
        sandbox.drain()
        sandbox.advance(then)
    assert [slow.history(span).completed for span in (HOUR, DAY, 7 * DAY, timedelta(days=30))] == [1, 2, 2, 3]
    [(week, before)] = compare_tasks(context_of(app), 7 * DAY)
    figures = week.run_time["p50"], week.run_time["p99"], week.wait["p95"], before.run_time["p95"], before.wait["p50"]
    assert [each.total_seconds() for each in figures] == pytest.approx([20, 40, 400, 10, 100], rel=0.1)
    assert [step.completed for step in read_steps(context_of(app), "slow", DAY) if step.completed] == [1, 1]
    assert asyncio.run(slow.ahistory()) == slow.history()


@pytest.mark.parametrize("span", [0, -1, 31 * DAY, "1h", None, math.nan])
def test_a_bad_span_is_refused(kit, span):
    with pytest.raises(InvalidOption, match="The span"):
        kit[0].task(name="idle")(lambda: None).history(span)


def test_thinning_keeps_every_span_exact_and_the_size_bounded(kit):
    app, _ = kit
    rng, times, now = random.Random(2), [], app.store.now()
    app.store.clock = lambda: now
    report(app, "gone", Counts(1))
    for gap in [8 * HOUR] * 200 + [HOUR] * 60 + [60] * 130:
        now += rng.randint(gap // 2, gap * 3 // 2) * SECOND
        report(app, "busy", Counts(1))
        times.append(now)
        now += 30 * SECOND
        merge_history(app.store)
    for span in 60, HOUR, 5 * HOUR, DAY, 7 * DAY, 30 * DAY:
        for each in *compare_tasks(context_of(app), span, "busy")[0], *read_steps(context_of(app), "busy", span):
            assert each.completed == sum(each.since.timestamp() <= at / SECOND < each.until.timestamp() for at in times)
    assert {task: each.completed for task, each in read_totals(context_of(app)).items()} == {"busy": len(times)}
    assert stored(app)[:3] == [0, 0, 1]
    assert stored(app)[3] <= 270


def test_a_write_whose_reply_was_lost_counts_once_and_a_refused_outcome_never(kit, monkeypatch):
    app, sandbox = kit
    recorder, now, apply = HistoryRecorder(context_of(app)), app.store.now(), app.store.apply
    claims = [Claim(id, "token", "task", "default", "", "", 1, None, now, now) for id in "abc"]
    recorder.note([], ExchangeReply(now, claims, {}, None, False))
    overruled = {("b", "token"): None, ("c", "token"): "cancelled"}
    recorder.note([Outcome(id, "token", "completed") for id in "abc"], ExchangeReply(now, [], overruled, None, False))

    def lose_reply(change):
        apply(change)
        raise StoreUnavailable("no reply")

    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
        patch.setattr(app.store, "apply", lose_reply)
        recorder.write()
    sandbox.advance(60)
    assert stored(app) == [0, 1, 1, 1]
    recorder.close()
    assert read_totals(context_of(app))["task"].completed == 1
    assert stored(app) == [0, 0, 1, 1]


def test_a_merge_during_a_read_counts_nothing_twice(kit, monkeypatch):
    app, _ = kit
    for _ in range(20):
        report(app, "task", Counts(1))
    read = app.store.records

    def merge_first(scope, **options):
        if scope == records.TOTALS:
            monkeypatch.undo()
            merge_history(app.store)
        return read(scope, **options)

    monkeypatch.setattr(app.store, "records", merge_first)
    assert read_totals(context_of(app))["task"].completed == 20
    assert stored(app)[0] == 0


def test_fetched_and_lost_jobs_and_failures_that_no_handler_saw(kit):
    app, sandbox = kit

    @app.task(attempts=2)
    def work() -> None: ...

    @app.task
    def later() -> None: ...

    jobs = [work.enqueue() for _ in range(3)]
    later.using(after=[jobs[2]]).enqueue()
    done, refused, _ = work.fetch(3, lease=10)
    done.complete(None)
    refused.fail(Fail("no"))
    sandbox.advance(11)
    assert ends(work) == (1, 1, 1)
    work.fetch(lease=10)
    sandbox.advance(11)
    assert (ends(work), ends(later), work.history().started) == ((1, 2, 1), (0, 1, 0), 4)


def test_each_member_of_a_batch_counts(kit):
    app, sandbox = kit

    @app.batch(size=3)
    def index(items: list[int]) -> None: ...

    for item in range(5):
        index.enqueue(item)
    sandbox.drain()
    assert ends(index) == (5, 0, 0)


def test_a_completion_in_a_transaction_counts_only_if_that_commits(tmp_path):
    with closing(App(f"sqlite:///{tmp_path}/jobs.db")) as app:

        def complete(job, *, commit):
            with closing(sqlite3.connect(tmp_path / "jobs.db")) as tx:
                tx.execute("BEGIN IMMEDIATE")
                job.complete(None, tx=tx)
                tx.commit() if commit else tx.rollback()

        @app.task(attempts=1)
        def work(commit: bool) -> None:
            complete(current_job(), commit=commit)

        work.enqueue(True)
        [fetched] = work.fetch()
        complete(fetched, commit=False)
        assert ends(work) == (0, 0, 0)
        complete(fetched, commit=True)
        assert ends(work) == (1, 0, 0)
        work.enqueue(True), work.enqueue(False)
        app.worker().run(until_empty=True)
        assert ends(work) == (2, 1, 0)


def test_a_renamed_task_keeps_its_history_and_damage_is_passed_over(kit):
    app, sandbox = kit
    renamed = app.task(name="new", aliases=["old"])(lambda: None)
    report(app, "old", Counts(2))
    report(app, "new", Counts(1))
    app.store.apply(Change(puts=[Put(records.REPORTS, "junk", '{"new":[1]}'), Put(records.TOTALS, "new", "[")]))
    assert ends(renamed) == (3, 0, 0)
    sandbox.advance(60)
    assert (ends(renamed), stored(app)[0], list(read_totals(context_of(app)))) == ((3, 0, 0), 0, ["new"])
