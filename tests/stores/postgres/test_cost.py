"""What an exchange costs, in pages read and functions called."""

import json
import secrets
import threading
from collections import Counter
from contextlib import closing

import psycopg
import pytest
from support.backends import Backend
from support.servers import PostgresServer

from treadle.stores.postgres import PostgresStore, vacuum
from treadle.stores.types import SECOND, Dedupe
from treadle.testing.conformance.driver import TASKS, WORKER, Driver, new, numbered, rule
from treadle.testing.conformance.fairness import FAIR_RULE


@pytest.fixture(scope="module")
def server():
    """Its own, since another test's open transaction would keep dead rows in the way."""
    with PostgresServer("autovacuum=off", "track_functions=pl") as server:
        yield server


@pytest.fixture
def backend(server):
    return Backend("postgres", server.url, f"cost_{secrets.token_hex(4)}")


@pytest.fixture
def jobs(store):
    store.migrate()
    return Driver(store)


@pytest.fixture
def sql(backend):
    with psycopg.connect(backend.url, autocommit=True) as connection:
        yield connection.execute


@pytest.fixture
def cost(backend, jobs, sql):
    """Completes ten jobs and claims ten, always in one session, which keeps the plans that it first made."""
    numbers = iter(range(1, 1000))
    explain = f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT {backend.namespace}.entry_exchange(%s, %s)"

    def exchange(tasks, queues):
        held = {each.id: each.token for each in jobs.store.heartbeat(WORKER._replace(id="measured"))}
        number = next(numbers)
        jobs.add(*numbered(10, f"measured{number}-"))
        wanted = [dict.fromkeys(tasks), queues, 10, 0]
        request = {"owner": ["measured", SECOND], "number": number, "claim_requests": [wanted]}
        request |= {"tokens": held, "results": {}, "outcomes": []}
        [[[found]]] = sql(explain, [json.dumps(request), jobs.now])
        assert jobs[f"measured{number}-9"].state == "running"
        return found["Plan"]["Shared Hit Blocks"] + found["Plan"]["Shared Read Blocks"]

    return lambda tasks=TASKS[:1], queues=None: min(exchange(tasks, queues) for _ in range(3))


@pytest.mark.parametrize("analyzed", [False, True], ids=["no statistics", "analyzed when empty"])
def test_jobs_that_it_cannot_take_add_little(backend, jobs, sql, cost, analyzed):
    if analyzed:
        sql(f"VACUUM ANALYZE {backend.namespace}.live, {backend.namespace}.running, {backend.namespace}.history")
    alone = cost()
    jobs.add(*numbered(5000, "finished"))
    jobs.exchange([jobs.outcome(id) for id in jobs.claim(5000)])
    jobs.limit(rule(1), on="queue:limited")
    jobs.add(*numbered(2000, "parked"), queue="limited")
    jobs.claim()
    jobs.pause("paused")
    jobs.add(*numbered(20_000, "paused"), queue="paused")
    jobs.add(*numbered(20_000, "future"), delay=SECOND)
    jobs.add(*numbered(20_000, "foreign"), task="other")
    assert cost() < 3 * alone  # the indexes are two levels deeper


@pytest.mark.parametrize("command", ["ANALYZE", "VACUUM ANALYZE"])
def test_statistics_from_a_plain_backlog_do_not_make_other_backlogs_cost(backend, jobs, sql, cost, command):
    jobs.add(*numbered(2000, "plain"), queue="elsewhere", task="other")
    sql(f"{command} {backend.namespace}.live")
    alone = cost()
    jobs.add(*numbered(20_000, "future"), delay=SECOND)
    assert cost() < 2 * alone

    jobs.limit(rule(1), on="task:u")
    jobs.add(*numbered(3000, "parked"), task="u")
    jobs.claim(tasks=["u"])
    name = f"{backend.namespace}."
    sql("SET enable_seqscan = off; SET enable_bitmapscan = off; SET plan_cache_mode = force_generic_plan")
    call = f"{name}wake_next_in_lane('gate', {name}lane_of('default', 'u'), 'default', 0)"
    wake = f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT {call}"
    assert min(sql(wake).fetchone()[0][0]["Plan"]["Shared Hit Blocks"] for _ in range(2)) < 50


def test_many_busy_tasks_of_other_workers_add_little(jobs, cost):
    alone = cost()
    jobs.store.enqueue([new(f"{task}-{n}", task=task) for task in numbered(500, "other") for n in range(3)])
    assert cost() < 2 * alone


@pytest.mark.parametrize(
    ("queues", "task_in"),
    [(None, "a{}".format), (None, "z{}".format), (["default", "idle"], lambda _: TASKS[0])],
    ids=["of earlier tasks", "of later tasks", "that it does not name"],
)
def test_many_busy_queues_of_other_workers_add_little(jobs, cost, queues, task_in):
    tasks = [TASKS[0], *numbered(100, "idle")]
    alone = cost(tasks, queues)
    others = numbered(150, "a") + numbered(150, "z")
    jobs.store.enqueue([new(queue, queue=queue, task=task_in(queue)) for queue in others])
    assert cost(tasks, queues) < 1.5 * alone


@pytest.mark.parametrize("frees", ["started", "finished", SECOND])
def test_jobs_with_dedupe_keys_start_and_complete_as_sets_beside_an_idle_limit(backend, jobs, sql, frees):
    jobs.limit(rule(1), on="task:idle")
    jobs.limit(rule(1), on="queue:idle")
    jobs.store.enqueue([new(id, dedupe=Dedupe(id, frees)) for id in numbered(20)])
    tokens = {id: jobs.outcome(id).token for id in jobs.claim(10)}
    request = {"owner": ["measured", SECOND], "number": 1, "claim_requests": [[{TASKS[0]: None}, None, 10, 0]]}
    request |= {"tokens": tokens, "results": {}, "outcomes": []}
    sql("BEGIN")
    sql(f"SELECT {backend.namespace}.entry_exchange(%s, %s)", [json.dumps(request), jobs.now])
    called = {name for (name,) in sql("SELECT funcname FROM pg_stat_xact_user_functions")}
    sql("COMMIT")
    assert {"start_jobs", "complete_plain"} <= called
    assert not called & {"claim_slow", "lock_gates", "settle_job"}
    assert jobs.counts() == {"completed": 10, "running": 10}
    [(keys,)] = sql(f"SELECT count(*) FROM {backend.namespace}.dedupe_keys")
    assert keys == {"started": 0, "finished": 10, SECOND: 20}[frees]


def test_claims_work_beside_an_old_snapshot_and_recover_after_it(backend, jobs, sql, cost):
    fresh = cost()
    with closing(psycopg.connect(backend.url)) as old:
        old.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        old.execute("SELECT 1")
        jobs.add(*numbered(5000))
        while claimed := jobs.claim(500):
            jobs.exchange([jobs.outcome(id) for id in claimed])
        assert cost() < 5000  # less than a page for each job that the snapshot keeps
    sql(f"VACUUM {backend.namespace}.live, {backend.namespace}.running")
    assert cost() < 3 * fresh


@pytest.mark.parametrize(
    ("limit", "slots"),
    [
        (None, 1),
        (rule(5, keyed=True), 1),
        (FAIR_RULE, 1),
        (rule(1), 2),
        (rule(1, keyed=True), 2),
        (rule(1, keyed=True, period=10), 2),
    ],
    ids=["plain", "concurrency", "fair", "full concurrency", "full keyed concurrency", "spent rate"],
)
def test_a_job_costs_no_more_as_an_old_snapshot_ages(backend, jobs, sql, limit, slots):
    if limit:
        jobs.limit(limit, on="queue:default")
    keys = ((limit["name"], "x"),) if limit and limit["keyed"] else ()
    count = 31 * 8  # whole cycles of the exchanges that raise floors
    jobs.add(*numbered(count + 5), keys=keys, args=json.dumps("x" * 1000))  # so that few dead rows fill a page
    fetched = "SELECT relname, pg_stat_get_xact_blocks_fetched(oid) FROM pg_class WHERE relnamespace = %s::regnamespace"
    call = f"SELECT {backend.namespace}.entry_exchange(%s, %s) WHERE {backend.namespace}.share_write_lock()"

    def exchange(number, owner="measured"):
        """Completes a job, and claims the next. With two slots, it also parks one."""
        claims = [[{TASKS[0]: None}, None, slots, 0]]
        request = {"owner": [owner, SECOND], "number": number + 1, "claim_requests": claims, "outcomes": []}
        request |= {"tokens": {f"j{number - 1}": f"{owner}:{number}"} if owner == "measured" else {}, "results": {}}
        sql(call, [json.dumps(request), jobs.now])

    def pages(numbers):
        """Returns the pages of each table and index that these exchanges read."""
        sql("BEGIN")
        before = Counter(dict(sql(fetched, [backend.namespace])))
        for number in numbers:
            jobs.clock.now += 10
            exchange(number)
        if slots > 1:  # another worker finds nothing to claim
            exchange(0, "idle")
        after = Counter(dict(sql(fetched, [backend.namespace])))
        sql("COMMIT")
        return after - before

    with closing(psycopg.connect(backend.url)) as old:
        old.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        old.execute("SELECT 1")
        *_, early, _, _, late = [pages(range(start, start + 31)) for start in range(0, count, 31)]
    assert jobs.counts() == {"completed": count - 1, "running": 1, "ready": 5}
    growth = late - early
    tables = ("live", "gates", "ranks", "leaders", "rate_starts", "lease_owners")
    assert all(growth[table] < 2 * 31 for table in tables), growth
    assert growth.total() < 25 * 31, growth  # the indexes may be a level deeper


def test_a_queue_has_a_floor_only_beside_an_old_snapshot(backend, jobs, sql):
    def floors_after_work(prefix):
        jobs.add(*numbered(200, prefix), args=json.dumps("x" * 1000))
        jobs.clock.now += 60 * SECOND
        while jobs.claim(5):
            pass
        return sql(f"SELECT queue FROM {backend.namespace}.floors").fetchall()

    assert floors_after_work("before") == []
    with closing(psycopg.connect(backend.url)) as old:
        old.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        old.execute("SELECT 1")
        assert floors_after_work("beside") == [("default",)]
        old.rollback()
    assert floors_after_work("after") == []


@pytest.mark.parametrize(("period", "burst"), [(None, None), (SECOND, None), (SECOND, 1)])
def test_a_held_backlog_of_many_keys_parks_as_sets(backend, jobs, sql, period, burst):
    jobs.limit(rule(1000, "open"), rule(1, keyed=True, period=period, burst=burst))
    keys = numbered(100, "key")
    jobs.store.enqueue([new(f"first {key}", keys=(("gate", key),)) for key in keys if key != "key60"])
    running = jobs.claim()
    jobs.store.enqueue([new(key, keys=(("gate", key),)) for key in keys])
    request = {"owner": ["measured", SECOND], "number": 1, "claim_requests": [[{TASKS[0]: None}, None, 2, 0]]}
    request |= {"tokens": {}, "results": {}, "outcomes": []}
    sql("BEGIN")
    [([_, [[claimed, *_]], _, next_at, _],)] = sql(
        f"SELECT {backend.namespace}.entry_exchange(%s, %s)", [json.dumps(request), jobs.now]
    )
    calls = dict(sql("SELECT funcname, calls FROM pg_stat_xact_user_functions"))
    sql("COMMIT")
    assert (claimed, next_at) == (["key60"], period and jobs.now + period)
    assert calls["start_or_park"] < 20
    assert jobs.gate("gate#key99").parked == 1
    jobs.clock.now += SECOND
    if period is None:
        jobs.exchange([jobs.outcome(id) for id in running])
    assert jobs.claim() == [key for key in keys if key != "key60"]


@pytest.mark.parametrize("analyzed", [False, True], ids=["no statistics", "analyzed when empty"])
def test_many_busy_tasks_add_little(backend, jobs, sql, analyzed):
    if analyzed:
        sql(f"VACUUM ANALYZE {backend.namespace}.live")
    tasks = numbered(500, "task")
    explain = f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT {backend.namespace}.entry_exchange(%s, %s)"

    def claim(number):
        request = {
            "owner": ["measured", SECOND],
            "number": number,
            "claim_requests": [[dict.fromkeys(tasks), None, 10, 0]],
        }
        [[[found]]] = sql(explain, [json.dumps(request | {"tokens": {}, "results": {}, "outcomes": []}), jobs.now])
        return found["Plan"]["Shared Hit Blocks"] + found["Plan"]["Shared Read Blocks"]

    jobs.add(*numbered(30), task=tasks[0])
    alone = min(map(claim, (1, 2, 3)))
    jobs.store.enqueue([new(f"{task}-{n}", task=task) for task in tasks for n in range(10)])
    assert min(map(claim, (4, 5, 6))) < 3 * alone
    assert len(jobs.store.heartbeat(WORKER._replace(id="measured"))) == 60


def test_a_long_drain_vacuums_without_waiting_for_autovacuum(backend, sql, monkeypatch):
    monkeypatch.setattr(vacuum, "CLAIMS_PER_VACUUM", 10)
    with closing(PostgresStore.from_url(backend.url, backend.namespace)) as store:
        jobs = Driver(store)
        jobs.add(*numbered(20))
        assert len(jobs.claim(20)) == 20
    for thread in threading.enumerate():
        if thread.name == "treadle-vacuum":
            thread.join()
    # A table has no estimate of its size until its first vacuum.
    assert sql(f"SELECT relpages FROM pg_class WHERE oid = '{backend.namespace}.live'::regclass").fetchone()[0] > 0


def test_single_enqueues_keep_counting_cheap_with_no_worker(backend, jobs, sql):
    [(folding,)] = sql("SELECT min(n)::text FROM generate_series(1, 100000) AS n WHERE hashtext(n::text) & 1023 = 0")
    for id in ("a", "b", folding):
        jobs.add(id)
    assert sql(f"SELECT count(*) FROM {backend.namespace}.moves").fetchone() == (0,)
    assert jobs.counts() == {"ready": 3}


def test_a_batch_of_alternating_tasks_leaves_one_move_for_each(backend, jobs, sql):
    jobs.store.enqueue([new(f"job{n}", task=f"task{n % 3}") for n in range(30)])
    assert sql(f"SELECT count(*) FROM {backend.namespace}.moves").fetchone()[0] <= 3  # the call may fold them
    assert jobs.counts() == {"ready": 30}


def test_a_read_folds_the_moves_that_transactions_left_with_no_worker(backend, jobs, sql):
    jobs.add("a")
    moves = f"{backend.namespace}.moves"
    sql(f"INSERT INTO {moves} SELECT moves.* FROM {moves}, generate_series(1, 25000)")  # more than one batch
    sql("BEGIN READ ONLY")
    assert sql(f"SELECT {backend.namespace}.entry_fold_for_reader(NULL)").fetchone() == (False,)
    sql("ROLLBACK")
    assert jobs.counts() == {"ready": 25_001}
    assert sql(f"SELECT count(*) FROM {moves}").fetchone() == (0,)
    assert jobs.counts() == {"ready": 25_001}
