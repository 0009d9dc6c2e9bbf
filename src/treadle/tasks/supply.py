"""Runs the providers for one call of a handler: each once before the call, and generators to their end after it."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from contextvars import Context, copy_context
from functools import partial
from typing import Any, Protocol

from treadle.stores.types import Outcome
from treadle.tasks.functions import is_async, layers
from treadle.tasks.providers import Provider

Stubs = Mapping[Hashable, Provider]  # by the key of the provider that each replaces
RunOnLoop = Callable[[Coroutine[Any, Any, Any]], Any]  # blocks for the result, and always uses the same loop
RunInThread = Callable[[Callable[[], object]], object]  # does not wait, and always uses the same thread


class SuppliedAttempt(Protocol):
    """An attempt, which a sleep, a gather or a stop may end."""

    suspension: Outcome | None

    @property
    def is_cut_short(self) -> bool:
        """Whether its job will not complete, whatever the handler returns."""


class Supply:
    """The providers' values for one call. Sync providers share one thread, and async providers one loop."""

    def __init__(self, providers: Mapping[str, Provider], stubs: Stubs, attempt: SuppliedAttempt | None = None) -> None:
        self._attempt = attempt
        self._stubs = stubs
        self._order: list[tuple[Provider, dict[str, int]]] = []  # each with the positions of its own arguments
        self._positions: dict[Hashable, int] = {}
        self._wanted = self._plan(providers, frozenset())
        self._values: list[Any] = []

    def open(self, stack: ExitStack, run: RunOnLoop) -> dict[str, Any]:
        """Runs the providers from a thread, and returns the values by parameter. The stack ends them."""
        for provider, wanted in self._order:
            manager = _manager(provider, provider.fn(**self._pick(wanted)))
            if isinstance(manager, _Async):
                manager = _entered_on_loop(manager.manager, run)
            self._values.append(manager.__enter__())
            stack.push(partial(self._exit, manager))
        return self._pick(self._wanted)

    async def aopen(self, stack: AsyncExitStack, submit: RunInThread) -> dict[str, Any]:
        """Runs the providers from an event loop, and returns the values by parameter. The stack ends them."""
        for provider, wanted in self._order:
            call = partial(provider.fn, **self._pick(wanted))
            if is_async(provider.fn) or inspect.isasyncgenfunction(provider.fn):
                made = _manager(provider, call())
            else:
                made = await self._enter_in_thread(stack, provider, call, submit)
            self._values.append(await self._enter(stack, made.manager) if isinstance(made, _Async) else made)
        return self._pick(self._wanted)

    def _plan(self, providers: Mapping[str, Provider], stubbing: frozenset[Hashable]) -> dict[str, int]:
        """Puts each provider in order after its own. A stub may use the provider that it replaces."""
        positions = {}
        for name, provider in providers.items():
            inside = stubbing
            if provider.key in self._stubs and provider.key not in stubbing:
                provider, inside = self._stubs[provider.key], stubbing | {provider.key}
            if provider.key not in self._positions:
                self._order.append((provider, self._plan(provider.providers, inside)))
                self._positions[provider.key] = len(self._order) - 1
            positions[name] = self._positions[provider.key]
        return positions

    def _pick(self, positions: Mapping[str, int]) -> dict[str, Any]:
        return {name: self._values[position] for name, position in positions.items()}

    async def _enter_in_thread(
        self, stack: AsyncExitStack, provider: Provider, call: Callable[[], Any], submit: RunInThread
    ) -> Any:
        """The provider's value, or an _Async if the call only made a coroutine or an async generator."""
        variables = copy_context()  # one for both halves, so that the generator can reset what it set
        entered: list[AbstractContextManager[Any]] = []

        def enter() -> Any:
            if isinstance(manager := _manager(provider, call()), _Async):
                return manager
            value = manager.__enter__()
            entered.append(manager)
            return value

        async def leave(*details: Any) -> None:
            if entered and not isinstance(entered[0], nullcontext):
                await _in_thread(submit, partial(variables.run, self._exit, entered[0], *details))

        stack.push_async_exit(leave)  # first, since a cancel may come while the thread is still entering
        value = await _in_thread(submit, partial(variables.run, enter))
        stack.enter_context(_adopted(variables))
        return value

    async def _enter(self, stack: AsyncExitStack, manager: AbstractAsyncContextManager[Any]) -> Any:
        async def leave(*details: Any) -> None:
            with self._ending(details) as seen:
                await manager.__aexit__(*seen)

        value = await manager.__aenter__()
        stack.push_async_exit(leave)
        return value

    def _exit(self, manager: AbstractContextManager[Any], *details: Any) -> None:
        """Ends a provider. It returns None, so a provider that swallows the handler's error completes no job."""
        with self._ending(details) as seen:
            manager.__exit__(*seen)

    @contextmanager
    def _ending(self, details: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
        """Gives the error that a provider is to see. A wait is none, and is called off if the provider raises."""
        if self._attempt is None or self._attempt.suspension is None:
            if self._attempt and details[0] is None and self._attempt.is_cut_short:
                # The handler's work may be partial, so a provider must not commit it.
                details = (asyncio.CancelledError, asyncio.CancelledError("The attempt was asked to stop."), None)
            yield details
            return
        try:
            yield None, None, None
        except BaseException:
            self._attempt.suspension = None
            raise


class _Async:
    """Marks a provider's context manager as one that needs the event loop."""

    def __init__(self, manager: AbstractAsyncContextManager[Any]) -> None:
        self.manager = manager


def _manager(provider: Provider, made: Any) -> AbstractContextManager[Any] | _Async:
    """A context manager for what a provider's call returned. That, and not the provider, shows through decorators."""
    if inspect.isgenerator(made):
        return contextmanager(lambda: made)()
    if inspect.isasyncgen(made):
        return _Async(asynccontextmanager(lambda: made)())
    if inspect.iscoroutine(made):
        return _Async(_awaiting(made))
    *_, function = layers(provider.fn)  # `contextmanager` may have been applied already
    if inspect.isgeneratorfunction(function) and isinstance(made, AbstractContextManager):
        return made
    if inspect.isasyncgenfunction(function) and isinstance(made, AbstractAsyncContextManager):
        return _Async(made)
    return nullcontext(made)


@asynccontextmanager
async def _awaiting(pending: Awaitable[Any]) -> AsyncIterator[Any]:
    yield await pending


def _adopted(variables: Context) -> ExitStack:
    """Sets the context variables that a provider set in another thread or task. Leaving the stack resets them."""
    own, stack = copy_context(), ExitStack()
    for variable, value in variables.items():
        if variable not in own or own[variable] is not value:
            stack.callback(variable.reset, variable.set(value))
    return stack


async def _in_thread(submit: RunInThread, work: Callable[[], Any]) -> Any:
    """Awaits blocking work. A cancel cannot stop the thread, so it waits for the work too."""
    future: Future[tuple[Any, BaseException | None]] = Future()

    def run() -> None:
        try:
            future.set_result((work(), None))
        except BaseException as error:  # as a result, since an asyncio future cannot carry every exception
            future.set_result((None, error))

    submit(run)
    value, error = await _despite_cancel(asyncio.wrap_future(future))
    if error is not None:
        raise error
    return value


async def _despite_cancel(pending: "asyncio.Future[Any]") -> Any:
    try:
        return await asyncio.shield(pending)
    except asyncio.CancelledError:
        await asyncio.wait([pending])
        raise


@contextmanager
def _entered_on_loop(manager: AbstractAsyncContextManager[Any], run: RunOnLoop) -> Iterator[Any]:
    """Uses an async provider from a thread. One task runs both its halves, as task groups and timeouts require."""

    async def hold(entered: "asyncio.Future[Any]", ended: "asyncio.Future[BaseException | None]") -> None:
        async with manager as value:
            entered.set_result((value, copy_context()))
            if (error := await ended) is not None:
                raise _Ended(error) if isinstance(error, KeyboardInterrupt | SystemExit) else error

    async def enter() -> Any:
        loop = asyncio.get_running_loop()
        entered, ended = loop.create_future(), loop.create_future()
        task = loop.create_task(hold(entered, ended))
        try:
            await asyncio.wait([entered, task], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            task.cancel()
            await asyncio.wait([task])
            raise
        return task, ended, *(entered.result() if entered.done() else task.result())  # type: ignore[misc]

    async def leave(error: BaseException | None) -> None:
        if not ended.done():
            ended.set_result(error)
        try:
            await _despite_cancel(task)
        except BaseException as raised:
            if raised is not error and not isinstance(raised, _Ended):
                raise

    task, ended, value, variables = run(enter())
    try:
        with _adopted(variables):
            yield value
    except BaseException as error:
        run(leave(error))
        raise
    run(leave(None))


class _Ended(Exception):
    """Stands, in an async provider, for a handler's SystemExit or KeyboardInterrupt, which would stop the loop."""
