"""Celery's soft time limit."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from celery.exceptions import SoftTimeLimitExceeded

from treadle.extensions import is_in_handler

_RETRY_SECONDS = 0.02  # between tries to interrupt a task that is in a call of Treadle's


@contextmanager
def soft_limit(seconds: float | None, run: object) -> Iterator[None]:
    """Raises SoftTimeLimitExceeded once in the block, by SIGUSR1 as prefork does. Only a main thread can have one.

    It is raised only inside the task's `run`, so it cannot cut short the tracer's storing of a result.
    """
    if not seconds or sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        yield
        return
    is_over = False  # not an Event, whose lock a signal's handler must not take
    ended = threading.Event()

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal is_over
        if not is_over and is_in_handler(frame) and _is_inside(run, frame):
            is_over = True
            raise SoftTimeLimitExceeded

    def watch() -> None:
        ended.wait(seconds)
        while not is_over:
            os.kill(os.getpid(), signal.SIGUSR1)
            ended.wait(_RETRY_SECONDS)

    before = signal.signal(signal.SIGUSR1, interrupt)
    watcher = threading.Thread(target=watch, name="treadle-soft-limit", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        is_over = True
        ended.set()
        watcher.join()
        signal.signal(signal.SIGUSR1, before)


def _is_inside(run: object, frame: FrameType | None) -> bool:
    code = getattr(run, "__code__", None)  # a callable object has none, and is then interrupted anywhere
    return code is None or any(each.f_code is code for each, _ in traceback.walk_stack(frame))
