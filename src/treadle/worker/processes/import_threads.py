"""Exiting although the app's import started a thread that never ends."""

import atexit
import os
import threading
import time
from collections.abc import Callable

from treadle.worker.processes.output import flush_output
from treadle.worker.threads import start_thread

_PATIENCE = 1.0  # seconds


def exit_despite_import_threads(exit_code: Callable[[], int]) -> None:
    """Limits how long the process's exit waits for the threads that exist now. It waits for later ones as usual."""
    if not (from_import := _awaited_threads()):
        return

    def watch() -> None:
        threading.main_thread().join()  # returns as the interpreter begins to wait for the other threads
        for thread in _awaited_threads() - from_import:
            thread.join()
        time.sleep(_PATIENCE)
        if _awaited_threads():
            atexit._run_exitfuncs()
            flush_output()
            os._exit(exit_code())

    start_thread("treadle-exit", watch)


def _awaited_threads() -> set[threading.Thread]:
    return {each for each in threading.enumerate() if not each.daemon} - {threading.main_thread()}
