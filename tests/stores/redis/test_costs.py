"""How much a claim asks of the server, in commands and in the members of sorted sets that it reads."""

from collections import Counter

import pytest
import redis
from support.servers import RedisServer

from treadle.stores.types import ClaimRequest, Dedupe
from treadle.testing.conformance.driver import Driver, new, numbered, rule

from .conftest import Open


def drain_commands(server: RedisServer, jobs: Driver, count: int, request: ClaimRequest) -> list[list[str]]:
    """Claims `count` jobs in one exchange and completes them in another. Returns the commands of the two scripts."""
    with redis.Redis.from_url(server.url, protocol=2) as client:
        client.config_set("slowlog-max-len", 100_000)
        client.config_set("slowlog-log-slower-than", 0)
        client.slowlog_reset()
        claims = jobs.exchange(requests=[request]).claims
        assert len(claims) == count
        jobs.exchange([jobs.outcome(claim.id) for claim in claims])
        entries = client.execute_command("SLOWLOG", "GET", -1)
    commands = [[word.decode("latin-1") for word in entry[3]] for entry in entries]
    return [words for words in commands if len(words) > 1 and words[1].startswith("{app}")]


@pytest.mark.parametrize(("task", "queues"), [("other", None), ("t", ["default"])])
def test_a_claim_reads_no_queue_that_it_does_not_serve(
    server: RedisServer, connect: Open, task: str, queues: list[str] | None
) -> None:
    jobs = Driver(connect(server.url))
    jobs.store.enqueue([new(f"other{n}", task=task, queue=f"queue{n}") for n in range(2000)])
    jobs.add(*numbered(10))
    commands = drain_commands(server, jobs, 10, ClaimRequest(["t"], queues, 20))
    reads = [words for words in commands if words[1].endswith(":busy") and words[0] not in ("ZCARD", "ZREM")]
    assert reads == [["ZMSCORE", "{app}:busy", "unranked:default\x1ft", "ranked:default\x1ft"]]
    assert len(commands) < 60


def test_a_task_is_claimed_from_all_of_its_queues_beside_many_that_are_not_served(
    server: RedisServer, connect: Open
) -> None:
    jobs = Driver(connect(server.url))
    jobs.store.enqueue([new(f"other{n}", task="other", queue=f"queue{n}") for n in range(100)])
    jobs.add("appended", queue="a")
    jobs.add("urgent", queue="b", priority=-1)
    jobs.add("moved", queue="c")
    jobs.patch("moved", queue="d")
    assert jobs.claim() == ["appended", "urgent", "moved"]


def test_plain_jobs_beside_an_idle_limit_take_no_command_each(server: RedisServer, connect: Open) -> None:
    jobs = Driver(connect(server.url))
    jobs.limit(rule(1), on="task:u")
    jobs.exchange()
    jobs.add(*numbered(200), spec='{"timeout":60}')
    assert len(drain_commands(server, jobs, 200, ClaimRequest(["t", "u"], None, 200))) < 60


def test_a_job_in_a_lane_of_its_own_takes_four_commands(server: RedisServer, connect: Open) -> None:
    jobs, tasks = Driver(connect(server.url)), numbered(100, "task")
    jobs.store.enqueue([new(f"{task}-{round}", task=task) for round in range(3) for task in tasks])
    assert len(drain_commands(server, jobs, 100, ClaimRequest(tasks, None, 100))) < 4 * 100 + 60


def test_a_claim_passes_over_more_held_lanes_than_it_asks_for_jobs(server: RedisServer, connect: Open) -> None:
    jobs, tasks = Driver(connect(server.url)), numbered(8, "task")
    jobs.limit(rule(1, keyed=True), on="queue:default")
    jobs.store.enqueue(
        [new(task, task=task, keys=(("gate", key),)) for task, key in zip(tasks, "xxxxyzwv", strict=True)]
    )
    reply = jobs.exchange(requests=[ClaimRequest([task for task in tasks if task != "task5"], None, 3)])
    assert [claim.id for claim in reply.claims] == ["task0", "task4", "task6"]


def test_a_unique_job_takes_only_the_reads_of_its_key(server: RedisServer, connect: Open) -> None:
    jobs = Driver(connect(server.url))
    jobs.store.enqueue([new(id, dedupe=Dedupe(id, "finished")) for id in numbered(100)])
    keys = Counter(words[1] for words in drain_commands(server, jobs, 100, ClaimRequest(["t"], None, 100)))
    assert keys.total() - keys["{app}:dedupe"] < 60
    assert keys["{app}:dedupe"] <= 3 * 100


def test_exchanges_overlap_only_while_their_jobs_are_costly_for_the_server(server: RedisServer, connect: Open) -> None:
    jobs, tasks = Driver(connect(server.url)), numbered(10, "task")
    jobs.limit(rule(5), on="task:u")
    jobs.exchange()
    jobs.store.enqueue([new("limited", task="u"), new("plain"), *(new(task, task=task) for task in tasks)])
    overlaps = []
    for wanted in ["u"], ["t"], tasks:
        assert jobs.exchange(requests=[ClaimRequest(wanted, None, 20)]).claims
        overlaps.append(jobs.store.pipelines())
    assert overlaps == [True, False, True]
