"""Calling a task's function: arguments that are stored by name become the call that the enqueue wrote."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, suppress
from contextvars import Context, copy_context
from functools import cached_property, partial, wraps
from typing import Any

from treadle.tasks.functions import is_async, layers, signature_of
from treadle.tasks.providers import Provider, parameters_of, providers_in
from treadle.tasks.signature import Signature
from treadle.tasks.supply import Stubs, Supply

Arranged = tuple[Sequence[Any], Mapping[str, Any]]


class Handler:
    """The function that runs a task's jobs, with the providers of its other parameters."""

    def __init__(self, fn: Callable[..., Any], signature: Signature) -> None:
        self.fn = fn
        self.providers: Mapping[str, Provider] = signature.providers
        self.is_plain = signature.is_simple and not signature.is_wrapped and not self.providers  # `fn(**values)` does
        self._signature = signature

    def arrange(self, values: Mapping[str, Any], positional: int | None) -> Arranged:
        """A call's args and kwargs. `positional` is how many the enqueue gave by position, if the job says.

        Where a wrapper's own parameters cannot take that call, it is the nearest call that they can.
        """
        signature = self._signature
        if positional is None:
            positional = 0 if signature.is_simple else len(signature.names)
        written = signature.arrange(values, positional)
        if self._fits(written):
            return written
        others = (signature.arrange(values, count) for count in range(len(signature.names), -1, -1))
        return next(filter(self._fits, others), written)

    def _fits(self, call: Arranged) -> bool:
        try:
            for wrapper in self._wrappers:
                wrapper.bind(*call[0], **call[1], **self.providers)
        except TypeError:
            return False
        return True

    @cached_property
    def _wrappers(self) -> list[inspect.Signature]:
        """The wrappers' own signatures, as far in as the first layer that adds arguments."""
        found = []
        for layer in layers(self.fn):
            if not hasattr(layer, "__wrapped__"):
                break
            with suppress(ValueError):  # a wrapper that is written in C has none
                found.append(signature_of(layer, follow_wrapped=False))
            if inspect.ismethod(layer):
                break
        return found


class Stub(Handler):
    """A test's function in place of a handler. Of the task's providers, it gets those whose parameters it names."""

    def __init__(self, fn: Callable[..., Any], signature: Signature, *, for_async: bool) -> None:
        super().__init__(_as_async(fn) if for_async else fn, signature)
        parameters = parameters_of(fn)
        named = {name: each for name, each in signature.providers.items() if name in parameters}
        self.providers = named | providers_in(parameters)
        self.is_plain = False
        self._wrappers = [inspect.Signature(list(parameters.values()))]

    def arrange(self, values: Mapping[str, Any], positional: int | None) -> Arranged:
        """Passes the task's defaults too, which a stub does not know."""
        return super().arrange(dict(values), None)


def with_providers(
    fn: Callable[..., Any], providers: Mapping[str, Provider], stubs: Callable[[], Stubs]
) -> Callable[..., Any]:
    """The function for a call outside a worker. It runs the provider of each parameter that the caller leaves out."""
    if not providers:
        return fn

    def supply(given: Mapping[str, Any]) -> Supply:
        return Supply({name: each for name, each in providers.items() if name not in given}, stubs())

    @wraps(fn)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        async with AsyncExitStack() as stack:
            thread = ThreadPoolExecutor(1, "treadle-provider")
            stack.callback(thread.shutdown, wait=False)
            return await fn(*args, **kwargs, **await supply(kwargs).aopen(stack, thread.submit))

    def call_in(variables: Context, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with ExitStack() as stack:
            value = fn(*args, **kwargs, **supply(kwargs).open(stack, stack.enter_context(_SpareLoop()).run))
            # A plain decorator around an async function hands back a coroutine, which still needs the values.
            return _awaited_in(stack.pop_all(), variables, value) if inspect.iscoroutine(value) else value

    @wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        variables = copy_context()
        return variables.run(call_in, variables, args, kwargs)

    return call_async if is_async(fn) else call


class _SpareLoop(ExitStack):
    """An event loop for async providers, made at first use, in its own thread since the caller's may have one."""

    def run(self, pending: Coroutine[Any, Any, Any]) -> Any:
        """Runs a coroutine, and returns its result."""
        thread, runner = self._started
        return thread.submit(partial(runner.run, pending, context=copy_context())).result()

    @cached_property
    def _started(self) -> tuple[ThreadPoolExecutor, asyncio.Runner]:
        thread, runner = self.enter_context(ThreadPoolExecutor(1, "treadle-provider")), asyncio.Runner()
        self.callback(thread.submit, runner.close)
        return thread, runner


async def _awaited_in(stack: ExitStack, variables: Context, pending: Coroutine[Any, Any, Any]) -> Any:
    """Awaits the coroutine, and then ends the providers in the context that they began in."""

    async def finish() -> Any:
        with stack:
            return await pending

    return await asyncio.create_task(finish(), context=variables)


def _as_async(fn: Callable[..., Any]) -> Callable[..., Any]:
    async def call(*args: Any, **kwargs: Any) -> Any:
        return await value if inspect.isawaitable(value := fn(*args, **kwargs)) else value

    return call
