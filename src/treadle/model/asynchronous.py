"""Async forms of blocking code. The stores block, so these run it in a thread."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from functools import wraps
from typing import Any, Generic, ParamSpec, TypeVar

from treadle.model.call_threads import in_own_thread, in_thread

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R", covariant=True)


def async_version(blocking: Callable[P, T], *, is_long: bool = False) -> Callable[P, Coroutine[Any, Any, T]]:
    """The async twin of a blocking method, named with an `a` in front. `is_long` says that it may block for long."""
    run = in_own_thread if is_long else in_thread

    @wraps(blocking)
    async def twin(*args: P.args, **kwargs: P.kwargs) -> T:
        return await run(blocking, *args, **kwargs)

    twin.__name__ = "a" + blocking.__name__
    return twin


class Stream(ABC, Generic[R]):
    """A source of items that both `for` and `async for` can read."""

    @abstractmethod
    def _chunks(self) -> Iterator[Sequence[R] | float]:
        """Blocking code that yields some items, or the seconds to wait before it is asked again."""

    def __iter__(self) -> Iterator[R]:
        for chunk in self._chunks():
            if isinstance(chunk, Sequence):
                yield from chunk
            else:
                time.sleep(chunk)

    async def __aiter__(self) -> AsyncIterator[R]:
        chunks = self._chunks()
        while (chunk := await in_thread(lambda: next(chunks, None))) is not None:
            if isinstance(chunk, Sequence):
                for item in chunk:
                    yield item
            else:
                await asyncio.sleep(chunk)
