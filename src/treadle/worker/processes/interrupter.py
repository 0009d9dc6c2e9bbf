"""Raising an exception in a handler that is running on the main thread."""

import os
import signal
import sys
from collections.abc import Callable, Coroutine
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

# One that programs leave alone, so that SIGALRM and the user signals stay theirs.
if sys.platform == "win32":
    _SIGNAL = signal.SIGBREAK
elif sys.platform == "linux":
    _SIGNAL = signal.SIGRTMAX - 1
else:
    _SIGNAL = signal.SIGURG

# Treadle's modules that call user code or sleep between calls of the store, and keep nothing that could be left half
# changed. The methods `_call` and `_call_with`, by which an attempt calls its handler, are safe too.
_SAFE_MODULES = (
    "treadle.tasks.",
    "treadle.jobs.job.",
    "treadle.jobs.log_capture.",
    "treadle.jobs.running.",
    "treadle.jobs.waiting.",
    "treadle.worker.providers.",
    "treadle.workflows.output_reader.",
    "treadle.model.asynchronous.",
)
_UNSAFE_MODULES = "treadle.", "importlib."


def call_interruptibly(handler: Callable[[], T]) -> T:
    """Calls a handler. An `Interrupter` raises only in code that this function or the next has called."""
    return handler()


async def await_interruptibly(handler: Coroutine[Any, Any, T]) -> T:
    """The async form of `call_interruptibly`."""
    return await handler


class Interrupter:
    """Raises an exception in the main thread's handler, by a signal, which also ends a blocking system call."""

    def __init__(self) -> None:
        self._take_error: Callable[[], BaseException | None] = lambda: None

    def watch(self, take_error: Callable[[], BaseException | None]) -> None:
        """Sets what gives the exception, if one is due. It is called only where raising is safe."""
        self._take_error = take_error
        signal.signal(_SIGNAL, self._on_signal)

    def send(self) -> None:
        """Makes one try, from any thread. It does nothing if the main thread is in Treadle's own code."""
        if sys.platform == "win32":
            signal.raise_signal(_SIGNAL)
        else:
            os.kill(os.getpid(), _SIGNAL)  # not pthread_kill, since under gevent a thread's id is no real one

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        # Under gevent or Playwright, the handler waits in the main greenlet while another one runs.
        if (waiting := _waiting_main_greenlet()) is not None:
            if is_in_handler(waiting.gr_frame) and (error := self._take_error()):
                waiting.throw(error)
                # The handler has switched back, with new work for an event loop that would go on with its old wait.
                if frame and frame.f_globals.get("__name__") == "selectors":
                    raise InterruptedError
        elif is_in_handler(frame) and (error := self._take_error()):
            raise error


def is_in_handler(frame: FrameType | None) -> bool:
    """Whether the stack leads down to a handler's call, through nothing that an exception would leave half done."""
    while frame:
        if frame.f_code in (call_interruptibly.__code__, await_interruptibly.__code__):
            return True
        module = f"{frame.f_globals.get('__name__')}."
        is_safe = module.startswith(_SAFE_MODULES) or (
            module.startswith("treadle.worker.") and frame.f_code.co_name in ("_call", "_call_with")
        )
        if module.startswith(_UNSAFE_MODULES) and not is_safe:
            return False
        frame = frame.f_back
    return False


def _waiting_main_greenlet() -> Any:
    """The main thread's first greenlet, unless that is the one running."""
    if not (greenlet := sys.modules.get("greenlet")):
        return None
    main = current = greenlet.getcurrent()
    while main.parent is not None:
        main = main.parent
    return None if main is current else main
