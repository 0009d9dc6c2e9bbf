"""The standard output of a worker's processes."""

import io
import sys
from contextlib import suppress


def write_lines_at_once() -> None:
    """Has each printed line written as it ends. To a file or a pipe, Python would keep it until the process exits."""
    for stream in sys.stdout, sys.stderr, sys.__stdout__:
        if isinstance(stream, io.TextIOWrapper):
            with suppress(ValueError):  # the app has closed or detached it
                stream.reconfigure(line_buffering=True)


def flush_output() -> None:
    """Writes what has been printed of the current line."""
    for stream in sys.stdout, sys.stderr:
        with suppress(Exception):  # the app may have put anything there
            stream.flush()
