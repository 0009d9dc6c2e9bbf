"""Waiting for a worker in a way that Ctrl-C and SIGTERM stop gracefully."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

if sys.platform == "win32":
    STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)  # only Ctrl-Break can be sent to one process group
else:
    STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_replaced: list[tuple[object, dict[signal.Signals, Any]]] = []  # each handler of Treadle's, with those that it replaced


def hold_stop_signals(held: bool) -> None:
    """Blocks or unblocks the stop signals, for the calling thread and the processes that it starts."""
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK if held else signal.SIG_UNBLOCK, STOP_SIGNALS)


def ignore_stop_signals() -> None:
    """Has this process do nothing on a stop signal. SIG_IGN would do that too, but would pass to its subprocesses."""
    _handle_stop_signals(lambda *_: None)


def kill_group(leader: int) -> None:
    """Kills a process group, if there is one with this leader."""
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):  # it has ended, or has not made its group yet
            os.killpg(leader, signal.SIGKILL)


def wait_with_signals(future: Future[T], on_signal: Callable[[int], None]) -> T:
    """Waits for the future, and calls `on_signal` with the count of stop signals so far as each arrives.

    Only the main thread can receive them.
    """
    if threading.current_thread() is not threading.main_thread():
        return future.result()
    received: list[int] = []
    # The handler only takes note: it may interrupt code that holds a lock which `on_signal` needs.
    previous = _handle_stop_signals(lambda number, _: received.append(number))
    try:
        handled = 0
        while not wait([future], timeout=0.1).done:
            if len(received) > handled:
                on_signal(handled := len(received))
        return future.result()
    finally:
        _replaced.pop()
        for each, handler in previous.items():
            signal.signal(each, handler)


def _handle_stop_signals(handler: Callable[..., None]) -> dict[signal.Signals, Any]:
    """Sets a handler that forked processes do not keep, and returns the handlers that it replaced."""
    previous = {each: signal.signal(each, handler) or signal.SIG_DFL for each in STOP_SIGNALS}
    _replaced.append((handler, previous))
    return previous


if sys.platform != "win32":
    _masks: dict[int, Iterable[int]] = {}  # of the threads that are forking

    def _before_fork() -> None:
        """Holds the stop signals, since Python forgets one that reaches a fork before its handlers are put back."""
        if _replaced:
            _masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def _after_fork() -> None:
        if (mask := _masks.pop(threading.get_ident(), None)) is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _in_fork() -> None:
        for handler, previous in reversed(_replaced):
            signal.set_wakeup_fd(-1)  # or the parent's event loop would take the fork's signals for its own
            for each, earlier in previous.items():
                if signal.getsignal(each) is handler:
                    signal.signal(each, earlier)
        _after_fork()

    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_fork)
