"""Lines beside open transactions: no job is stranded, and nobody waits."""

from contextlib import ExitStack, closing

import psycopg
import pytest

from treadle.stores.types import SECOND, ClaimRequest, Dedupe, OrderedGate
from treadle.testing.conformance.driver import TASKS, Driver, ids, new, numbered, rule
from treadle.testing.conformance.fairness import FAIR, run, share

from .test_locks import Transaction

pytestmark = pytest.mark.parametrize("backend", ["postgres"], indirect=True)

X = (("gate", "x"),)
UNIQUE = Dedupe("key", "finished")
HOLDS = {
    "keys": ({"keys": X}, {"keys": X}),
    "fair": ({"keys": ((FAIR, "a"), *X)}, {"keys": ((FAIR, "a"), ("gate", "y"))}),
    "ordered": ({"ordered_gates": (OrderedGate("ordered", False),)},) * 2,
}


@pytest.fixture
def jobs(store):
    store.migrate()
    return Driver(store)


@pytest.fixture
def begin(backend):
    with ExitStack() as stack:

        def begin():
            connection = psycopg.connect(backend.url, options="-c lock_timeout=1000")
            return Transaction(stack.enter_context(closing(connection)))

        yield begin


@pytest.mark.parametrize("hold", HOLDS)
def test_a_job_that_commits_after_its_leader_has_gone_is_claimed(jobs, begin, hold):
    leader, follower = HOLDS[hold]
    first, second = begin(), begin()
    for leaves in ("completed", "cancelled", "deleted"):
        jobs.add(leaves, **leader)
        jobs.store.enqueue_in(first, [new(f"{leaves} {n}", **follower) for n in (1, 2)])
        jobs.store.enqueue_in(second, [new("rolled back", **follower)])
        if leaves == "cancelled":
            jobs.patch(leaves, state="cancelled")
        elif leaves == "deleted":
            jobs.delete(leaves)
        assert run(jobs) == (leaves if leaves == "completed" else "")
        second.rollback()
        first.commit()
        assert run(jobs) == f"{leaves} 1 {leaves} 2"


def test_an_uncommitted_leader_holds_up_nobody(jobs, begin):
    jobs.limit(rule(1, keyed=True))
    tx = begin()
    jobs.store.enqueue_in(tx, [new("a", keys=X), new("b", keys=X)])
    jobs.add("c", "d", "e", keys=X)
    assert run(jobs, count=2) == "c d"
    tx.commit()
    assert run(jobs) == "a b e"


@pytest.mark.parametrize("where", ["unparked", "at a gate", "in a fair line", "in line"])
def test_a_locked_leader_holds_up_nobody(jobs, begin, where):
    jobs.limit(rule(1, keyed=True))
    share(jobs)
    keys = ((FAIR, "a"), *X)
    jobs.add("ahead", keys=((FAIR, "a"), ("gate", "y")) if where == "in a fair line" else keys)
    jobs.add("locked", keys=keys, dedupe=UNIQUE)
    jobs.add("b", "c", "d", keys=keys)
    if where in ("unparked", "at a gate"):
        assert jobs.claim(1 if where == "unparked" else 9) == ["ahead"]
    tx = begin()
    assert jobs.store.enqueue_in(tx, [new("absorbed", dedupe=UNIQUE)]) == [("locked", False)]
    if where in ("in a fair line", "in line"):
        assert jobs.claim(1) == ["ahead"]
    jobs.settle("ahead")
    assert run(jobs) == "b c d"
    jobs.add("e", keys=keys)
    jobs.clock.advance(1)
    assert run(jobs) == "e"
    tx.commit()
    jobs.clock.advance(1)
    assert run(jobs) == "locked"


@pytest.fixture
def old(jobs, begin):
    """A transaction whose first statement takes its only snapshot."""
    jobs.put("tasks", "t", '{"task": "t"}')
    tx = begin()
    tx.connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    return tx


@pytest.mark.parametrize("hold", ["permit", "keys", "ordered"])
def test_a_claim_with_an_old_snapshot_may_not_decide_on_a_limited_job(backend, jobs, old, hold):
    if hold == "permit":
        jobs.limit(rule(1))
    options = HOLDS.get(hold, [{}])[0]
    jobs.add("a", **options)
    old.execute("SELECT 1", ())
    jobs.add("unseen", **options)
    with pytest.raises(psycopg.errors.InvalidTransactionState, match="only under READ COMMITTED"):
        old.execute(f"SELECT id FROM {backend.namespace}.claim('t', 2)", ())


def test_a_claim_with_an_old_snapshot_strands_no_job_of_another_task(backend, jobs, old):
    jobs.clock.now = SECOND  # so that the job is due by the server's clock, which the claim reads
    ordered = {"task": "u", **HOLDS["ordered"][0]}
    jobs.add_as("running", "front", **ordered)
    jobs.add("due", delay=SECOND, **ordered)
    jobs.add("plain")
    old.execute("SELECT 1", ())
    jobs.settle("front")
    assert old.execute(f"SELECT id FROM {backend.namespace}.claim('t')", ()) == [("plain",)]
    old.commit()
    assert (jobs["due"].state, jobs.claim()) == ("ready", ["due"])


def test_a_backlog_of_rechecks_delays_no_permit_and_is_soon_gone(backend, jobs, begin):
    jobs.limit(rule(1, keyed=True))
    jobs.add("a", "b", "c", keys=X)
    assert jobs.claim() == ["a"]
    tx = begin()
    tx.connection.execute(
        f"INSERT INTO {backend.namespace}.rechecks (gate)"  # as so many single enqueues would leave
        f" SELECT line FROM {backend.namespace}.leaders, generate_series(1, 15000)"
    )
    tx.commit()
    assert ids(jobs.exchange([jobs.outcome("a")], [ClaimRequest(TASKS, None, 1)]).claims) == ["b"]
    jobs.exchange()
    assert tx.execute(f"SELECT count(*) FROM {backend.namespace}.rechecks", ()) == [(0,)]


def test_a_drained_queue_keeps_no_leader_and_in_time_no_rank(backend, jobs, begin):
    share(jobs)
    jobs.store.enqueue([new(id, keys=((FAIR, id[-1]), ("gate", id[-2]))) for id in numbered(30)])
    jobs.delete("j0")
    assert len(run(jobs, 7).split()) == 29
    jobs.clock.now += 7200 * SECOND
    jobs.sweep()
    left = f"SELECT line FROM {backend.namespace}.leaders UNION ALL SELECT name FROM {backend.namespace}.ranks"
    assert begin().execute(left, ()) == [(FAIR,)]
