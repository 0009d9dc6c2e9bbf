"""Runs attempts in this process: async handlers on one event loop, and blocking ones in threads."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from treadle.client.hub import Hub
from treadle.client.running import CURRENT
from treadle.model.outcomes import StopReason
from treadle.model.records import Claim, Outcome, State
from treadle.stores.protocol import DEADLINE
from treadle.worker.alarm import Alarm
from treadle.worker.attempt import Attempt
from treadle.worker.batch_attempt import BatchAttempt
from treadle.worker.crew import Desk, Key, Riders
from treadle.worker.herald import ENDINGS, Herald
from treadle.worker.threads import Threads

R = TypeVar("R", bound="Runner")


class Runner:
    is_remote = False

    def __init__(self, hub: Hub, desk: Desk, concurrency: int, resources: Any) -> None:
        self.hub = hub
        self.desk = desk
        self.resources = resources
        self.loop = asyncio.get_running_loop()
        self.threads = Threads(concurrency, "treadle-handler")
        self.herald = Herald(hub, self.loop)
        self.host = asyncio.current_task()
        self._concurrency = concurrency
        self._alarm = Alarm(partial(self.stop, reason="timeout"))
        self._attempts: dict[Key, Attempt] = {}
        self._tasks: dict[Key, asyncio.Task[None]] = {}  # a loop keeps only weak references
        # Each attempt gets a copy, so it sees what the lifespan set and nothing that another attempt did.
        self._context = copy_context()
        self._context.run(CURRENT.set, None)

    def capacity(self) -> int:
        return self._concurrency

    def start(self, claims: Sequence[Claim], riders: Riders) -> None:
        on_loop, in_threads = [], []
        for claim in claims:
            key = claim[:2]
            is_batch = self.hub.definitions[claim.task].batching
            attempt = BatchAttempt(self, claim, riders.get(key, ())) if is_batch else Attempt(self, claim)
            self._attempts[key] = attempt
            if self.hub.needs_loop(claim.task):
                on_loop.append(attempt)
            else:
                in_threads.append(partial(self._context.copy().run, attempt._run_in_thread))
        if on_loop:
            self.loop.call_soon_threadsafe(self._create_tasks, on_loop)
        if in_threads:
            self.threads.submit(in_threads)

    def stop(self, key: Key, reason: StopReason) -> None:
        if attempt := self._attempts.get(key):
            attempt._ask_to_stop(reason)

    @property
    def is_busy(self) -> bool:
        return bool(self._attempts)

    def on_loop_now(self) -> Key | None:
        """For another thread to ask."""
        running = asyncio.current_task(self.loop)
        return next((key for key, task in list(self._tasks.items()) if task is running), None)

    def has_lost_task(self, key: Key) -> bool:
        """Whether its task was cancelled before its first step, and so will never report."""
        return key in self._tasks and self._tasks[key].cancelled()

    def run_from_thread(self, pending: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(pending, self.loop).result()

    def note_error(self, claim: Claim, error: BaseException) -> None:
        """For the test kit, which raises it again."""

    def time(self, key: Key, timeout: float, deadline: float) -> None:
        self._alarm.set(key, deadline)
        self.desk.timing(key, timeout)

    def finish(self, claim: Claim, outcome: Outcome, timed: bool, then: Callable[[State | None], None] | None) -> None:
        """`then` gets the state that the job took."""
        key = claim[:2]
        self._attempts.pop(key, None)
        self._tasks.pop(key, None)
        if timed:
            self._alarm.clear(key)
        heard = self.hub.events.heard
        wanted = then or (heard and not ENDINGS.isdisjoint(heard))
        self.desk.finished(outcome, partial(self._confirmed, claim, outcome, then) if wanted else None)

    def _confirmed(
        self, claim: Claim, outcome: Outcome, then: Callable[[State | None], None] | None, key: Key, state: State | None
    ) -> None:
        if then:
            then(state)
        self.herald.after(claim, outcome, state)

    async def close(self) -> None:
        self._alarm.close()
        self.threads.close()
        if self.hub.events.heard:
            await asyncio.to_thread(self.herald.flush, DEADLINE)
        self.herald.close()

    def _create_tasks(self, attempts: list[Attempt]) -> None:
        create_task, context = self.loop.create_task, self._context
        for attempt in attempts:
            task = create_task(attempt._run_on_loop(), context=context.copy())
            if not task.done():  # an eager task factory may have run it to its end
                self._tasks[attempt._claim[:2]] = task


@asynccontextmanager
async def open_runner(hub: Hub, desk: Desk, concurrency: int, kind: type[R]) -> AsyncIterator[R]:
    """A runner on the current loop, inside the app's lifespan."""
    async with AsyncExitStack() as stack:
        resources = None
        if hub.lifespan:
            lifespan = hub.lifespan()
            if isinstance(lifespan, AbstractAsyncContextManager):
                resources = await stack.enter_async_context(lifespan)
            else:
                resources = stack.enter_context(lifespan)
        runner = kind(hub, desk, concurrency, resources)
        stack.push_async_callback(runner.close)
        yield runner
