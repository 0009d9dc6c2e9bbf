"""The event loop of a worker that does not borrow the user's."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_SPARE_THREADS = 32  # the most that asyncio gives a program, for a handler that uses several


def prepare_loop(slots: int) -> None:
    """Gives the running loop a default executor with a thread for each slot."""
    # The executor that this replaces lets its threads go when it is collected.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(slots + _SPARE_THREADS, "asyncio"))


def run_on_own_loop(main: Coroutine[Any, Any, None], slots: int = 1) -> None:
    """Runs a coroutine to its end on a new event loop."""

    async def prepared() -> None:
        prepare_loop(slots)
        await main

    asyncio.run(prepared())
