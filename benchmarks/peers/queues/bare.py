"""The ceiling: validation, a task for each job and a stored result, with one round trip for each 100 jobs.

It is no queue. It has no leases, retries, priorities or wake-ups.
"""

import asyncio
import json
import sqlite3
from collections.abc import Iterable
from typing import Any

import psycopg
import redis
import uvloop
from pydantic import TypeAdapter

from ..tally import CONCURRENCY, SQLITE_PATH, URL, record
from . import Arguments

SETTINGS = "not a queue: validates, claims 100 jobs, runs a task for each and stores the results, on uvloop"

Rows = list[tuple[int, Any]]  # ids, with arguments or with results


class Sqlite:
    def __init__(self) -> None:
        self.db = sqlite3.connect(SQLITE_PATH)
        self.db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")

    def create(self) -> None:
        self.db.executescript(
            "CREATE TABLE jobs (id INTEGER PRIMARY KEY, state INT DEFAULT 0, result TEXT, args BLOB);"
            "CREATE INDEX ready ON jobs (id) WHERE state = 0"
        )

    def add(self, payloads: list[bytes]) -> None:
        with self.db:
            self.db.execute(f"INSERT INTO jobs (args) VALUES {','.join(['(?)'] * len(payloads))}", payloads)

    def exchange(self, done: Rows) -> Rows:
        with self.db:
            self.db.executemany("UPDATE jobs SET state = 2, result = ? WHERE id = ?", [row[::-1] for row in done])
            return self.db.execute(
                "UPDATE jobs SET state = 1 WHERE id IN (SELECT id FROM jobs WHERE state = 0 ORDER BY id LIMIT ?)"
                " RETURNING id, args",
                [CONCURRENCY],
            ).fetchall()


class Postgres:
    def __init__(self) -> None:
        options = "-c enable_seqscan=off -c enable_bitmapscan=off -c enable_hashjoin=off -c enable_mergejoin=off"
        self.db = psycopg.connect(URL, autocommit=True, options=options)  # a new table has no statistics

    def create(self) -> None:
        self.db.execute(
            "CREATE TABLE jobs (id bigserial PRIMARY KEY, state int DEFAULT 0, result text, args bytea);"
            "ALTER TABLE jobs ALTER args SET STORAGE EXTERNAL;"
            "CREATE INDEX ON jobs (id) WHERE state = 0"
        )

    def add(self, payloads: list[bytes]) -> None:
        if len(payloads) == 1:
            self.db.execute("INSERT INTO jobs (args) VALUES (%b)", payloads)
        else:
            self.db.execute("INSERT INTO jobs (args) SELECT unnest(%b::bytea[])", [payloads])

    def exchange(self, done: Rows) -> Rows:
        return self.db.execute(
            "WITH settled AS (UPDATE jobs SET state = 2, result = done.value"
            " FROM json_each_text(%s::json) done WHERE id = done.key::bigint)"
            " UPDATE jobs SET state = 1 WHERE id = ANY(ARRAY("
            "SELECT id FROM jobs WHERE state = 0 ORDER BY id LIMIT %s FOR UPDATE SKIP LOCKED)) RETURNING id, args",
            [json.dumps(dict(done)), CONCURRENCY],
            binary=True,
        ).fetchall()


class Redis:
    ADD = """
    local id = redis.call('INCRBY', 'last', #ARGV) - #ARGV
    local ids, fields = {}, {}
    for i, args in ipairs(ARGV) do ids[i], fields[2 * i - 1], fields[2 * i] = id + i, id + i, args end
    redis.call('HSET', 'args', unpack(fields))
    redis.call('RPUSH', 'ready', unpack(ids))
    """
    EXCHANGE = """
    for _, row in ipairs(cjson.decode(ARGV[1])) do
        redis.call('HSET', 'results', row[1], row[2])
        redis.call('SREM', 'running', row[1])
    end
    local ids = redis.call('LPOP', 'ready', ARGV[2])
    if not ids then return {{}, {}} end
    redis.call('SADD', 'running', unpack(ids))
    return {ids, redis.call('HMGET', 'args', unpack(ids))}
    """

    def __init__(self) -> None:
        self.db = redis.Redis.from_url(URL, single_connection_client=True)
        self._add, self._exchange = map(self.db.register_script, (self.ADD, self.EXCHANGE))

    def create(self) -> None:
        self.db.script_load(self.ADD)

    def add(self, payloads: list[bytes]) -> None:
        self._add(args=payloads)

    def exchange(self, done: Rows) -> Rows:
        ids, payloads = self._exchange(args=[json.dumps(done), CONCURRENCY])
        return list(zip(map(int, ids), payloads, strict=True))


store = Sqlite() if URL.startswith("sqlite") else Redis() if URL.startswith("redis") else Postgres()
arguments = TypeAdapter(Arguments)
result = TypeAdapter(int)
connect = store.create


def enqueue_each(jobs: Iterable[Arguments]) -> None:
    for job in jobs:
        enqueue_bulk([job])


def enqueue_bulk(jobs: Iterable[Arguments]) -> None:
    store.add([arguments.dump_json(arguments.validate_python(job)) for job in jobs])


async def handle(job: int, payload: bytes) -> tuple[int, str]:
    return job, result.dump_json(result.validate_python(record(*arguments.validate_json(payload)))).decode()


def work() -> None:
    async def run() -> None:
        done: Rows = []
        while claimed := store.exchange(done):
            tasks = [asyncio.create_task(handle(*row)) for row in claimed]
            done = [await task for task in tasks]

    uvloop.run(run())
