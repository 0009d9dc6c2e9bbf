"""What a worker asks for while two of its exchanges overlap, and what it does with the answers."""

from math import inf

import pytest

from treadle import App
from treadle.jobs.history_recorder import HistoryRecorder
from treadle.stores.types import SECOND, LeaseOwner, Outcome
from treadle.worker.claim_state import ClaimState
from treadle.worker.executor import key_of
from treadle.worker.settings import WorkerSettings

SLOTS = 100


class Worker:
    """A claim state, with this as its executor."""

    is_remote = True

    def __init__(self, jobs, idle=None):
        self.app = app = App("memory://")

        def other(items: list[int]) -> None: ...

        self.idle = idle and (app.batch if "size" in idle else app.task)(name="idle", **idle)(other)
        task = app.task(name="nothing")(lambda: None)
        app.enqueue_many([task.prepare() for _ in range(jobs)])
        self.store, self.running, self.receipts, self.stopped = app.store, [], [], []
        self.state = ClaimState(
            app._context,
            WorkerSettings(None, None, SLOTS, 30, 600, 1, isolated=2),
            self,
            self.receipts.append,
            HistoryRecorder(app._context),
        )
        self.state.start_claiming(one_round=False)

    def capacity(self):
        return SLOTS

    def start(self, claims, members):
        self.running += claims

    def stop(self, key, reason):
        self.stopped.append(key)

    def finish(self, count):
        self.state.add_outcomes([Outcome(*key_of(self.running.pop()), "completed") for _ in range(count)])

    def land(self, exchange):
        reply = self.store.exchange(LeaseOwner("w", SECOND), exchange.number, exchange.outcomes, exchange.requests)
        self.state.apply_reply(exchange, reply)

    def overlap(self, finished):
        self.land(self.state.next_exchange())
        first = self.state.next_exchange()
        self.finish(finished)
        return first, self.state.next_exchange()


@pytest.mark.parametrize("finished", [25, 50])
def test_together_they_claim_only_for_free_slots(finished):
    worker = Worker(1000)
    for exchange in worker.overlap(finished):
        worker.land(exchange)
    assert len(worker.running) == len(worker.state.status().held) == SLOTS


def test_a_few_outcomes_wait_for_the_exchange_that_is_under_way():
    worker = Worker(1000)
    first, second = worker.overlap(3)
    assert second is None
    worker.land(first)
    assert len(worker.state.next_exchange().outcomes) == 3


def test_one_that_is_overtaken_is_not_taken_for_an_empty_queue():
    worker = Worker(1000)
    for exchange in reversed(worker.overlap(50)):
        worker.land(exchange)
    assert (len(worker.running), worker.state.status().drained_at > -inf) == (50, False)
    worker.land(worker.state.next_exchange())
    assert len(worker.running) == SLOTS


def test_a_retry_starts_only_after_the_callback_of_the_attempt_before():
    worker = Worker(1)
    worker.land(worker.state.next_exchange())
    key = key_of(worker.running.pop())
    worker.state.add_outcomes([Outcome(*key, "retrying")], {key: print})
    worker.land(worker.state.next_exchange())
    assert (worker.state.status().claimed, len(worker.receipts), worker.running) == (2, 1, [])
    worker.state.receipts_delivered()
    assert [claim.attempt for claim in worker.running] == [2]


def test_a_job_that_is_settled_during_a_heartbeat_is_not_taken_for_lost():
    worker = Worker(3)
    worker.land(worker.state.next_exchange())
    lost, *_ = keys = list(map(key_of, worker.running))
    worker.finish(1)
    worker.land(worker.state.next_exchange())
    worker.finish(1)
    assert worker.state.next_exchange().outcomes
    worker.state.apply_heartbeat(dict.fromkeys(keys, "lost"))
    assert worker.stopped == [lost]


def test_a_worker_that_found_no_work_does_not_ask_again_until_it_is_nudged():
    worker = Worker(0)
    worker.land(worker.state.next_exchange())
    assert worker.state.next_exchange() is None
    worker.state.nudge()
    assert worker.state.next_exchange().requests


@pytest.mark.parametrize("idle", [{"isolated": True}, {"size": 10}])
def test_an_idle_task_does_not_stop_exchanges_from_overlapping(idle):
    worker = Worker(1000, idle)
    first, second = worker.overlap(50)
    assert (first.wanted, second.wanted, len(second.requests)) == (50, 50, 1)
    worker.land(first)
    worker.land(second)
    assert len(worker.running) == SLOTS


def test_overlapping_exchanges_claim_no_more_isolated_jobs_than_there_are_processes():
    worker = Worker(50, {"isolated": True})
    worker.land(worker.state.next_exchange())
    worker.app.enqueue_many([worker.idle.prepare([]) for _ in range(10)])
    first = worker.state.next_exchange()
    worker.finish(50)
    for exchange in first, worker.state.next_exchange():
        worker.land(exchange)
    assert [claim.task for claim in worker.running] == ["idle"] * 2


def test_a_request_that_left_out_isolated_jobs_is_not_taken_for_an_empty_queue(monkeypatch):
    monkeypatch.setattr("treadle.worker.slots._ISOLATED_INTERVAL", 600)
    worker = Worker(50, {"isolated": True})
    worker.land(worker.state.next_exchange())
    worker.idle.enqueue([])
    worker.finish(50)
    worker.land(worker.state.next_exchange())
    assert (worker.running, worker.state.status().drained_at) == ([], -inf)
    worker.land(worker.state.next_exchange())
    assert [claim.task for claim in worker.running] == ["idle"]
