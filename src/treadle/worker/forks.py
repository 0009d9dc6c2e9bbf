"""Ending a process that a handler forked, if it comes back out of the handler."""

import os
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

from treadle.jobs.attempt import CURRENT


def exit_fork(error: BaseException | None) -> NoReturn:
    """Exits as a program does whose main function returned, or raised this. The outcome is the parent's to report."""
    code = error.code if isinstance(error, SystemExit) else int(error is not None)
    with suppress(Exception):
        if error is not None and not isinstance(error, SystemExit):
            traceback.print_exception(error)
        elif not isinstance(code, int | None):
            sys.stderr.write(f"{code}\n")
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code & 0xFF if isinstance(code, int) else int(code is not None))


def _note_fork() -> None:
    if attempt := CURRENT.get():
        attempt.is_in_fork = True


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_note_fork)
