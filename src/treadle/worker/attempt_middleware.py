"""Enters the app's middleware around an attempt, and decides what each one sees at its `yield`."""

import asyncio
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, ExitStack
from functools import partial
from typing import Any

from treadle.jobs.attempt import Attempt
from treadle.jobs.running import current_job
from treadle.workflows.steps import Suspended


async def enter_async_middleware(attempt: Attempt, stack: AsyncExitStack) -> None:
    """Enters each async middleware, and puts its end on the stack."""
    for around in attempt.context.async_middleware:
        await (manager := around(current_job())).__aenter__()
        stack.push_async_exit(partial(_end_async_middleware, attempt, manager))


def enter_middleware(attempt: Attempt) -> ExitStack:
    """Enters each blocking middleware, and returns the stack that ends them."""
    with ExitStack() as stack:
        for around in attempt.context.sync_middleware:
            (manager := around(current_job())).__enter__()
            stack.push(partial(_end_middleware, attempt, manager))
        return stack.pop_all()


def _end_middleware(attempt: Attempt, manager: AbstractContextManager[Any], *details: Any) -> bool:
    if not attempt.suspension:
        return bool(manager.__exit__(*_seen_by_middleware(attempt, details)))
    with _calling_off_wait_on_error(attempt):
        manager.__exit__(None, None, None)
    return False


async def _end_async_middleware(attempt: Attempt, manager: AbstractAsyncContextManager[Any], *details: Any) -> bool:
    if not attempt.suspension:
        return bool(await manager.__aexit__(*_seen_by_middleware(attempt, details)))
    with _calling_off_wait_on_error(attempt):
        await manager.__aexit__(None, None, None)
    return False


def _calling_off_wait_on_error(attempt: Attempt) -> ExitStack:
    """Surrounds a middleware's clean end after a wait. If that raises, the attempt has failed and does not wait."""

    def call_off(kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and not isinstance(error, Suspended):  # a step after the `yield` raises that
            attempt.suspension = None

    (stack := ExitStack()).push(call_off)
    return stack


def _seen_by_middleware(attempt: Attempt, details: tuple[Any, ...]) -> tuple[Any, ...]:
    """The error to raise at a middleware's `yield`. A stopped handler's partial work must not commit."""
    if details[0] is None and attempt.is_cut_short:
        return asyncio.CancelledError, asyncio.CancelledError("The attempt was asked to stop."), None
    return details
