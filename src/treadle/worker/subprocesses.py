"""Ending the subprocesses of an attempt that was asked to stop, so that they do not run on beside its retry."""

import asyncio
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import cache, partial, wraps
from multiprocessing.process import BaseProcess
from subprocess import Popen
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from treadle.jobs.attempt import CURRENT
from treadle.worker.settings import STOP_PATIENCE
from treadle.worker.threads import start_thread

if TYPE_CHECKING:
    from psutil import Process

_TIME_TO_EXIT = STOP_PATIENCE / 2  # from SIGTERM to SIGKILL; the handler then has the rest to return
_TIME_TO_DIE = 2.0  # seconds after which a process that cannot be killed is left
_POLL_SECONDS = 0.01
_MOST_SCANS = 5
_POOLS = "multiprocessing", "concurrent.futures"  # the processes that these packages start may serve other jobs

_Started = Popen[Any] | asyncio.subprocess.Process | BaseProcess


class Subprocesses:
    """The processes that one attempt has started. It holds them weakly, so a dropped one's pipes close as usual."""

    def __init__(self) -> None:
        self._started: WeakKeyDictionary[_Started, bool] = WeakKeyDictionary()  # with whether asyncio reaps it
        self._endings: list[threading.Event] = []

    def add(self, process: _Started, *, by_asyncio: bool) -> None:
        """Notes a process that has just started."""
        self._started[process] = by_asyncio

    def terminate(self) -> None:
        """Sends SIGTERM to those that still run and to their descendants, and has a thread kill what outlasts it."""
        self._endings.append(ended := threading.Event())
        try:
            taken = [(each, self._started.pop(each, None)) for ref in self._started.keyrefs() if (each := ref())]
            running = [(each, by_asyncio) for each, by_asyncio in taken if not _has_exited(each)]
            if not running:
                return ended.set()
            tree = _signal_trees(list({each.pid for each, _ in running if each.pid}), "terminate")
            unreaped = [each for each, by_asyncio in running if by_asyncio is False and isinstance(each, Popen)]
            finish = partial(_kill_survivors, tree, unreaped, ended)
        except Exception:  # such as a system with no /proc; the attempt must still end
            return ended.set()
        try:
            start_thread("treadle-subprocesses", finish)
        except RuntimeError:  # the system allows no more threads
            finish()

    @property
    def have_ended(self) -> bool:
        """Whether all that `terminate` found are gone."""
        return all(each.is_set() for each in self._endings)

    def wait(self) -> None:
        """Blocks until `have_ended`."""
        for each in self._endings:
            each.wait()


@cache
def track_subprocesses() -> None:
    """Has each process that is started from now on tell the attempt that started it.

    Python has no hook that gives the process. A process group for each would hide it from the kill of a child's group.
    """
    for kind in {Popen, subprocess.Popen}:  # two, if gevent has replaced the class since this module was imported
        _track(kind, "__init__")
    _track(asyncio.subprocess.Process, "__init__")  # uvloop makes these too, with no Popen
    _track(BaseProcess, "start", unless_called_by=_POOLS)


def _track(kind: type[_Started], method: str, unless_called_by: tuple[str, ...] = ()) -> None:
    start = getattr(kind, method)

    @wraps(start)
    def tracked(process: _Started, *args: Any, **kwargs: Any) -> None:
        attempt = CURRENT.get()
        was_asked_to_stop = attempt and attempt.stop_reason
        start(process, *args, **kwargs)
        if attempt and (caller := sys._getframe(1).f_globals.get("__package__")) not in unless_called_by:
            subprocesses = vars(attempt).setdefault("subprocesses", Subprocesses())  # atomic, for a handler's threads
            subprocesses.add(process, by_asyncio=caller == "asyncio")
            if attempt.stop_reason and not was_asked_to_stop:
                subprocesses.terminate()

    setattr(kind, method, tracked)


def _has_exited(process: _Started) -> bool:
    if not isinstance(process, BaseProcess):
        return process.returncode is not None
    with suppress(ValueError):  # it has been closed
        return process.exitcode is not None
    return True


def _signal_trees(pids: list[int], how: str) -> list["Process"]:
    """Signals processes and their descendants. They are suspended first, so that none starts another unseen."""
    import psutil  # here, so that a worker starts sooner

    roots: list[Process] = []
    for pid in pids:
        with suppress(psutil.Error):
            roots.append(psutil.Process(pid))
    tree, found = [], roots
    for _ in range(_MOST_SCANS):
        tree += found
        _call_each(found, "suspend")
        below = {each for children in _call_each(roots, "children", recursive=True) for each in children}
        if not (found := list(below.difference(tree))):
            break
    tree += found
    _call_each(tree, how)
    _call_each(tree, "resume")
    return tree


def _kill_survivors(tree: list["Process"], unreaped: list[Popen[Any]], ended: threading.Event) -> None:
    try:
        if survivors := _wait_for_exit(tree, _TIME_TO_EXIT):
            _wait_for_exit(_signal_trees([each.pid for each in survivors], "kill"), _TIME_TO_DIE)
        for popen in unreaped:
            popen.poll()
    finally:
        ended.set()


def _wait_for_exit(processes: list["Process"], seconds: float) -> list["Process"]:
    """Returns those that still run. `psutil.wait_procs` would reap them, and so take the exit code from their owner."""
    ends = time.monotonic() + seconds
    while (processes := list(filter(_is_running, processes))) and time.monotonic() < ends:
        time.sleep(_POLL_SECONDS)
    return processes


def _is_running(process: "Process") -> bool:
    return process.is_running() and _call_each([process], "status") not in ([], ["zombie"])


def _call_each(processes: list["Process"], method: str, **options: object) -> list[Any]:
    """Calls a method of each process, and passes over any that has ended or belongs to another user."""
    import psutil

    answers = []
    for process in processes:
        with suppress(psutil.Error):
            answers.append(getattr(process, method)(**options))
    return answers
