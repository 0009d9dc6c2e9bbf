"""Events, and the user's listeners for them in this process."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, get_args

from treadle.model.errors import InvalidOption
from treadle.model.logs import GuardedLogger
from treadle.model.names import check_choice

EventKind = Literal[
    "enqueued", "started", "progress", "completed", "retrying", "failed", "cancelled", "stalled", "timeout", "error"
]
Listener = Callable[[Any], object]
_KINDS: tuple[EventKind, ...] = get_args(EventKind)

IN_LISTENER = ContextVar("treadle.in_listener", default=False)


class _Entry(NamedTuple):
    """A listener, and whether it is removed after one event."""

    listener: Listener
    once: bool


class Events:
    """One app's listeners. What a listener raises is logged, and changes no job."""

    def __init__(self, logger: GuardedLogger) -> None:
        self.listeners: dict[EventKind, list[_Entry]] = {}  # only the kinds that have a listener
        self.prepare: Callable[[bool], None] = lambda is_async: None  # `treadle.extensions` sets it
        self._logger = logger
        self._lock = threading.Lock()
        self._tasks: set[asyncio.Task[None]] = set()  # a loop keeps only weak references

    def add(self, kind: EventKind, listener: Listener | None, *, once: bool) -> Any:
        """Adds a listener. With none, it returns a decorator that does."""
        kind = check_choice(kind, "An event's kind", _KINDS)
        if listener is None:
            return lambda decorated: self.add(kind, decorated, once=once)
        if not callable(listener):
            raise InvalidOption(f"A listener must be callable, not {listener!r:.80}.")
        with self._lock:
            self._keep(kind, [*self.listeners.get(kind, ()), _Entry(listener, once)])
        return listener

    def remove(self, kind: EventKind, listener: Listener) -> None:
        """Removes a listener, if it is there."""
        kind = check_choice(kind, "An event's kind", _KINDS)
        with self._lock:
            self._keep(kind, [entry for entry in self.listeners.get(kind, ()) if entry.listener != listener])

    def emit(self, kind: EventKind, subject: object, loop: asyncio.AbstractEventLoop | None = None) -> None:
        """Calls the listeners. An async one runs on `loop`, or else on the caller's, or else on a loop of its own."""
        with self._lock:
            entries = self.listeners.get(kind, [])
            self._keep(kind, [entry for entry in entries if not entry.once])
        for entry in entries:
            token = IN_LISTENER.set(True)
            try:
                self.prepare(False)
                if inspect.iscoroutine(pending := entry.listener(subject)):
                    self.prepare(True)
                    self._run(self._guarded(kind, pending), loop)
            except BaseException as error:
                if _may_be_a_signal(error):
                    raise
                self._logger.error("A listener for %r raised", kind, exc_info=error)
            finally:
                IN_LISTENER.reset(token)

    def _keep(self, kind: EventKind, entries: list[_Entry]) -> None:
        if entries:
            self.listeners[kind] = entries
        else:
            self.listeners.pop(kind, None)

    async def _guarded(self, kind: EventKind, pending: Coroutine[Any, Any, Any]) -> None:
        try:
            await pending
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # a SystemExit would end the loop, and every job on it
            self._logger.error("A listener for %r raised", kind, exc_info=error)

    def _run(self, pending: Coroutine[Any, Any, None], loop: asyncio.AbstractEventLoop | None) -> None:
        if loop:
            asyncio.run_coroutine_threadsafe(pending, loop).result()
        elif running := _running_loop():
            self._tasks.add(task := running.create_task(pending))
            task.add_done_callback(self._tasks.discard)
        else:
            asyncio.run(pending)


def _may_be_a_signal(error: BaseException) -> bool:
    """Whether the error may be the program's own Ctrl-C or exit, which only the main thread gets."""
    return isinstance(error, KeyboardInterrupt | SystemExit) and threading.current_thread() is threading.main_thread()


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
