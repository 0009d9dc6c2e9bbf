"""Each function of the SQL interface does to a job what its twin in Python does."""

import json
import random
from datetime import UTC, datetime, timedelta, timezone
from typing import Any

import psycopg
import pytest
from psycopg.rows import dict_row

from treadle import (
    Backoff,
    Concurrency,
    Debounce,
    Fail,
    InvalidArguments,
    InvalidOption,
    LeaseLost,
    Ordered,
    Throttle,
    Unique,
)
from treadle.app import context_of
from treadle.jobs.outcomes import read_errors
from treadle.jobs.running import attempt_of
from treadle.jobs.spec import read_spec
from treadle.model.constants import LARGEST_META, MAX_DEPTH
from treadle.stores.types import SECOND, Change, LeaseOwner, Patch
from treadle.tasks.declarations import declare

pytestmark = pytest.mark.parametrize("backend", ["postgres"], indirect=True)


@pytest.fixture
def sql(backend):
    """Runs a statement, and returns its rows as dicts."""
    with psycopg.connect(backend.url, autocommit=True, row_factory=dict_row) as connection:
        yield lambda text, *values: connection.execute(
            text.replace("treadle.", f"{backend.namespace}."), values or None
        ).fetchall()


@pytest.fixture
def call(sql):
    """Calls a function of the interface. It gives "refused" for bad input."""

    def call(function, *values):
        try:
            return sql(f"SELECT treadle.{function} AS value", *values)[0]["value"]
        except psycopg.errors.InvalidParameterValue:
            return "refused"

    return call


def stored(app, id):
    return app.store.get([id])[id]


def essence(job, *, times=False):
    """All of a job but what tells it from its twin. With `times`, also how long after its enqueue it is due."""
    spec = read_spec(job.spec)
    own = {name: bool(getattr(spec.workflow, name)) for name in ("ended_by", "first_started_at")}
    return job._replace(
        **dict.fromkeys(("id", "seq", "version", "enqueued_at", "holder", "token", "task"), None),
        spec=(vars(spec) | {"workflow": vars(spec.workflow) | own}),
        args=json.loads(job.args),
        result=job.result and json.loads(job.result),
        errors=[(each.attempt, each.type, each.message[-40:].split()[-1:]) for each in read_errors(job.errors)],
        run_at=job.run_at - job.enqueued_at if times else None,
        expires_at=job.expires_at and job.expires_at - job.run_at,
        started_at=bool(job.started_at),
        finished_at=bool(job.finished_at),
        keys=sorted(job.keys),
        ordered_gates=sorted(job.ordered_gates),
        needs=len(job.needs),
    )._asdict()


def retention(sql, id):
    return sql("SELECT keep_completed, keep_cancelled, keep_failed FROM treadle.stored WHERE id = %s", id)


NAMES = [
    "a",
    " a ",
    "\ta\n",
    "\u00a0a\u3000",
    "\x1fa\x85",
    "a\tb",
    "a\x9fb",
    "é😀",
    "é" * 200,
    "a" * 201,
    "",
    " ",
    1,
    None,
]
DURATIONS = [0, 1e-6, 1e-7, 0.25, 90, 3162240000, 3162240001, -1, "1", True, None]
COUNTS = [0, 1, -1, 7, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, 1.5, "1", True, None]
OPTIONS = {
    **dict.fromkeys(("id", "queue", "correlation_id", "trace_id"), NAMES),
    **dict.fromkeys(("delay", "timeout", "expires", "keep", "keep_failed"), DURATIONS),
    **dict.fromkeys(("priority", "attempts"), COUNTS),
    "archive": [True, False, 1, None],
    "at": [
        datetime(2199, 12, 31, 23, 59, 59, 999_999, UTC),
        datetime(2200, 1, 1, tzinfo=UTC),
        datetime(2150, 1, 2, 3, 4, 5, 7, timezone(timedelta(hours=-5, minutes=-30))),
        datetime(1960, 1, 1, tzinfo=UTC),
        datetime(2100, 1, 1),
        5,
        None,
    ],
    "meta": [
        *({"k": letter * (LARGEST_META - 1 + over)} for letter in 'a"😀\n' for over in (0, 1)),
        {f"{n:04}": "" for n in range(LARGEST_META // 4)},
        *({}, {"a": 1}, {"a": None}, {"a": ["b"]}, [], "a", None),
    ],
}
DECLARED = {
    "bare": {},
    "full": {"queue": "q", "priority": 3, "attempts": 2, "timeout": 9, "expires": 50, "keep": 7, "keep_failed": 8},
    "archived": {"archive": True, "backoff": Backoff.linear(2), "limits": [Concurrency(1, per="n"), Ordered(per="n")]},
    "unique": {"dedupe": Unique()},
    "throttled": {"dedupe": Throttle(60, per="n")},
    "debounced": {"dedupe": Debounce(30, per="n", max_wait=60)},
}


def test_enqueue_with_every_option(app, sql, call):
    def handler(n: Any, label: str = "x") -> None: ...

    tasks = [app.task(handler, name=name, **options) for name, options in DECLARED.items()]
    tasks.append(app.task(handler, name="handled", on_failure=tasks[0]))
    app.queue("a", limits=[Concurrency(1, per="label"), Concurrency(1, per="other")])
    app.task(lambda other: None, name="unrelated", queue="a")
    app.worker().run_once()
    rng = random.Random(14)
    cases = [{name: value} for name, values in OPTIONS.items() for value in values]
    cases += [{name: rng.choice(OPTIONS[name][:5]) for name in rng.sample(list(OPTIONS), 3)} for _ in range(60)]

    def made(id, options):
        if id == "refused":
            return id
        job = stored(app, id)
        found = essence(job, times="at" not in options), retention(sql, id), "at" in options and job.run_at
        app.store.apply(Change([Patch(id, job.version, None)]))
        return found, "id" in options and id

    differences, accepted = [], 0
    for options in cases:
        task = rng.choice(tasks)
        text = json.dumps(options, default=datetime.isoformat)
        ours = made(call("""enqueue(%s, '{"n": 1}', %s)""", f"\t{task.name} ", text), options)
        try:
            theirs = made(task.using(**options).enqueue(1).id, options)
        except InvalidOption:
            theirs = "refused"
        accepted += theirs != "refused"
        if ours != theirs:
            differences.append((task.name, text[:80], str(ours)[:900], str(theirs)[:900]))
    assert not differences, differences[:3]
    assert accepted > 80


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def test_arguments_and_results_have_the_same_bounds(app, sql, call):
    app = type(app)(app.store, max_payload=2000)

    @app.task
    def echo(value: Any) -> Any: ...

    app.migrate()
    echo.fetch()
    values = [*map(nested, range(MAX_DEPTH - 2, MAX_DEPTH + 3)), *("é" * n for n in range(992, 1002))]
    values += [[1] * n for n in range(992, 1002)] + [", " * n for n in (990, 1002)]
    for value in values:
        ours = call("enqueue('echo', %s::jsonb)", json.dumps({"value": value})) != "refused"
        try:
            theirs = bool(echo.enqueue(value))
        except InvalidArguments:
            theirs = False
        assert ours == theirs, f"arguments {value!r:.20} of {len(value)}"
        app.enqueue_many([echo.prepare(0), echo.prepare(0)])
        [claim], [running] = sql("SELECT * FROM treadle.claim('echo')"), echo.fetch()
        ours = call("complete(%s, %s, %s)", claim["id"], claim["token"], json.dumps(value)) != "refused"
        running.complete(value)  # a task that returns Any completes even if its result cannot be stored
        theirs = app.job(running.id).info().result_error is None
        assert ours == theirs, f"result {value!r:.20} of {len(value)}"


class Error(Exception):
    """Has the name that SQL gives to a failure."""


class States:
    """Makes jobs in each state. Each has a task of its own, so that a claim finds only that job."""

    def __init__(self, app):
        self.app, self.claims = app, {}
        self.noted = app.task(lambda id: None, name="noted")

    def task(self, **options):
        options = {"attempts": 3, "backoff": Backoff.fixed(500, jitter=0), **options}
        return self.app.task(lambda n=0: None, name=f"t{len(self.app.tasks)}", **options)

    def ready(self):
        return self.task().using(meta={"odd": "\0\ud800\\u0000", "ended_by": "x"}, trace_id="😀").enqueue()

    def scheduled(self):
        return self.task().using(delay=500, expires=9, correlation_id="c", meta={"a": "é"}).enqueue(2.5)

    def waiting(self):
        return self.task().using(after=[self.ready()]).enqueue()

    def running(self, lease=600, **options):
        job = (task := self.task(**options)).enqueue("x" * 2000)
        [self.claims[job.id]] = task.fetch(lease=lease)
        return job

    def last_attempt(self):
        return self.running(attempts=1)

    def after(self, action, job=None):
        job = job or self.running()
        action(job, self.claims.get(job.id))
        return job

    def retrying(self):
        return self.after(lambda _, claim: claim.fail(Error("first")))

    def running_again(self):
        job = self.after(lambda _, claim: claim.fail(Error("odd \0 \ud800 text")))
        job.retry()
        [self.claims[job.id]] = self.app.tasks[job.info().task].fetch()
        return job

    def completed(self):
        return self.after(lambda _, claim: claim.complete({"a": [1]}))

    def failed(self):
        return self.after(lambda _, claim: claim.fail(Fail("for good")))

    def cancelled(self):
        return self.after(lambda job, _: job.cancel(), self.ready())

    def asked_to_cancel(self):
        return self.after(lambda job, _: job.cancel())

    def asked_to_fail(self):
        return self.after(lambda job, _: job.fail("by hand"))

    def asked_to_go(self):
        return self.after(lambda job, _: job.remove())

    def ended_by_its_dependency(self):
        job = self.task().using(after=[self.failed()], meta={"odd": "\0"}).enqueue()
        self.noted.fetch()
        return job


CLAIMED = ["running", "last_attempt", "running_again", "retrying", "completed", "failed"]
CLAIMED += ["asked_to_cancel", "asked_to_fail", "asked_to_go"]
EVERY = ["ready", "scheduled", "waiting", "cancelled", "ended_by_its_dependency", *CLAIMED]


@pytest.fixture
def states(app):
    return States(app)


def twins(states, names):
    for name in names:
        ours, theirs = getattr(states, name)(), getattr(states, name)()
        states.noted.fetch()  # maintenance
        yield name, ours, theirs


def assert_alike(app, name, ours, theirs):
    assert essence(stored(app, ours.id)) == essence(stored(app, theirs.id)), name


def test_cancel_in_every_state(app, call, states):
    for name, ours, theirs in twins(states, EVERY):
        assert call("cancel(%s)", ours.id) == theirs.cancel(), name
        states.noted.fetch()
        assert_alike(app, name, ours, theirs)


def test_a_cancelled_job_stays_so_when_its_dependency_is_retried(app, call, states):
    job = states.ended_by_its_dependency()
    assert (job.info().state, call("cancel(%s)", job.id)) == ("failed", True)
    assert app.job(job.info().needs[0]).retry()
    assert (job.info().state, job.info().meta) == ("cancelled", {"odd": "\0"})


@pytest.mark.parametrize("through", ["sql", "python"])
def test_cancel_before_a_failures_follow_up_does_not_skip_it(app, call, states, through):
    job = states.running(on_failure=states.noted)
    dependant = states.task().using(after=[job]).enqueue()
    states.noted.fetch()
    states.claims[job.id].fail(Fail("for good"))
    assert call("cancel(%s)", job.id) if through == "sql" else job.cancel()
    assert [each.args["id"] for each in states.noted.fetch(9)] == [job.id]
    assert (job.info().state, dependant.info().state, stored(app, job.id).request) == ("cancelled", "failed", None)


def test_complete_and_fail_in_every_state(app, call, states):
    final = type("Error", (Fail,), {})
    for function, action in {
        "complete(%s, %s)": lambda claim: claim.complete(),
        """complete(%s, %s, '{"a": ["é", 1.5]}')""": lambda claim: claim.complete({"a": ["é", 1.5]}),
        "fail(%s, %s, repeat('é ', 1000) || 'cut')": lambda claim: claim.fail(Error("é " * 1000 + "cut")),
        "fail(%s, %s, 'no', false)": lambda claim: claim.fail(final("no")),
    }.items():
        for name, ours, theirs in twins(states, CLAIMED):
            try:
                held = action(states.claims[theirs.id]) is None
            except LeaseLost:
                held = False
            assert call(function, ours.id, attempt_of(states.claims[ours.id]).claim.token) == held, (name, function)
            assert_alike(app, (name, function), ours, theirs)


@pytest.mark.parametrize(
    "backoff",
    [Backoff.exponential(100, max=9000, jitter=0), Backoff.linear(100, max=450, jitter=0), Backoff.fixed(70, jitter=0)],
)
def test_fail_waits_as_the_backoff_says_and_keeps_the_last_errors(app, sql, call, states, backoff):
    task = states.task(attempts=12, backoff=backoff)
    task.fetch()
    job = task.enqueue()
    for attempt in range(1, 13):
        job.retry()
        [claim] = sql("SELECT * FROM treadle.claim(%s)", task.name)
        assert (claim["attempt"], call("fail(%s, %s, 'no')", job.id, claim["token"])) == (attempt, True)
        info = job.info()
        assert attempt == 12 or (info.run_at - info.errors[-1].at).total_seconds() * SECOND == backoff.after(attempt)
    assert (info.state, [each.attempt for each in info.errors]) == ("failed", list(range(3, 13)))


def test_claim_in_every_state(app, sql, states):
    for name, ours, theirs in twins(states, EVERY):
        declare(app.store, context_of(app).declarations([ours.info().task]))
        rows = sql("SELECT args, attempt FROM treadle.claim(%s, 9)", ours.info().task)
        claims = [attempt_of(each).claim for each in app.tasks[theirs.info().task].fetch(9)]
        assert rows == [{"args": json.loads(each.args), "attempt": each.attempt} for each in claims], name
        assert_alike(app, name, ours, theirs)


@pytest.mark.parametrize("name", ["running", "last_attempt", "asked_to_cancel", "asked_to_fail"])
def test_claim_recovers_a_dropped_job(app, sql, states, name):
    [(_, ours, theirs)] = twins(states, [name])
    for job, claim in (
        (ours, lambda task: sql("SELECT * FROM treadle.claim(%s)", task)),
        (theirs, lambda task: app.tasks[task].fetch()),
    ):
        app.store.heartbeat(LeaseOwner(stored(app, job.id).holder, 0))
        claim(job.info().task)
    assert_alike(app, name, ours, theirs)


def test_claim_refuses_what_fetch_does(call, states):
    task = states.task()
    task.fetch()
    for jobs, lease in (0, 60), (1, 0), (1, -1), (1, 3162240001), (None, 60), (1, None):
        with pytest.raises(InvalidOption):
            task.fetch(jobs, lease=lease)
        assert call("claim(%s, %s::integer, %s::float8 * interval '1 s')", task.name, jobs, lease) == "refused"


def test_the_view_in_every_state(app, sql, states):
    late = states.task()
    moments = [datetime(2199, 1, 1, 0, 0, 0, micros, UTC) for micros in range(1, 40)]
    for job in [getattr(states, name)() for name in EVERY] + [late.using(at=at).enqueue() for at in moments]:
        [row], info = sql("SELECT * FROM treadle.jobs WHERE id = %s", job.id), job.info()
        for name in "meta", "errors":  # one string of JSON, where jsonb cannot hold the value
            row[name] = json.loads(row[name]) if isinstance(row[name], str) else row[name]
        row["errors"] = read_errors(json.dumps(row["errors"]))
        assert row == {name: getattr(info, name) for name in row} | {"args": json.loads(stored(app, job.id).args)}
