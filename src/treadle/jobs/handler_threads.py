"""Which attempt a thread works for, since neither a new thread nor a pool's inherits the current attempt."""

import concurrent.futures
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, wraps
from typing import Any
from weakref import WeakKeyDictionary, ref

from treadle.jobs.attempt import CURRENT, Attempt

_WORKS_FOR: WeakKeyDictionary[threading.Thread, ref[Attempt]] = WeakKeyDictionary()


def responsible_attempt() -> Attempt | None:
    """The current attempt, or else the one that started this thread or submitted the call that it is making."""
    if attempt := CURRENT.get():
        return attempt
    found = _WORKS_FOR.get(threading.current_thread()) if _WORKS_FOR else None
    return found() if found else None


def track_call(future: Future[Any]) -> None:
    """Tells the current attempt, if there is one, of a call that it has sent to a thread."""
    if attempt := CURRENT.get():
        attempt.note_offloaded(future)


@cache
def track_threads() -> None:
    """Ties each later thread, and each call in a thread pool, to its attempt.

    Python has no hook for either. A loop's default executor would cover neither a user's loop nor a user's pool.
    """
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit
    # This subclass, from Python 3.14, pickles its calls, and an attempt cannot be pickled.
    pickling_pool = getattr(concurrent.futures, "InterpreterPoolExecutor", None) or ()

    @wraps(start)
    def tracked_start(thread: threading.Thread) -> None:
        if (attempt := responsible_attempt()) and not thread.name.startswith("treadle-"):
            _WORKS_FOR[thread] = ref(attempt)
        start(thread)

    @wraps(submit)  # type: ignore[arg-type]
    def tracked_submit(pool: ThreadPoolExecutor, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if (attempt := responsible_attempt()) and not isinstance(pool, pickling_pool):
            fn, args = _call_for, (ref(attempt), fn, *args)
        future = submit(pool, fn, *args, **kwargs)
        track_call(future)
        return future

    threading.Thread.start = tracked_start  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = tracked_submit  # type: ignore[method-assign, assignment]


def _call_for(attempt: ref[Attempt], fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    thread = threading.current_thread()
    _WORKS_FOR[thread] = attempt
    try:
        return fn(*args, **kwargs)
    finally:
        _WORKS_FOR.pop(thread, None)
