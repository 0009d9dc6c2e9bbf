"""Which attempt started a thread, since a new thread does not inherit the current attempt."""

import threading
from functools import cache, wraps
from weakref import WeakKeyDictionary, ref

from treadle.jobs.attempt import CURRENT, Attempt

_STARTERS: WeakKeyDictionary[threading.Thread, ref[Attempt]] = WeakKeyDictionary()


def responsible_attempt() -> Attempt | None:
    """The current attempt, or else the one that started this thread. A shared pool's thread may outlive that one."""
    if attempt := CURRENT.get():
        return attempt
    starter = _STARTERS.get(threading.current_thread()) if _STARTERS else None
    return starter() if starter else None


@cache
def track_threads() -> None:
    """Has each later thread note the attempt that starts it. Python has no hook that runs in the starting thread."""
    start = threading.Thread.start

    @wraps(start)
    def tracked(thread: threading.Thread) -> None:
        if (attempt := responsible_attempt()) and not thread.name.startswith("treadle-"):
            _STARTERS[thread] = ref(attempt)
        start(thread)

    threading.Thread.start = tracked  # type: ignore[method-assign, assignment]
