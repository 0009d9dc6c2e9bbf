"""What the first process of `treadle worker` needs of the system, whatever the app sets and wherever it runs."""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress
from signal import signal as set_handler  # bound now, since gevent's replacement leaves SIGCHLD as it is

from treadle.worker.signals import hold_stop_signals
from treadle.worker.threads import start_thread

_REAP_SECONDS = 0.25


def restore_signals() -> None:
    """Undoes the settings of the app's import that a supervisor cannot work under. The children keep theirs."""
    hold_stop_signals(False)
    if sys.platform != "win32":
        set_handler(signal.SIGCHLD, signal.SIG_DFL)  # or a child could be reaped unseen, and never be replaced
        set_handler(signal.SIGPIPE, signal.SIG_IGN)  # or a write to a dead child would end the supervisor


def stop_on_sigterm_as_init() -> None:
    """Has SIGTERM end the process while the worker is starting. PID 1 gets no signal that it does not handle."""
    if os.getpid() == 1:
        set_handler(signal.SIGTERM, lambda *_: sys.exit(0))


def reap_orphans_as_init() -> None:
    """Starts to reap what handlers orphan, if this process is PID 1, as it is in a container with no init."""
    if os.getpid() == 1:
        start_thread("treadle-orphans", _reap_orphans)


def _reap_orphans() -> None:
    """Reaps the processes that have ended, but leaves those that this process started to the code that started them."""
    if sys.platform != "linux":
        return
    spared = None
    while True:
        time.sleep(_REAP_SECONDS)
        with suppress(ChildProcessError, ProcessLookupError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                pid = ended.si_pid
                if any(pid == child.pid for child in multiprocessing.active_children()):
                    break
                # Handlers' processes are in other sessions. One in this session gets a round to be waited for.
                if pid != spared and os.getsid(pid) == os.getsid(0):
                    spared = pid
                    break
                os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG)
