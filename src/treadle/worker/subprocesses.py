"""Ending the subprocesses of an attempt that was asked to stop, so that they do not run on beside its retry."""

import sys
import threading
import time
from contextlib import suppress
from functools import cache, partial, wraps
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


class Subprocesses:
    """The processes that one attempt has started. It holds them weakly, so a dropped one's pipes close as usual."""

    def __init__(self) -> None:
        self._started: WeakKeyDictionary[Popen[Any], bool] = WeakKeyDictionary()  # with whether asyncio reaps it
        self._endings: list[threading.Event] = []

    def add(self, popen: Popen[Any], *, by_asyncio: bool) -> None:
        """Notes a process that has just started."""
        self._started[popen] = by_asyncio

    def terminate(self) -> None:
        """Sends SIGTERM to those that still run and to their descendants, and has a thread kill what outlasts it."""
        self._endings.append(ended := threading.Event())
        try:
            taken = [(popen, self._started.pop(popen, None)) for ref in self._started.keyrefs() if (popen := ref())]
            running = [(popen, by_asyncio) for popen, by_asyncio in taken if popen.returncode is None]
            if not running:
                return ended.set()
            tree = _signal_trees([popen.pid for popen, _ in running], "terminate")
            unreaped = [popen for popen, by_asyncio in running if by_asyncio is False]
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
    """Has each later `Popen`, which asyncio uses too, tell the attempt that started it.

    Python has no hook that gives the process. A process group for each would hide it from the kill of a child's group.
    """
    start = Popen.__init__

    @wraps(start)
    def tracked(popen: Popen[Any], *args: Any, **kwargs: Any) -> None:
        attempt = CURRENT.get()
        was_asked_to_stop = attempt and attempt.stop_reason
        start(popen, *args, **kwargs)
        if attempt:
            subprocesses = vars(attempt).setdefault("subprocesses", Subprocesses())  # atomic, for a handler's threads
            subprocesses.add(popen, by_asyncio=sys._getframe(1).f_globals.get("__package__") == "asyncio")
            if attempt.stop_reason and not was_asked_to_stop:
                subprocesses.terminate()

    Popen.__init__ = tracked  # type: ignore[method-assign, assignment]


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
