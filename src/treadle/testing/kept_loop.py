"""The event loop that `Sandbox.drain` uses again and again, so that a module's asyncio client goes on working."""

import asyncio
import atexit
import os
import threading
from collections.abc import Coroutine
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

from treadle.testing.inline import run_on_new_loop
from treadle.worker.running_loop import outside_the_loop

T = TypeVar("T")


class _SandboxLoop:
    """A loop that runs only during a call, in the caller's thread."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._in_use = threading.Lock()
        self._pid = os.getpid()
        atexit.register(self._close)

    def run(self, main: Coroutine[Any, Any, T]) -> T:
        if not self._in_use.acquire(blocking=False):
            return run_on_new_loop(main)  # type: ignore[no-any-return]
        try:
            with outside_the_loop():
                return self._runner.run(main, context=copy_context())
        finally:
            self._in_use.release()

    def cancel_tasks(self) -> None:
        if not self._in_use.locked() and asyncio.all_tasks(self._runner.get_loop()):
            self.run(_cancel_others())

    def _close(self) -> None:
        if self._pid == os.getpid() and not self._in_use.locked():
            self.cancel_tasks()
            self._runner.get_loop().close()  # closing the runner would start a thread, which an exit forbids


async def _cancel_others() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for each in others:
        each.cancel()
    await asyncio.gather(*others, return_exceptions=True)


@cache
def _loop_of(pid: int) -> _SandboxLoop:
    return _SandboxLoop()


def run_on_kept_loop(main: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine in this thread, on the loop of the last such call, unless that loop is in use."""
    return _loop_of(os.getpid()).run(main)


def cancel_leftover_tasks() -> None:
    """Cancels the asyncio tasks that handlers left on the loop, which would otherwise go on in the next test."""
    _loop_of(os.getpid()).cancel_tasks()
