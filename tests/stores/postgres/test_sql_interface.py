"""The SQL interface, through psql."""

import json
import random
import subprocess
import sys
from datetime import UTC, datetime
from typing import Any

import psycopg
import pytest
from pydantic import BaseModel, Field
from support.servers import programs
from support.waiting import until

from treadle import Backoff, Concurrency, Debounce, Ordered, Rate, Throttle, Unique

pytestmark = pytest.mark.parametrize("backend", ["postgres"], indirect=True)


class SqlError(Exception):
    pass


@pytest.fixture
def psql(backend):
    def run(sql):
        command = [programs.program("psql"), backend.url, "-XAtq", "-v", "ON_ERROR_STOP=1"]
        done = subprocess.run(
            command, input=sql.replace("treadle.", f"{backend.namespace}."), capture_output=True, text=True
        )
        if done.returncode:
            raise SqlError(done.stderr)
        return done.stdout.strip()

    return run


@pytest.fixture
def square(app):
    @app.task(queue="sums", priority=3, attempts=2, backoff=Backoff.fixed(0), timeout=9, keep=None)
    def square(n: int, label: str = "\0") -> int:
        return n * n

    app.queue("sums", max_size=3)
    app.worker().run_once()
    return square


def test_a_job_from_sql_obeys_its_task_and_runs(app, psql, square):
    job = square.job(psql("""select treadle.enqueue('square', '{"n": 4}')"""))
    twin = square.enqueue(4)
    ours, theirs = (app.store.get([each.id])[each.id] for each in (job, twin))
    assert (ours.queue, ours.priority, json.loads(ours.spec)) == (
        theirs.queue,
        theirs.priority,
        json.loads(theirs.spec),
    )
    app.worker().run(until_empty=True)
    assert job.result(0) == 16
    row = psql(f"select task, state, args ->> 'n', result, attempts from treadle.jobs where id = '{job.id}'")
    assert row == "square|completed|4|16|2"


def test_options_override_the_task(psql, square):
    options = {
        "id": "it's",
        "queue": "q",
        "priority": -1,
        "at": "2100-01-02T03:04:05Z",
        "meta": {"a": "b"},
        "trace_id": "t",
    }
    call = f"select treadle.enqueue('square', jsonb_build_object('n', 1), $${json.dumps(options)}$$)"
    assert [psql(call), psql(call)] == ["it's"] * 2
    [info] = square.jobs
    assert (info.queue, info.priority, info.state, info.meta, info.trace_id) == ("q", -1, "scheduled", {"a": "b"}, "t")
    assert info.run_at == datetime(2100, 1, 2, 3, 4, 5, tzinfo=UTC)


def test_a_trigger_enqueues_with_its_transaction(psql, square):
    psql("""
        create table treadle.orders (n integer);
        create function treadle.ordered() returns trigger language plpgsql as $$
        begin perform treadle.enqueue('square', row_to_json(new)); return null; end $$;
        create trigger ordered after insert on treadle.orders for each row execute function treadle.ordered();
        begin; insert into treadle.orders values (1); rollback;
        insert into treadle.orders values (2);
    """)
    assert [info.args["n"] for info in square.jobs] == [2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("""'sqare', '{"n": 1}'""", "no task 'sqare'.*square"),
        ("""null, '{"n": 1}'""", "no task"),
        ("""'square', '{"m": 1}'""", "no parameter 'm'"),
        ("'square'", "missing 'n'"),
        ("'square', '[1]'", "must be a JSON object"),
        ("'square', null::text", "must be a JSON object"),
        ("""'square', '{"n": ' || repeat('[', 101) || repeat(']', 101) || '}'""", "nested"),
        ("""'square', '{"n": "' || repeat('x', 9000000) || '"}'""", "max_payload"),
        ("""'square', '{"n": 1}', '{"dely": 1}'""", "no option 'dely'"),
        ("""'square', '{"n": 1}', '{"delay": -1}'""", "delay must be"),
        ("""'square', '{"n": 1}', '{"at": "2030-01-01 10:00"}'""", "with its offset"),
        ("""'square', '{"n": 1}', '{"meta": {"a": 1}}'""", "object of strings"),
        ("""'square', jsonb_build_object('n', n)) from generate_series(1, 4) as n where (true""", "max_size is 3"),
    ],
)
def test_bad_input_is_an_error_and_stores_nothing(psql, square, arguments, message):
    with pytest.raises(SqlError, match=message):
        psql(f"select treadle.enqueue({arguments})")
    assert square.jobs.count() == 0


def test_a_program_claims_fails_and_completes(psql, square):
    job = square.enqueue(5)
    id, token, args, attempt = psql("select * from treadle.claim('square', 10)").split("|")
    assert (id, json.loads(args), attempt, psql("select * from treadle.claim('square')")) == (job.id, {"n": 5}, "1", "")
    assert psql(f"select treadle.fail('{id}', '{token}', 'out of ink')") == "t"
    assert psql(f"select treadle.complete('{id}', '{token}', '0'), treadle.complete('{id}', null)") == "f|f"
    assert psql("select treadle.complete(id, token, '25') from treadle.claim('square')") == "t"
    assert (job.result(0), [error.message for error in job.info().errors]) == (25, ["out of ink"])


def test_a_dropped_claim_comes_back_until_its_attempts_are_spent(psql, square):
    job = square.enqueue(5)
    until(lambda: psql("select * from treadle.claim('square', 1, '1 ms')") == "" and job.info().state == "failed")
    assert [error.type for error in job.info().errors] == ["WorkerLost"] * 2


def test_cancel_ends_a_queued_job_and_asks_a_running_one(psql, square):
    running, queued = square.enqueue(1), square.enqueue(2)
    token = psql("select token from treadle.claim('square')")
    assert psql("select treadle.cancel(id) from treadle.jobs; select treadle.cancel('none')").split() == ["t", "t", "f"]
    assert (running.info().state, queued.info().state) == ("running", "cancelled")
    assert (psql(f"select treadle.complete('{running.id}', '{token}', '1')"), running.info().state) == (
        "f",
        "cancelled",
    )


def test_cancel_of_a_failed_job_before_its_follow_up_undoes_it_once(psql, app, square):
    job = square.using(attempts=1).enqueue(1)
    [running] = square.fetch()
    running.undo("again", square.prepare(2))
    running.fail(OSError())
    assert psql(f"select treadle.cancel('{job.id}')") == "t"
    app.worker().drain(60)
    assert job.info().state == "cancelled"
    assert [each.result for each in square.jobs.filter(parent=job.id)] == [4]


def test_the_view_survives_what_jsonb_cannot_hold(psql, square):
    square.using(meta={"odd": "\0"}).enqueue(1, "\0")
    assert psql("select attempts, jsonb_typeof(args), count(jobs) from treadle.jobs group by 1, 2") == "2|string|1"


def test_the_printed_migration_installs_a_usable_store(backend, psql, tmp_path):
    def treadle(*arguments):
        command = [sys.executable, "-m", "treadle", "migrate", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    fresh = f"{backend.namespace}_printed"
    (tmp_path / "jobs.py").write_text(
        f"import treadle\napp = treadle.App({backend.url!r}, namespace={fresh!r}, migrate=False)\n"
        "@app.task\ndef ping(): ...\n"
    )
    try:
        psql(treadle("--app", "jobs", "--sql"))
        assert psql(f"select count(*) from {fresh}.jobs") == "0"
        assert "up to date" in treadle("--app", "jobs")
        assert len(psql(f"select {fresh}.enqueue('ping')")) == 28
    finally:
        psql(f"drop schema if exists {fresh} cascade")


def random_value(rng, depth=0):
    def text():
        return "".join(rng.choices('aB é😀\uffff"\\/\n\x01\x7f\u2028#,', k=rng.choice([0, 1, 2, 3, 58, 59])))

    if depth < 2 and rng.random() < 0.4:
        parts = {rng.choice(["id", text()]): random_value(rng, depth + 1) for _ in range(rng.randrange(4))}
        return rng.choice([parts, parts, list(parts.values())])
    numbers = [0, -0.0, 100, 100.0, 1e22, 1.5e-9, 10**30, rng.uniform(-9, 9)]
    return rng.choice([None, True, text(), text(), "a" * rng.randint(57, 60), *numbers])


@pytest.mark.parametrize("dedupe", [None, Unique(), Throttle(3600, per=("a.id", "b")), Debounce(3600, key="é")])
def test_sql_and_python_make_the_same_keys(app, psql, dedupe):
    app.queue("default", limits=[Concurrency(1, per="b"), Concurrency(1, per="c")])
    app.task(lambda c: None, name="unrelated")

    @app.task(dedupe=dedupe, limits=[Rate(1, per=("b", "a")), Ordered(per="a.id"), Ordered(skip_failed=True)])
    def keyed(a: Any, b: Any = 2.50) -> None: ...

    app.worker().run_once()
    rng = random.Random(1)
    calls = [{name: random_value(rng) for name in rng.choice(["a", "ab", "ba"])} for _ in range(100)]
    calls = [call | {"a": None if call["a"] is None else {"id": call["a"], "more": 1}} for call in calls]
    ids = psql("".join(f"select treadle.enqueue('keyed', $j${json.dumps(call)}$j$);" for call in calls)).split()
    twins = [job.id for job in app.enqueue_many(keyed.prepare(**call) for call in calls)]
    stored = app.store.get([*ids, *twins])
    gates = {id: (sorted(job.keys), sorted(job.ordered_gates)) for id, job in stored.items()}
    assert [gates[id] for id in ids] == [gates[id] for id in twins]
    assert {(len(keys), len(ordered_gates)) for keys, ordered_gates in gates.values()} == {(3, 2)}
    assert (ids == twins) is (dedupe is not None)


def test_an_expired_job_absorbs_no_call_from_sql_or_in_a_transaction(backend, app, psql):
    task = app.task(lambda: None, name="once", dedupe=Unique(), expires=60)
    app.worker().run_once()
    expired = task.using(at=datetime(2020, 1, 1, tzinfo=UTC)).enqueue()
    also_expired = psql("""select treadle.enqueue('once', '{}', '{"at": "2020-01-01T00:00:00Z"}')""")
    with psycopg.connect(backend.url) as tx:
        fresh = task.using(tx=tx).enqueue()
    assert len({expired.id, also_expired, fresh.id}) == 3
    assert psql("select id from treadle.claim('once', 3)") == fresh.id


def test_sql_gives_a_field_on_a_path_its_default(app, psql):
    class Place(BaseModel):
        region: str | None = "eu"

    @app.task(name="ship", dedupe=Unique(per="to.region"))
    def ship(to: Place | None = None) -> None: ...

    app.worker().run_once()
    for to, text in (Place(), '{"to": {}}'), (None, "{}"), (Place(region=None), '{"to": {"region": null}}'):
        assert ship.enqueue(to).id == psql(f"select treadle.enqueue('ship', '{text}')")


def test_sql_refuses_a_path_that_leads_nowhere(app, psql):
    @app.task(dedupe=Unique(per="a.b.c"), limits=[Ordered(per="d.e"), Rate(1, per="made")])
    def keyed(a: Any = None, d: Any = None, made: list[int] = Field(default_factory=list)) -> None: ...  # noqa: B008

    app.worker().run_once()
    for args, why in [
        ('{"a": {"b": {}}, "made": []}', "'a.b' has no 'c'"),
        ('{"d": ["e"], "made": []}', "'d' has no 'e'"),
        ("{}", "'made' was left out"),
    ]:
        with pytest.raises(SqlError, match=why):
            psql(f"select treadle.enqueue('keyed', '{args}')")
    assert psql("""select treadle.enqueue('keyed', '{"a": {"b": null}, "made": []}')""") == keyed.enqueue(made=[]).id


def test_a_debounced_job_from_sql_waits_and_takes_the_last_arguments(app, psql):
    task = app.task(lambda n: None, name="save", dedupe=Debounce(3600, key="all"))
    app.worker().run_once()
    psql("select treadle.enqueue('save', jsonb_build_object('n', n)) from generate_series(1, 3) as n")
    assert [(info.state, info.args) for info in task.jobs] == [("scheduled", {"n": 3})]


def test_sql_enqueues_under_an_alias_with_the_same_dedupe_key(app, psql):
    renamed = app.task(lambda n: n, name="new", aliases=["old"], dedupe=Unique(per="n"))
    app.worker().run_once()
    ids = [psql(f"""select treadle.enqueue('{name}', '{{"n": 4}}')""") for name in ("old", "new")]
    assert ids == [renamed.enqueue(4).id] * 2
    app.worker().run(until_empty=True)
    assert renamed.job(ids[0]).result(0) == 4


def test_a_result_that_was_not_stored_is_null(app, psql):
    @app.task
    def pair():
        return 1, 2

    pair.enqueue()
    app.worker().run_once()
    assert psql("select state, result is null from treadle.jobs") == "completed|t"
