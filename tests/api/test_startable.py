"""`Stats.startable` against what a claim with slots to spare then starts."""

import pytest

from treadle import Concurrency, Fair, Ordered, Rate
from treadle.jobs.startable import SAMPLE
from treadle.stores.types import SECOND, ClaimRequest, LeaseOwner


class Backlog:
    """A task under some limits, on a store whose clock the test moves."""

    def __init__(self, app, limits, queue_limits=()):
        self.app, self.now, self.claims = app, app.store.now(), 0
        app.store.clock = lambda: self.now
        app.queue("default", limits=list(queue_limits))

        @app.task(name="work", limits=limits)
        def work(key: int, size: int = 3) -> None: ...

        self.work = work
        app.worker().run(until_empty=True)  # which stores the limits

    def add(self, keys):
        self.app.enqueue_many([self.work.prepare(key) for key in keys])

    def claim(self, slots=10_000):
        self.claims += 1
        request = ClaimRequest(["work"], None, slots)
        return len(self.app.store.exchange(LeaseOwner("w", 9999 * SECOND), self.claims, [], [request]).claims)

    def read(self):
        stats = self.app.stats()
        return stats.startable, stats.oldest_startable.total_seconds()


@pytest.mark.parametrize(
    ("limits", "queue_limits", "expected"),
    [
        ([], [], 240),
        ([], [Fair(per="key")], 240),
        ([Concurrency(7)], [], 7),
        ([Concurrency(5, per="key")], [], 20),
        ([Concurrency(5, per="key")], [Fair(per="key"), Concurrency(12)], 12),
        ([Ordered(per="key")], [], 4),
        ([Rate(9, 60)], [], 9),
        ([Rate(9, 60, burst=3, per="key")], [], 12),
        ([Rate(20, 60, cost="size")], [], 6),
    ],
)
def test_it_counts_what_a_claim_would_start(app, limits, queue_limits, expected):
    backlog = Backlog(app, limits, queue_limits)
    backlog.add(key for key in range(4) for _ in range(60))
    backlog.now += 5 * SECOND
    assert backlog.read() == (expected, 5)
    assert backlog.claim(2) == 2
    assert backlog.read()[0] == expected - 2 == backlog.claim()
    assert backlog.read() == (0, 0)


def test_many_keys_are_never_counted_too_high_and_a_held_key_hides_no_other(app):
    backlog = Backlog(app, [Concurrency(2, per="key")])
    backlog.add([0] * 150)
    assert backlog.claim() == 2
    backlog.add([*range(1, SAMPLE + 51)] * 3)
    assert backlog.read()[0] == 2 * SAMPLE  # of 2 * (SAMPLE + 50)


def test_pauses_and_overrides_count_with_no_worker_to_wake_the_jobs(app):
    backlog = Backlog(app, [Concurrency(2, per="key", name="each")], [Fair(per="key", name="turns")])
    backlog.add([1, 2] * 10)
    assert backlog.claim() == 4
    app.limit("each").set(5)
    assert backlog.read()[0] == 6
    app.limit("turns").pause(key=1)
    assert backlog.read()[0] == 3
    app.queue("default").pause()
    assert backlog.read() == (0, 0)


def test_a_rate_that_opens_shows_its_room_but_not_the_wait_that_it_caused(app):
    backlog = Backlog(app, [Rate(4, 60)])
    backlog.add([1] * 20)
    assert backlog.claim() == 4
    backlog.now += 61 * SECOND
    assert backlog.read() == (4, 1)
    backlog.now += 600 * SECOND  # and no worker has come
    assert backlog.read() == (4, 661)
