"""What a worker claims ahead from a distant store, on a clock that the test moves."""

import time
from types import SimpleNamespace

import pytest

from treadle import App, Concurrency, Debounce, Ordered, Rate, Unique
from treadle.jobs.history_recorder import HistoryRecorder
from treadle.stores.types import SECOND, LeaseOwner, Outcome
from treadle.tasks.declarations import write_declarations
from treadle.testing.conformance.driver import Driver, rule
from treadle.worker.claim_state import ClaimState
from treadle.worker.executor import Loan, key_of
from treadle.worker.settings import WorkerSettings

SLOTS = 10


class Worker:
    """A claim state with this as its executor, which steps through time a millisecond at a go."""

    is_remote = True

    def __init__(self, monkeypatch, *, round_trip=5, handler=20, other=None, app=None):
        self.ms = 0
        clock = SimpleNamespace(monotonic=lambda: 1 + self.ms / 1000, perf_counter=lambda: 1 + self.ms / 1000)
        for module in "claim_state", "claims_ahead", "pace", "slots":
            monkeypatch.setattr(f"treadle.worker.{module}.time", clock)
        self.app = app or App("memory://")
        self.plain = self.app.task(name="plain")(lambda: None)
        self.other = self.app.task(name="other", **other or {})(lambda n=0: None)
        self.round_trip, self.handler, self.slots = round_trip, handler, SLOTS
        self.running, self.lent, self.started, self.handed_back = {}, {}, [], []
        self.in_flight, self.most_waiting = None, 0
        context = self.app._context
        write_declarations(self.app.store, context.declarations(["plain", "other"]), as_worker=True)
        settings = WorkerSettings(None, None, SLOTS, 30, 1, 1, isolated=2)
        self.state = ClaimState(context, settings, self, print, HistoryRecorder(context))
        self.state.note_round_trip(round_trip / 1000)
        self.state.start_claiming(one_round=False)

    def enqueue(self, task, count):
        return self.app.enqueue_many([task.prepare() for _ in range(count)])

    def capacity(self):
        return self.slots

    def start(self, claims, members):
        self.started += claims
        self.running |= dict.fromkeys(claims, self.ms + self.handler)
        assert len(self.running) <= self.slots

    def stop(self, key, reason):
        pass

    @property
    def waiting(self):
        return set(self.state.status().held) - set(map(key_of, self.started + self.handed_back))

    def run(self, ms):
        """Returns the share of the time that the slots were busy."""
        busy = 0
        for self.ms in range(self.ms + 1, self.ms + ms + 1):  # noqa: B020
            if ended := [claim for claim, at in self.running.items() if at <= self.ms]:
                self.running = {claim: at for claim, at in self.running.items() if at > self.ms}
                self.state.add_outcomes([Outcome(*key_of(claim), "completed") for claim in ended])
            if self.in_flight and self.in_flight[0] <= self.ms:
                (_, exchange), self.in_flight = self.in_flight, None
                reply = self.app.store.exchange(
                    LeaseOwner("w", 60 * SECOND), exchange.number, exchange.outcomes, exchange.requests
                )
                self.handed_back += [each for each in exchange.outcomes if each.state == "ready"]
                self.state.apply_reply(exchange, reply)
                self.most_waiting = max(self.most_waiting, len(self.waiting))
            if exchange := self.state.next_exchange():
                assert not self.in_flight
                self.in_flight = self.ms + self.round_trip, exchange
            busy += len(self.running)
        return busy / ms / SLOTS

    def run_until_some_wait(self):
        self.enqueue(self.plain, 400)
        self.run(400)
        while not self.waiting:
            self.run(1)
            assert self.ms < 500
        return self.waiting


@pytest.fixture
def worker(monkeypatch):
    return Worker(monkeypatch)


def test_slots_stay_busy_and_jobs_start_in_order(worker):
    jobs = worker.enqueue(worker.plain, 400)
    worker.run(400)
    assert worker.run(300) > 0.98
    assert (0 < worker.most_waiting <= 6, worker.handed_back) == (True, [])
    assert [claim.id for claim in worker.started] == [job.id for job in jobs[: len(worker.started)]]


@pytest.mark.parametrize("slots", [1, 2, SLOTS])
@pytest.mark.parametrize("options", [{"limits": [Concurrency(99)]}, {"isolated": True}])
def test_jobs_start_in_order_among_those_of_a_task_that_may_not_wait(monkeypatch, slots, options):
    worker = Worker(monkeypatch, other=options)
    worker.slots = slots
    jobs = worker.enqueue(worker.plain, 20 * slots) + worker.enqueue(worker.other, 1) + worker.enqueue(worker.plain, 30)
    worker.run(1300)
    assert (worker.most_waiting > 0, worker.handed_back) == (True, [])
    # Where the isolated job has a request of its own, it may share an exchange with later jobs.
    places = {claim.id: place for place, claim in enumerate(worker.started)}
    assert abs(places.pop(jobs.pop(20 * slots).id) - 20 * slots) < slots
    assert list(places) == [job.id for job in jobs]


@pytest.mark.parametrize(
    "options",
    [
        {"isolated": True},
        {"limits": [Concurrency(2)]},
        {"limits": [Concurrency(1, per="n")]},
        {"limits": [Rate(2, 3600)]},
        {"limits": [Ordered(per="n")]},
    ],
)
def test_a_held_backlog_does_not_keep_others_from_being_claimed_ahead(monkeypatch, app, options):
    worker = Worker(monkeypatch, handler=60_000, other=options, app=app)
    app.enqueue_many([worker.other.prepare(n % 2) for n in range(40)])
    worker.run(1100)
    worker.handler = 20
    worker.enqueue(worker.plain, 200)
    worker.state.nudge()
    worker.run(200)
    assert (worker.run(100) > 0.98, [claim.task for claim in worker.started].count("other")) == (True, 2)


@pytest.mark.parametrize(("round_trip", "handler"), [(1, 10), (5, 120)])
def test_none_is_claimed_ahead_if_the_store_is_near_or_handlers_are_long(monkeypatch, round_trip, handler):
    worker = Worker(monkeypatch, round_trip=round_trip, handler=handler)
    worker.enqueue(worker.plain, 300)
    worker.run(25 * handler)
    assert (len(worker.started) > 200, worker.most_waiting) == (True, 0)


@pytest.mark.parametrize(
    "options",
    [{"attempts": 1}, {"expires": 600}, {"limits": [Concurrency(99)]}, {"isolated": True}, {"dedupe": Unique()}],
)
def test_a_task_that_may_not_wait_is_left_out_and_is_not_starved(monkeypatch, options):
    worker = Worker(monkeypatch, other=options)
    worker.run_until_some_wait()
    jobs = worker.app.enqueue_many([worker.other.using(priority=-1).prepare(n) for n in range(10)])
    ids = {job.id for job in jobs}
    for _ in range(300):
        worker.run(1)
        assert ids.isdisjoint(id for id, _ in worker.waiting)
    assert (ids <= {claim.id for claim in worker.started}, worker.handed_back) == (True, [])


@pytest.mark.parametrize("options", [{"expires": 600}, {"isolated": True}])
def test_other_jobs_are_found_though_every_exchange_has_free_slots(monkeypatch, options):
    worker = Worker(monkeypatch, handler=1, other=options)
    worker.enqueue(worker.plain, 2500)
    worker.run(230)
    assert worker.most_waiting
    job = worker.other.using(priority=-1).enqueue()
    worker.run(230)
    assert job.info().state == "completed"


@pytest.mark.parametrize("record", ["task:other", "queue:limited"])
def test_a_limit_that_only_the_store_knows_of_counts_too(worker, record):
    Driver(worker.app.store).limit(rule(99), on=record)
    worker.run_until_some_wait()
    ids = {job.id for job in worker.enqueue(worker.other.using(queue="limited"), 10)}
    for _ in range(350):
        worker.run(1)
        assert ids.isdisjoint(id for id, _ in worker.waiting)
    assert (ids <= {claim.id for claim in worker.started}, worker.handed_back) == (True, [])


@pytest.mark.parametrize("options", [{"attempts": 1}, {"expires": 600}, {"dedupe": Debounce(0.001, key="a")}])
@pytest.mark.parametrize("queue", ["default", "another"])
def test_a_job_whose_own_options_forbid_it_never_waits_and_is_not_starved(worker, options, queue):
    worker.run_until_some_wait()
    job = worker.plain.using(priority=-1, queue=queue, **options).enqueue()
    time.sleep(0.002)  # the debounce, by the store's clock
    for _ in range(100):
        worker.run(1)
        assert job.id not in dict(worker.waiting)
    assert (job.info().state, job.info().attempt, worker.handed_back) == ("completed", 1, [])
    worker.enqueue(worker.plain, 500)
    worker.run(1100)
    assert worker.run(100) > 0.98


@pytest.mark.parametrize("cause", ["slow handlers", "no child", "pause"])
def test_jobs_that_cannot_start_go_back_with_their_attempt(worker, cause):
    worker.run_until_some_wait()
    if cause == "slow handlers":
        worker.handler = 60_000
        worker.running = dict.fromkeys(worker.running, 60_000)
    elif cause == "no child":
        worker.slots = 0
        worker.start = lambda claims, members: worker.started.extend(claims)  # they were claimed for free slots
    else:
        worker.state.stop_claiming()
    worker.run(15 if cause == "pause" else 125)
    assert (worker.waiting, bool(worker.handed_back)) == (set(), True)
    count = len(worker.handed_back)
    worker.run(1500)
    stored = worker.app.store.get([outcome.id for outcome in worker.handed_back]).values()
    assert ({(job.state, job.attempt) for job in stored}, len(worker.handed_back)) == ({("ready", 0)}, count)


def test_a_job_that_is_cancelled_while_it_waits_never_starts(worker):
    key = min(worker.run_until_some_wait())
    (job := worker.plain.job(key[0])).cancel()
    worker.state.apply_heartbeat({key: "cancel"})
    worker.run(50)
    assert (job.info().state, key in map(key_of, worker.started)) == ("cancelled", False)


def test_a_lender_gets_its_slot_back_before_a_job_that_waits(worker):
    worker.run_until_some_wait()
    lender, _ = worker.running.popitem()
    worker.state.lend(Loan(key_of(lender), "plain", "default"), lambda answer: None)
    worker.run(30)
    worker.state.retake(key_of(lender), lambda: worker.running.update({lender: 60_000}))
    worker.run(30)
    assert (lender in worker.running, len(worker.running) <= SLOTS) == (True, True)
    worker.run(100)
