"""A job's log outlasts a crash, a timeout and an outage."""

import logging
import threading
from contextlib import closing

import pytest

from .harness import TREADLE, Fleet


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
def test_lines_outlast_dict_config_a_crash_and_a_timeout_and_can_be_followed(backend, tmp_path):
    with closing(Fleet(tmp_path, backend.url, backend.namespace, "logs_workload.py")) as fleet:
        crash, hang = fleet.enqueue("crash"), fleet.enqueue("hang")
        where = "--store", backend.url, "--namespace", backend.namespace
        follower = fleet.run(TREADLE, "jobs", "logs", crash.id, "--follow", *where)
        fleet.worker("--processes", 1, "--isolated", 2, "--log-level", "error")
        assert follower.wait() == 0
        printed = [line.partition(" UTC ")[2] or line for line in follower.output.splitlines()]
        assert printed == ["#1 INFO shop: before", "#1 INFO shop: after \\x1b[2J", "    more"]
        assert list(hang.watch())[-1].state == crash.info().state == "failed"
        assert [line.message for line in hang.logs()] == ["sleeping", "stopped"]


@pytest.mark.parametrize("backend", ["redis"], indirect=True)
def test_an_outage_holds_up_no_handler_and_loses_no_line(proxy, proxied):
    began, is_down, has_logged = threading.Event(), threading.Event(), threading.Event()

    @proxied.app.task(logs=True)
    def talk():
        began.set()
        is_down.wait(10)
        for number in range(3):
            logging.getLogger("shop").info("%d", number)
        has_logged.set()

    job = talk.enqueue()
    with proxied.app.worker(tasks=["talk"]):
        assert began.wait(10)
        with proxy.down():
            is_down.set()
            assert has_logged.wait(10)
        job.result(timeout=30)
    assert [line.message for line in job.logs()] == ["0", "1", "2"]
