"""Which event loop asyncio believes to be running. It has no public way to set that, so a test pins the effect."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary


@contextmanager
def outside_the_loop() -> Iterator[None]:
    """Hides the running loop, as a worker's thread has none. Django checks for that, and so does `asyncio.run`."""
    loop = _running_loop()
    if task := loop and asyncio.current_task(loop):
        asyncio._leave_task(task.get_loop(), task)  # from Python 3.14, no other loop's task could start in this thread
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)
        if task:
            asyncio._enter_task(task.get_loop(), task)


def separate_greenlets() -> None:
    """Gives each greenlet its own running loop, if gevent has replaced threads with greenlets.

    asyncio keeps one for each real thread, so a blocking handler would seem to be running on the worker's loop.
    """
    if not (monkey := sys.modules.get("gevent.monkey")) or not monkey.is_module_patched("threading"):
        return
    loops: WeakKeyDictionary[Any, asyncio.AbstractEventLoop | None] = WeakKeyDictionary()

    def on_switch(event: str, greenlets: tuple[Any, Any]) -> None:
        origin, target = greenlets
        loops[origin] = _running_loop()
        asyncio._set_running_loop(loops.pop(target, None))
        if earlier:
            earlier(event, greenlets)

    earlier = sys.modules["greenlet"].settrace(on_switch)


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
