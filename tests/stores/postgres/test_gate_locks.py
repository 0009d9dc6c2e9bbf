"""The locks of gates: who waits for whom, and that no race passes a limit or strands a job."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psycopg
import pytest
from support.waiting import until

from treadle.stores.types import SECOND, ClaimRequest, OrderedGate
from treadle.testing.conformance.driver import TASKS, Driver, ids, new, numbered, rule
from treadle.testing.conformance.fairness import FAIR, share

pytestmark = pytest.mark.parametrize("backend", ["postgres"], indirect=True)

X, Y = (("gate", "x"),), (("gate", "y"),)


class Session:
    """Makes exchanges in a server process of its own, with no resend to hide a deadlock, and commits when told."""

    def __init__(self, connection, namespace, jobs):
        self.connection, self.commit = connection, connection.commit
        self._call = f"SELECT {namespace}.entry_exchange(%s, %s) WHERE {namespace}.share_write_lock()"
        self._jobs = jobs
        self._name, self._number = f"session{connection.info.backend_pid}", 0

    def exchange(self, completed=(), claim=0, tasks=TASKS):
        self._number += 1
        request = {"owner": [self._name, SECOND], "number": self._number, "results": {}, "outcomes": []}
        request["tokens"] = {id: self._jobs.tokens[id] for id in completed}
        request["claim_requests"] = [[dict.fromkeys(tasks), None, claim, self._number]] if claim else []
        [(reply,)] = self.connection.execute(self._call, [json.dumps(request), self._jobs.now])
        claimed, self.next_at = [id for batch in reply[1] for id in batch[0]], reply[3]
        self._jobs.tokens.update(dict.fromkeys(claimed, f"{self._name}:{self._number}"))
        return claimed

    def holds_up_another(self):
        waiting = "SELECT FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid))"
        return self.connection.execute(waiting).rowcount > 0


@pytest.fixture
def jobs(store):
    store.migrate()
    return Driver(store)


@pytest.fixture
def session(backend, jobs):
    with ExitStack() as stack:
        yield lambda: Session(stack.enter_context(closing(psycopg.connect(backend.url))), backend.namespace, jobs)


def test_an_open_exchange_holds_up_no_other_rule_and_no_other_key(jobs, session):
    jobs.limit(rule(1, keyed=True))
    jobs.limit(rule(1, "other"), on="task:u")
    jobs.add("x1", "x2", keys=X)
    jobs.add("y1", "y2", keys=Y)
    jobs.add("u1", "u2", task="u")
    first, second = session(), session()
    assert first.exchange(claim=1) == ["x1"]
    assert second.exchange(claim=9) == ["y1", "u1"]
    assert jobs.now < second.next_at < jobs.now + SECOND / 100  # for the job that it passed over
    second.commit()
    assert second.exchange(["y1", "u1"], claim=9) == ["y2", "u2"]


def test_a_permit_that_comes_back_to_a_busy_gate_wakes_the_job_that_was_parking(jobs, session):
    jobs.limit(rule(1, keyed=True))
    jobs.add("x1", keys=X)
    jobs.add("y1", keys=Y)
    assert jobs.claim() == ["x1", "y1"]
    jobs.add("x2", keys=X)
    parker, finisher = session(), session()
    assert parker.exchange(claim=1) == []
    assert finisher.exchange(["x1", "y1"], claim=1) == []
    assert finisher.next_at is not None
    finisher.commit()
    parker.commit()
    assert (jobs.claim(), jobs.gate("gate#x").held, jobs.gate("gate#y").held) == (["x2"], 1, 0)


@pytest.mark.parametrize("keyed", [False, True])
def test_a_claim_with_nothing_else_to_take_waits_for_a_gate(jobs, session, keyed):
    jobs.limit(rule(2, keyed=keyed))
    jobs.add("a", "b", "c", keys=X)
    first = session()
    assert first.exchange(claim=1) == ["a"]
    with ThreadPoolExecutor(1) as threads:
        second = threads.submit(jobs.exchange, [], [ClaimRequest(TASKS, None, 9)])
        until(first.holds_up_another)
        first.commit()
        assert ids(second.result().claims) == ["b"]


def test_exchanges_that_cross_at_two_gates_do_not_deadlock(jobs, session):
    for task in TASKS:
        jobs.limit(rule(2, f"of {task}"), on=f"task:{task}")
        jobs.add(f"{task}1", f"{task}2", task=task)
    first, second = session(), session()
    assert (first.exchange(claim=1, tasks=["t"]), second.exchange(claim=1, tasks=["u"])) == (["t1"], ["u1"])
    with ThreadPoolExecutor(1) as threads:
        crossing = threads.submit(first.exchange, claim=1, tasks=["u"])
        until(second.holds_up_another)
        assert second.exchange(claim=1, tasks=["t"]) == []
        second.commit()
        assert crossing.result() == ["u2"]


def test_a_job_that_parks_while_its_limit_is_raised_is_woken(jobs, session):
    jobs.limit(rule(1, keyed=True))
    jobs.add_as("running", "a", keys=X)
    jobs.add("b", keys=X)
    parker = session()
    assert parker.exchange(claim=1) == []
    with ThreadPoolExecutor(1) as threads:
        raised = threads.submit(jobs.limit, rule(2, keyed=True))
        until(lambda: raised.done() or parker.holds_up_another())
        parker.commit()
    assert jobs.claim() == ["b"]


def test_a_start_counts_for_a_rate_from_the_end_of_its_wait_for_the_gate(jobs, session):
    jobs.limit(rule(2, period=SECOND))
    jobs.add("a", "b")
    first = session()
    assert first.exchange(claim=1) == ["a"]
    jobs.store.clock = None
    with ThreadPoolExecutor(1) as threads:
        second = threads.submit(jobs.claim)
        until(first.holds_up_another)
        freed_at = jobs.store.now()
        first.commit()
        assert second.result() == ["b"]
    assert jobs["b"].started_at > freed_at
    assert jobs.store.dump_rates("", 1)[0].starts[-1] > freed_at


@pytest.mark.parametrize("fair", [False, True], ids=["in order", "fair"])
def test_racing_exchanges_pass_no_limit_and_strand_no_job(jobs, session, fair):
    most = {"gate": 2, "second": 3, "of u": 4, "of v": 2, "ordered": 1}
    tasks = ("t", "u", "v")
    jobs.limit(rule(2, keyed=True), rule(3, "second", keyed=True))
    jobs.limit(rule(2, keyed=True), rule(4, "of u"), on="task:u")
    jobs.limit(rule(2, "of v"), on="task:v")
    if fair:
        share(jobs)
    backlog, gates = [], {}
    for id in numbered(400):
        task, key, second = random.choice(tasks), str(random.randrange(6)), str(random.randrange(3))
        keys = {"t": (("gate", key), ("second", second)), "u": (("gate", key),), "v": ()}[task]
        ordered = (OrderedGate(f"ordered#{key}", False),) * (random.random() < 0.2)
        backlog.append(new(id, task=task, keys=((FAIR, second),) * fair + keys, ordered_gates=ordered))
        gates[id] = [*keys, *[("ordered", key)] * len(ordered), *[(f"of {task}", "")] * (task != "t")]
    holders = {gate: set() for named in gates.values() for gate in named}
    started = []

    def work(own):
        held = []
        while held or not produced.done() or own.next_at is not None:
            for id in held:
                for gate in gates[id]:
                    holders[gate].remove(id)
            held = own.exchange(held, random.randint(1, 6), tasks)
            time.sleep(random.random() / 1000)  # as a sync would
            own.commit()
            jobs.clock.now += SECOND // 100  # a gate that met a locked job is woken again only later
            started.extend(held)
            for id in held:
                for gate in gates[id]:
                    holders[gate].add(id)
                    assert len(holders[gate]) <= most[gate[0]], gate

    def produce():
        for first in range(0, len(backlog), 5):
            jobs.store.enqueue(backlog[first : first + 5])
            jobs.sweep()

    sessions = [session() for _ in range(5)]
    with ThreadPoolExecutor(6) as threads:
        produced = threads.submit(produce)
        for each in sessions:
            each.next_at = 0
        list(threads.map(work, sessions))
        produced.result()
    sessions[0].next_at = 0
    work(sessions[0])  # the last jobs may have come after every session's last exchange
    assert sorted(started) == sorted(gates)
    assert not any(jobs.gate("#".join(filter(None, gate))).held for gate in holders)
