"""What is particular to Redis in its migration, and in sharing a namespace with later releases."""

import json
import struct
from contextlib import ExitStack, closing
from itertools import count

import pytest
import redis
from migrations.samples.make import HERE, NAMESPACE
from support.servers import RedisServer, free_port
from support.waiting import until

from treadle.model.errors import IncompatibleStore, StoreSealed, StoreUnavailable
from treadle.stores.formats import FORMAT, RELEASE
from treadle.stores.redis.addresses import read_url
from treadle.stores.redis.client import ScriptClient
from treadle.stores.types import SECOND, Seal
from treadle.stores.urls import open_store
from treadle.testing.conformance.driver import Driver, numbered, rule
from treadle.testing.conformance.portable import dump

from .conftest import Open, Start, command, run_one

FORMAT_KEY = "{app}:format"
GATE = "Concurrency:task:limited:"


def load_sample(server: RedisServer, namespace: str = "app", copies: int = 0) -> None:
    """Loads format 1's sample, with copies of its job at an ordered gate, and as many idle gates."""
    with redis.Redis.from_url(server.url) as client, client.pipeline(transaction=False) as pipeline:
        for line in (HERE / "redis-1.jsonl").read_text("utf-8").replace(NAMESPACE, namespace).splitlines():
            pipeline.execute_command(*(word.encode("latin-1") for word in json.loads(line)))
        pipeline.execute()
        if names := {name: seq for seq, name in enumerate(numbered(copies), 100)}:
            client.hset(
                f"{{{namespace}}}:jobs", mapping=dict.fromkeys(names, client.hget(f"{{{namespace}}}:jobs", "front"))
            )
            client.zadd(f"{{{namespace}}}:state2:default\x1fordered", names)
            client.hset(f"{{{namespace}}}:gates", mapping=dict.fromkeys(names, bytes(48)))


def contents(server: RedisServer, namespace: str) -> dict[bytes, object]:
    with redis.Redis.from_url(server.url) as client:
        readers = {
            b"string": client.get,
            b"hash": client.hgetall,
            b"set": client.smembers,
            b"zset": lambda key: client.zrange(key, 0, -1, withscores=True),
        }
        return {key.partition(b":")[2]: readers[client.type(key)](key) for key in client.keys(f"{{{namespace}}}:*")}


def test_a_migration_works_on_a_full_cluster_under_the_manuals_acl(start: Start, connect: Open) -> None:
    server = start("--cluster-enabled", "yes", "--cluster-port", free_port())
    command(server, "CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    until(lambda: "cluster_state:ok" in command(server, "CLUSTER", "INFO"))
    load_sample(server)
    command(server, "ACL", "SETUSER", "me", "on", ">p", "~{app}:*", "&{app}:*", "+@all", "-@dangerous")
    command(server, "CONFIG", "SET", "maxmemory", 1)
    jobs = Driver(connect(f"redis+cluster://me:p@127.0.0.1:{server.port}"))
    assert (jobs["parked"].parked_on, jobs.gate(GATE)[1:3]) == (GATE, (1, 1))
    jobs.patch("running", state="cancelled")
    assert jobs.claim(tasks=["limited", "unique"]) == ["parked", "keyed"]
    assert len(dump(jobs).jobs) == 13


def test_a_migration_leaves_no_old_name_and_indexes_every_scope(server: RedisServer, connect: Open) -> None:
    load_sample(server)
    records = dump(Driver(connect(server.url))).records
    stored = contents(server, "app")
    scopes = {key.decode().removeprefix("records:") for key in stored if key.startswith(b"records:")}
    assert {record.scope for record in records} == {scope for scope in scopes if not scope.startswith("job:")}
    old_keys = b"crowded judged line numbers plain pulse pulses runs migration".split()
    assert not {key.partition(b":")[0] for key in stored}.intersection(old_keys)
    assert not [key for key in stored if key.startswith(b"parked") and b"Ordered" in key]
    text = repr({key: value for key, value in stored.items() if key != b"records:schedules"})
    assert [old for old in ("plain:", "watched", "lines", "limited:0", "ordered:0") if old in text] == []


def test_a_migrated_rate_remembers_its_starts(server: RedisServer, connect: Open) -> None:
    load_sample(server)
    jobs = Driver(connect(server.url))
    command(server, "HSET", "{app}:gates", "gate", struct.pack("<6d", 0, 0, -1, jobs.now + SECOND, 0, 0))
    command(server, "LPUSH", "{app}:starts:gate", jobs.now, jobs.now)
    jobs.store.migrate(force=True)
    jobs.limit(rule(3, period=SECOND))
    jobs.add("a", "b")
    assert jobs.claim() == ["a"]


class Killed(BaseException):
    pass


def test_a_migration_takes_short_steps_and_goes_on_from_any_of_them(
    server: RedisServer, connect: Open, monkeypatch: pytest.MonkeyPatch
) -> None:
    for namespace in "app", "whole":
        load_sample(server, namespace, copies=1500)
    connect(server.url, "whole").migrate(force=True)
    run = ScriptClient.run

    def die_after_a_step(client: ScriptClient, name: str, *texts: str) -> object:
        if (reply := run(client, name, *texts)) and '"step"' in texts[1]:
            raise Killed
        return reply

    monkeypatch.setattr(ScriptClient, "run", die_after_a_step)
    for kills in count():
        try:
            connect(server.url).migrate(force=True)
            break
        except Killed:
            assert command(server, "GET", FORMAT_KEY).endswith("migrating")
            if kills == 5:  # among the gates; a restart changes the order of every hash
                server.restart()
    assert kills > 6
    migrated = contents(server, "app")
    assert migrated == contents(server, "whole")
    assert (len(migrated[b"gates"]), b"lines" in b"".join(migrated[b"jobs"].values())) == (1502, False)


def test_a_store_that_may_not_migrate_ends_a_migration_but_begins_none(server: RedisServer, connect: Open) -> None:
    load_sample(server)
    before, careful = contents(server, "app"), open_store(server.url, "app", migrate=False)
    with pytest.raises(IncompatibleStore, match=r"format 1.*treadle migrate"):
        careful.stats()
    assert contents(server, "app") == before
    client = ScriptClient(read_url(server.url), "app")
    client.run("migrations/format_2", "", '{"action": "begin", "force": true}')
    client.close()
    assert careful.get(["parked"])["parked"].parked_on == GATE
    careful.close()


def test_a_later_format_is_used_for_as_long_as_it_admits_this_release(server: RedisServer, connect: Open) -> None:
    store, later = connect(server.url), f"treadle {FORMAT + 1} {RELEASE}"
    command(server, "SET", FORMAT_KEY, later)
    store.migrate()
    assert run_one(store) == "a"
    jobs = Driver(store)
    store.seal(Seal("writes", "why", "id"))
    with pytest.raises(StoreSealed):
        jobs.add("b")
    store.seal(None)
    assert command(server, "GET", FORMAT_KEY) == later
    command(server, "SET", FORMAT_KEY, later + " migrating")
    with pytest.raises(StoreUnavailable, match="being migrated"):
        jobs.add("b")
    command(server, "SET", FORMAT_KEY, f"treadle {FORMAT + 1} 10.0.0")
    with pytest.raises(IncompatibleStore, match=r"10\.0\.0.*Upgrade"):
        jobs.add("b")
    assert command(server, "HKEYS", "{app}:jobs") == ["a"]


def test_a_store_that_may_not_migrate_outlives_the_loss_of_its_data(server: RedisServer, stack: ExitStack) -> None:
    store = stack.enter_context(closing(open_store(server.url, "app", migrate=False)))
    for _ in range(2):
        assert (store.exists(), store.sweep(1).lost, command(server, "DBSIZE")) == (False, [], 0)
        assert (run_one(store), store.exists()) == ("a", True)
        command(server, "FLUSHALL")
