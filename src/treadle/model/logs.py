"""Logging that cannot harm its caller, whatever the user's record factory, filters and handlers do."""

import atexit
import logging
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import copy_context
from functools import cache, partial, partialmethod

_PATIENCE = 0.25  # seconds that a caller waits for its record to be handled
_SLOW = 0.1  # seconds for one record, past which callers stop waiting
_IDLE = 1.0  # seconds with no record, after which the log thread ends
_FLUSH_PATIENCE = 5.0
_MOST_QUEUED = 10_000


class GuardedLogger:
    """Writes to a user's logger. No call raises, and none waits long for a log handler."""

    def __init__(self, target: logging.Logger) -> None:
        self.target = target

    def is_enabled_for(self, level: int) -> bool:
        """Whether a record of this level is worth making."""
        try:
            return self.target.isEnabledFor(level)
        except BaseException:
            return True  # so that `log` reports the fault

    def log(
        self,
        level: int,
        message: str,
        *args: object,
        exc_info: BaseException | None = None,
        extra: Mapping[str, object] | None = None,
    ) -> None:
        """Logs a record. `extra` replaces any attribute of the same name that the record factory sets."""
        target = self.target
        raised = None if exc_info is None else (type(exc_info), exc_info, exc_info.__traceback__)  # it may be falsy
        try:
            if not target.isEnabledFor(level):
                return
            if isinstance(target, logging.Logger):
                caller = sys._getframe(1)
                path, line, function = caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name
                record = target.makeRecord(target.name, level, path, line, message, args, raised, function)
                vars(record).update(extra or {})
                write = partial(target.handle, record)
            else:  # such as a LoggerAdapter
                write = partial(target.log, level, message, *args, exc_info=raised, extra=extra)
        except BaseException:
            _print_instead(message, args)
        else:
            _log_thread(os.getpid()).submit(partial(copy_context().run, _write_or_print, write, message, args))

    info = partialmethod(log, logging.INFO)
    warning = partialmethod(log, logging.WARNING)
    error = partialmethod(log, logging.ERROR)


def has_queued_logs() -> bool:
    """Whether any record has yet to be handled."""
    return not _log_thread(os.getpid()).last_done.is_set()


@atexit.register
def flush_logs() -> None:
    """Waits a few seconds at most, until the records that are queued have been handled."""
    _log_thread(os.getpid()).last_done.wait(_FLUSH_PATIENCE)


def _write_or_print(write: Callable[[], object], message: str, args: tuple[object, ...]) -> None:
    try:
        write()
    except BaseException:
        _print_instead(message, args)


def _print_instead(message: str, args: tuple[object, ...]) -> None:
    with suppress(BaseException):  # stderr is the last place to report to
        print(f"Treadle could not log: {message % args!r}", file=sys.stderr)
        traceback.print_exc(chain=False)


class _LogThread:
    """Calls the log handlers, in order. While they are quick, each caller waits for its record."""

    def __init__(self) -> None:
        self._queued: queue.SimpleQueue[tuple[Callable[[], object], threading.Event]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._is_running = self._is_slow = False
        self.last_done = threading.Event()  # of the latest record
        self.last_done.set()
        self._dropped = 0

    def submit(self, write: Callable[[], object]) -> None:
        done = threading.Event()
        with self._lock:
            if self._queued.qsize() >= _MOST_QUEUED:
                self._dropped += 1
                return
            if not self._is_running:
                with suppress(RuntimeError):  # the system allows no more threads
                    threading.Thread(target=self._serve, name="treadle-log", daemon=True).start()
                    self._is_running = True
            if is_queued := self._is_running:
                self._queued.put((write, done))
                self.last_done = done
        if not is_queued:
            write()
        elif not self._is_slow and not done.wait(_PATIENCE):
            self._is_slow = True

    def _serve(self) -> None:
        while True:
            try:
                self._handle(*self._queued.get(timeout=_IDLE))
            except queue.Empty:
                with self._lock:
                    if self._queued.empty():
                        self._is_running = False
                        return

    def _handle(self, write: Callable[[], object], done: threading.Event) -> None:
        began = time.monotonic()
        write()
        self._is_slow = time.monotonic() - began > _SLOW
        if self._dropped and self._queued.empty():
            with self._lock:
                dropped, self._dropped = self._dropped, 0
            with suppress(OSError, ValueError):  # stderr is closed
                print(f"Treadle dropped {dropped} log records, since a log handler did not keep up.", file=sys.stderr)
        done.set()


@cache
def _log_thread(pid: int) -> _LogThread:
    """One for each process, since a fork copies no thread."""
    return _LogThread()
