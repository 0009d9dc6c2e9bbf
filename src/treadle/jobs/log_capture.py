"""Gives each log record to the attempt that made it, if its task has `logs=True`.

A handler on the root logger would miss loggers that do not propagate, be removed by `dictConfig`, and turn
`basicConfig` off. So this wraps three methods of Logger, once a process has begun such a task.
"""

import logging
import threading
from functools import cache, wraps
from logging import Logger, LogRecord

from treadle.jobs.handler_threads import responsible_attempt
from treadle.jobs.log_writer import LogWriter

_wrapping = threading.Lock()


def capture_logs() -> None:
    """Starts to pass on records. What the process's own log handlers get does not change."""
    with _wrapping:  # two first attempts may begin at once
        _wrap_logger()


@cache
def _wrap_logger() -> None:
    is_enabled_for, handle, call_handlers = Logger.isEnabledFor, Logger.handle, Logger.callHandlers

    @wraps(is_enabled_for)
    def is_enabled_for_either(logger: Logger, level: int) -> bool:
        return is_enabled_for(logger, level) or _job_wants(logger, level)

    @wraps(handle)
    def handle_for_either(logger: Logger, record: LogRecord) -> None:
        level = record.levelno
        if not (_current_log() and _job_wants(logger, level) and not is_enabled_for(logger, level)):
            handle(logger, record)
        elif passed := logger.filter(record):
            _keep(passed if isinstance(passed, LogRecord) else record)

    @wraps(call_handlers)
    def call_handlers_and_keep(logger: Logger, record: LogRecord) -> None:
        try:
            call_handlers(logger, record)
        finally:
            _keep(record)  # last, so that what a handler's filter has redacted stays so

    Logger.isEnabledFor = is_enabled_for_either  # type: ignore[method-assign, assignment]
    Logger.handle = handle_for_either  # type: ignore[method-assign, assignment]
    Logger.callHandlers = call_handlers_and_keep  # type: ignore[method-assign, assignment]


def _current_log() -> LogWriter | None:
    attempt = responsible_attempt()
    return attempt.log if attempt and not attempt.is_in_fork else None


def _keep(record: LogRecord) -> None:
    if log := _current_log():
        log.add(record)


def _job_wants(logger: Logger, level: int) -> bool:
    """Whether the current job keeps this level. It keeps INFO whatever the root's level, which is WARNING if unset."""
    if not _current_log() or level <= logger.manager.disable:
        return False
    while not logger.level and logger.parent:
        logger = logger.parent
    return level >= (logger.level if logger.parent else min(logger.level, logging.INFO))
