"""Calls an attempt's handler inside the providers of its Depends parameters."""

from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from typing import Any

from treadle.jobs.attempt import Attempt
from treadle.tasks.handler import Arranged
from treadle.tasks.supply import Supply
from treadle.worker.threads import DaemonThreadPool


def call_handler(attempt: Attempt, call: Arranged, threads: DaemonThreadPool, awaited: Callable[[Any], Any]) -> Any:
    """Returns a blocking handler's result, or a coroutine for an async handler's.

    `awaited` runs a coroutine on the worker's loop for a handler's thread, and returns any other value as it is.
    """
    handler, (args, kwargs) = attempt.definition.handler, call
    if not handler.providers:
        return handler.fn(*args, **kwargs)
    supply, bound = Supply(handler.providers, attempt.context.stubs, attempt), partial(handler.fn, *args, **kwargs)
    if attempt.definition.is_async:
        return _call_async(supply, bound, threads)
    with ExitStack() as stack:
        return awaited(bound(**supply.open(stack, awaited)))


async def _call_async(supply: Supply, bound: Callable[..., Any], threads: DaemonThreadPool) -> Any:
    async with AsyncExitStack() as stack:
        thread = threads.extra_thread("treadle-provider")
        stack.callback(thread.close)
        return await bound(**await supply.aopen(stack, lambda work: thread.submit([work])))
