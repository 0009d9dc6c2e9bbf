"""Looking inside exceptions, without calling any method that their classes may have replaced."""

import gc
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any


def leaves(error: BaseException, whole: tuple[type[BaseException], ...] = ()) -> list[BaseException]:
    """The error itself, or what a group holds at any depth, in order. A group of a type in `whole` is not opened."""

    def inside(each: BaseException) -> tuple[BaseException, ...]:
        return () if issubclass(type(each), whole) else _members(each)

    return [each for each in _walk(error, inside) if not inside(each)]


def release_frames(error: BaseException) -> None:
    """Drops the local variables of the finished frames in the tracebacks of an error, its causes and its members.

    A frame that holds its own exception is otherwise freed only by a full garbage collection. Tracebacks still print.
    """
    for each in _walk(error, _linked):
        for frame, _ in traceback.walk_tb(_field(each, "__traceback__")):
            # Only a finished frame is tracked. Before Python 3.13, clearing a suspended one closes its coroutine, which
            # may be a shared connection's reader that handed this error to the job.
            if gc.is_tracked(frame):
                with suppress(RuntimeError):
                    frame.clear()
                    _ = frame.f_locals  # refreshes the copy that is kept once an error tracker has read them


def _walk(
    first: BaseException, following: Callable[[BaseException], Iterable[BaseException]]
) -> Iterator[BaseException]:
    seen, stack = set(), [first]
    while stack:
        if id(each := stack.pop()) not in seen:
            seen.add(id(each))
            yield each
            stack += reversed(list(following(each)))


def _members(error: BaseException) -> tuple[BaseException, ...]:
    return _field(error, "exceptions", BaseExceptionGroup) if issubclass(type(error), BaseExceptionGroup) else ()


def _linked(error: BaseException) -> list[BaseException]:
    linked = [_field(error, "__cause__"), _field(error, "__context__"), *_members(error)]
    return [each for each in linked if each is not None]


def _field(error: BaseException, name: str, owner: type = BaseException) -> Any:
    return vars(owner)[name].__get__(error)
