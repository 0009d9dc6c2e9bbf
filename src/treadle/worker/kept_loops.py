"""Event loops that outlive an embedded worker's run, since an asyncio client works only on its first loop."""

import asyncio
import atexit
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any

from treadle.worker.loop import run_on_own_loop
from treadle.worker.threads import start_thread

_EXIT_SECONDS = 1  # for the tasks that handlers left behind to clean up


class KeptLoop:
    """An event loop that runs in a daemon thread for as long as the process does. One worker has it at a time."""

    def __init__(self) -> None:
        self._taken = threading.Lock()
        self._pid = os.getpid()
        began: Future[asyncio.Task[Any]] = Future()
        start_thread("treadle-loop", partial(self._run, began))
        self._keeper = began.result()
        atexit.register(self._clean_up)

    def try_to_take(self) -> bool:
        """Takes the loop, unless a worker has it, a handler has ended it, or a fork has left its thread behind."""
        return self._is_running() and self._taken.acquire(blocking=False)

    def start(self, main: Coroutine[Any, Any, None]) -> None:
        """Starts a coroutine on the loop, with a copy of the caller's context variables."""
        self._main = asyncio.run_coroutine_threadsafe(main, self._keeper.get_loop())

    def release(self) -> None:
        """Leaves the loop to the next worker."""
        self._taken.release()

    @staticmethod
    def _run(began: "Future[asyncio.Task[Any]]") -> None:
        async def keep() -> None:
            keeper = asyncio.current_task()
            assert keeper
            began.set_result(keeper)
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()

        main = keep()
        try:
            run_on_own_loop(main)
        except Exception as error:
            if began.done():
                raise
            main.close()
            began.set_exception(error)  # such as a process with no file descriptor left

    def _is_running(self) -> bool:
        return self._pid == os.getpid() and not self._keeper.done() and self._keeper.get_loop().is_running()

    def _clean_up(self) -> None:
        """Cancels what handlers left behind. The loop stays open, since clients may use it as they are collected."""

        async def cancel_others() -> None:
            others = asyncio.all_tasks() - {self._keeper, asyncio.current_task()}
            for each in others:
                each.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await asyncio.get_running_loop().shutdown_asyncgens()

        if self.try_to_take():
            wait([asyncio.run_coroutine_threadsafe(cancel_others(), self._keeper.get_loop())], _EXIT_SECONDS)
            self.release()


_loops: list[KeptLoop] = []


def take_loop() -> KeptLoop:
    """The oldest loop that is free, or else a new one. So runs that follow one another all get the same loop."""
    while not (free := next(filter(KeptLoop.try_to_take, _loops), None)):
        _loops.append(KeptLoop())
    return free
