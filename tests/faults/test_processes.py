"""Inside the processes of `treadle worker`, Python behaves as it does in a script."""

import signal
import sys
from contextlib import closing

import psutil
import pytest
from support.waiting import until

from .harness import PATIENCE, TREADLE, Fleet, errors, reach

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It uses signals, forks and /proc.")


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with closing(Fleet(tmp_path, f"sqlite:///{tmp_path}/jobs.db", "treadle", "process_workload.py")) as fleet:
        yield fleet


def result(fleet, task, *args):
    return fleet.enqueue(task, *args).result(timeout=PATIENCE)


def worker_with(fleet, at_import, *flags):
    (fleet.folder / "settings.py").write_text(f"{at_import}\nfrom workload import app\n")
    return fleet.worker(*flags, target="settings:app")


@pytest.mark.parametrize("async_middleware", ["", "yes"])
def test_an_isolated_job_has_the_main_thread_and_is_interrupted(here, monkeypatch, async_middleware):
    monkeypatch.setenv("ASYNC_MIDDLEWARE", async_middleware)
    worker = here.worker("--isolated", 1)
    pid = result(here, "on_main_thread")
    assert result(here, "async_on_main_thread")
    assert result(here, "decorated_on_main_thread")
    assert result(here, "batch_on_main_thread", 1)
    for job in [
        *(here.enqueue("blocks", how) for how in ("step", "subprocess", "greenlet")),
        here.enqueue("blocks", "store", timeout=0.5),
        here.enqueue("blocks_the_loop"),
    ]:
        reach(job, "failed")
        assert errors(job) == ["TimeoutError"]
    assert here.pids("finally") == [pid] * 5
    assert here.app.stats().counts["scheduled"] == 1  # the enqueue was let finish
    assert result(here, "on_main_thread") == pid
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0


def test_a_handlers_processes_output_and_failures_are_as_in_a_script(here):
    worker = here.worker()
    assert result(here, "terminates", "fork") == -signal.SIGTERM
    assert result(here, "terminates", "spawn") == -signal.SIGTERM
    assert result(here, "uses_pools") == [1, 2]
    assert [result(here, task, code) for task in ("forks", "forks_on_loop") for code in (None, 7)] == [0, 7, 0, 7]
    result(here, "chatty")
    assert "a whole line" in worker.output
    reach(here.enqueue("broken"), "failed")
    until(lambda: "the kettle is empty" in worker.output)  # although the lifespan has called dictConfig
    reach(here.enqueue("stuck"), "failed")
    assert "half a line" in worker.output


SETTINGS = """
import atexit, multiprocessing, os, signal, socket, sys, threading, warnings
warnings.simplefilter("error")
socket.setdefaulttimeout(0.01)
multiprocessing.set_start_method("fork")
os.chdir("inner")
signal.signal(signal.SIGTERM, lambda *_: os._exit(9))
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
threading.Thread(target=threading.Event().wait).start()
atexit.register(print, "at exit")
"""


def test_process_wide_settings_at_import_do_not_break_it(here):
    (here.folder / "inner").mkdir()
    worker = worker_with(here, SETTINGS)
    reach(here.enqueue("dies"), "failed")
    result(here, "chatty")
    for process in psutil.Process(worker.pid).children():  # as systemd does by default
        process.terminate()
    worker.signal(signal.SIGTERM)
    assert (worker.wait(), worker.output.count("at exit"), "code 9" in worker.output) == (0, 2, False)


def test_it_runs_under_gevent(shared_backend, tmp_path):
    with closing(Fleet(tmp_path, shared_backend.url, shared_backend.namespace, "process_workload.py")) as fleet:
        worker = worker_with(fleet, "from gevent import monkey; monkey.patch_all()")
        assert result(fleet, "runs_a_loop") == 1
        reach(fleet.enqueue("waits_for_a_subprocess"), "failed")
        worker.signal(signal.SIGTERM)
        assert (worker.wait(), "Traceback" in worker.output, "did not stop" in worker.output) == (0, False, False)


def test_as_pid_1_it_reaps_orphans_and_stops_on_sigterm(here):
    as_init = "unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"
    unshare = here.run(*as_init, TREADLE, "worker", "workload:app")
    until(lambda: "Treadle worker" in unshare.output or not unshare.is_running, PATIENCE)
    if unshare.output.startswith("unshare:"):
        pytest.skip(f"This system allows no new PID namespace: {unshare.output}")
    assert result(here, "zombies_of_orphans") == 0
    psutil.Process(unshare.pid).children()[0].terminate()
    assert unshare.wait() == 0


def test_an_isolated_job_pauses_its_key_before_its_slot_starts_another(here):
    first, second, other = (here.enqueue("calls_api", tenant) for tenant in ("refused", "refused", "served"))
    here.worker("--isolated", 1)
    reach(other, "completed")
    assert (first.info().state, second.info().started_at) == ("retrying", None)
    assert "is paused until" in second.info().blocked_by
