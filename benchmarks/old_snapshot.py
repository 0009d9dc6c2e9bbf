"""The pages that PostgreSQL reads for a job while another transaction holds an old snapshot.

`PYTHONPATH=tests .venv/bin/python benchmarks/old_snapshot.py` starts its own server. Load does not change the figures.
"""

import json
import secrets
from collections.abc import Iterator
from contextlib import closing

import psycopg
from support.servers import PostgresServer

from treadle.stores.postgres import PostgresStore
from treadle.stores.types import SECOND, LimitRule, NewJob, OrderedGate
from treadle.testing.conformance.driver import TASKS, Driver, new, rule
from treadle.testing.conformance.fairness import FAIR_RULE

MARKS = (1000, 5000)  # jobs since the snapshot began
MEASURED = 62  # jobs at each mark
BACKLOG = 500  # jobs that wait throughout
LIMITS = {
    "No limit": None,
    "A full `Concurrency`": rule(1),
    "A full `Concurrency` with a key": rule(1, keyed=True),
    "A spent `Rate`": rule(1, period=10),
    "A spent `Rate` with a key": rule(1, keyed=True, period=10),
    "`Ordered`": LimitRule(name="gate", keyed=True, per=["key"], max=1, period=None, burst=None, kind="ordered"),
    "`Fair`": FAIR_RULE,
}


def job_under(limit: LimitRule | None, number: int) -> NewJob:
    if limit is None or not limit["keyed"]:
        return new(str(number))
    if limit.get("kind") == "ordered":
        return new(str(number), ordered_gates=(OrderedGate("gate#x", False),))
    return new(str(number), keys=((limit["name"], "x"),))


def pages_per_job(url: str, limit: LimitRule | None, *, old_snapshot: bool) -> Iterator[float]:
    """Yields a figure for each mark. An exchange completes one job and claims one. A shut gate refuses a second."""
    namespace = f"benchmark_{secrets.token_hex(4)}"
    call = f"SELECT {namespace}.entry_exchange(%s, %s) WHERE {namespace}.share_write_lock()"
    fetched = "SELECT sum(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class WHERE relnamespace = %s::regnamespace"
    slots = 1 if limit in (None, FAIR_RULE) else 2
    with (
        closing(PostgresStore.from_url(url, namespace)) as store,
        psycopg.connect(url) as worker,
        psycopg.connect(url) as old,
    ):
        jobs = Driver(store)
        if limit:
            jobs.limit(limit, on="queue:default")
        store.enqueue([job_under(limit, number) for number in range(BACKLOG)])
        if old_snapshot:
            old.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            old.execute("SELECT 1")
        pages = 0
        for number in range(1, MARKS[-1] + MEASURED + 1):
            is_measured = any(0 < number - mark <= MEASURED for mark in MARKS)
            jobs.clock.now += 10
            request = {"owner": ["worker", SECOND], "number": number, "outcomes": [], "results": {}}
            request["tokens"] = {str(number - 2): f"worker:{number - 1}"} if number > 1 else {}
            request["claim_requests"] = [[{TASKS[0]: None}, None, slots, 0]]
            if is_measured:
                pages -= worker.execute(fetched, [namespace]).fetchall()[0][0]
            [[reply]] = worker.execute(call, [json.dumps(request), jobs.now])
            if is_measured:
                pages += worker.execute(fetched, [namespace]).fetchall()[0][0]
            worker.commit()
            assert [batch[0] for batch in reply[1]] == [[str(number - 1)]]
            if number % 10 == 0:
                store.enqueue([job_under(limit, BACKLOG + each) for each in range(number - 10, number)])
            if number - MEASURED in MARKS:
                yield pages / MEASURED
                pages = 0


if __name__ == "__main__":
    with PostgresServer("autovacuum=off") as server:
        for name, each in LIMITS.items():
            alone = next(pages_per_job(server.url, each, old_snapshot=False))
            figures = [alone, *pages_per_job(server.url, each, old_snapshot=True)]
            print("|", " | ".join([name, *(f"{figure:,.0f}" for figure in figures)]), "|", flush=True)
