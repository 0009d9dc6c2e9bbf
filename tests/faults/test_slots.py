"""How `treadle worker` shares its slots and processes."""

import os
import signal
from contextlib import closing

import pytest
from support.platforms import posix
from support.servers import Proxy
from support.waiting import until

from .harness import PATIENCE, Fleet, errors, is_alive, reach


@pytest.fixture
def fleet(tmp_path):
    with closing(Fleet(tmp_path, f"sqlite:///{tmp_path}/jobs.db", "treadle", "slots_workload.py")) as fleet:
        yield fleet


def worker_with(fleet, module, constant, value, *flags):
    (fleet.folder / "tuned.py").write_text(
        f"from workload import *\nfrom treadle.worker.processes import {module}\n{module}.{constant} = {value}\n"
    )
    return fleet.worker(*flags, target="tuned:app")


def running(fleet):
    return fleet.app.stats().counts["running"]


@posix
def test_isolated_jobs_take_turns_at_their_processes_while_others_run_past(fleet):
    first, second, third = (fleet.enqueue("alone", name, attempts=1) for name in "abc")
    beside = fleet.enqueue("shared", "beside")
    worker_with(fleet, "pool", "ISOLATED_IDLE_SECONDS", 1, "--isolated", 1, "-c", 2)
    process = fleet.started("a")
    assert fleet.started("beside") != process
    assert (second.info().state, third.info().state) == ("ready", "ready")

    fleet.release("a", "c")
    assert first.result(PATIENCE) == fleet.started("b") == process
    os.kill(process, signal.SIGKILL)
    process = third.result(PATIENCE)
    assert errors(second) == ["WorkerLost"]

    batch = fleet.app.enqueue_many(fleet.app.tasks["alone_in_batches"].prepare(name) for name in "xyz")
    assert [job.result(PATIENCE) for job in batch] == [3, 3, 3]
    until(lambda: not is_alive(process), PATIENCE)
    fleet.release("beside")
    assert (beside.result(PATIENCE), errors(beside)) == (fleet.started("beside"), [])


def test_handlers_of_every_kind_lend_the_only_slot(fleet):
    fleet.release("a", "b", "c")
    jobs = [fleet.enqueue("parent", "a"), fleet.enqueue("async_parent", "b"), fleet.enqueue("alone_parent", "c")]
    assert fleet.worker("-c", 1, "--isolated", 1, "--until-empty").wait() == 0
    first, second, (parent, child) = (job.result(0) for job in jobs)
    assert len({first, second, parent, child}) == 3
    assert [event for event, _, _ in fleet.log()] == ["start", "end"] * 3


def test_a_retired_childs_jobs_keep_their_slots(fleet):
    jobs = [fleet.enqueue("shared", name) for name in "abcde"]
    fleet.worker("-c", 3, "--max-jobs", 2)
    assert fleet.started("c") != fleet.started("a")
    assert running(fleet) == 3
    fleet.release("a")
    jobs[0].result(PATIENCE)
    assert fleet.started("d") == fleet.started("c")


def test_hung_jobs_keep_their_slots_but_not_for_ever(fleet):
    hung = [fleet.enqueue("shared", name, timeout=0.1, attempts=1) for name in "ab"]
    beside, after = fleet.enqueue("shared", "beside"), fleet.enqueue("shared", "after")
    worker_with(fleet, "hung_jobs", "CROWDED_SECONDS", 1, "-c", 3)
    fleet.started("after")
    assert [job.info().state for job in hung] == ["failed", "failed"]
    fleet.release("beside", "after")
    assert beside.result(PATIENCE) == after.result(PATIENCE)
    assert (beside.info().attempt, errors(beside)) == (1, [])


def test_a_job_that_crashed_its_process_meets_no_new_bystanders(fleet):
    poison = fleet.enqueue("poison", 7, attempts=2)
    lost = [fleet.enqueue("shared", f"lost-{n}", attempts=2) for n in range(7)]
    later = [fleet.enqueue("shared", f"later-{n}", attempts=1) for n in range(8)]
    fleet.worker("-c", 8)
    reach(poison, "failed")
    until(lambda: {name for _, name, _ in fleet.log()} >= {"later-0", *(f"lost-{n}" for n in range(7))})
    until(lambda: len({name for _, name, pid in fleet.log() if is_alive(pid)}) == 8, PATIENCE)  # side by side
    fleet.release(*(f"{kind}-{n}" for kind in ("lost", "later") for n in range(8)))
    assert all(job.result(PATIENCE) for job in lost + later)
    assert sorted(len(errors(job)) for job in lost) == [1] * 6 + [2]
    assert errors(poison) == ["WorkerLost"] * 3


@posix
def test_isolated_jobs_are_replaced_cancelled_and_handed_back(fleet):
    fleet.release("a")
    first, cancelled, last = (fleet.enqueue("alone", name) for name in "abc")
    worker = fleet.worker("--isolated", 1, "--max-jobs", 1, "--grace", 0)
    assert fleet.started("b") != first.result(PATIENCE)
    assert not is_alive(first.result(0))
    cancelled.cancel()
    fleet.started("c")
    worker.signal(signal.SIGTERM)
    assert (worker.wait(), cancelled.info().state, last.info().state, errors(last)) == (0, "cancelled", "ready", [])


@posix
@pytest.mark.parametrize("backend", ["postgres", "redis"], indirect=True)
def test_jobs_claimed_ahead_go_back_untouched_when_handlers_stall(backend, app, tmp_path):
    with (
        closing(Proxy(backend.url)) as proxy,
        closing(Fleet(tmp_path, proxy.url, backend.namespace, "slots_workload.py")) as fleet,
    ):
        quick, shared = fleet.app.tasks["quick"], fleet.app.tasks["shared"]
        fleet.app.enqueue_many([quick.prepare() for _ in range(60)])
        jobs = fleet.app.enqueue_many([shared.prepare(name) for name in "abcdef"])
        proxy.delay = 0.01
        (tmp_path / "tuned.py").write_text(  # so that a slow machine does not end the claiming ahead early
            "from workload import *\nfrom treadle.worker import claims_ahead, pace\n"
            "claims_ahead._LEAST_PATIENCE = claims_ahead._MOST_PATIENCE = 2\n"
            "pace._LONGEST_HANDLER = pace._LONGEST_GAP = 1000\n"
        )
        fleet.worker("-c", 2, target="tuned:app")
        child = fleet.started("b")

        def stored():
            found = app.store.get([job.id for job in jobs])
            return [found[job.id] for job in jobs]

        until(lambda: (third := stored()[2]).started_at and third.state == "ready", PATIENCE)
        assert [(job.state, job.attempt) for job in stored()] == [("running", 1)] * 2 + [("ready", 0)] * 4
        os.kill(child, signal.SIGKILL)
        fleet.release(*"abcdef")
        for job in jobs:
            reach(job, "completed")
        assert [errors(job) for job in jobs] == [["WorkerLost"]] * 2 + [[]] * 4
