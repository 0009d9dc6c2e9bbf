"""The body of every queue's handler. It writes what it saw to a file, at the counts that the trial asks for."""

import json
import os
import threading
import time
from pathlib import Path

URL = os.environ["BENCH_URL"]
SQLITE_PATH = URL.removeprefix("sqlite:///")
CONCURRENCY = 100

_marks = set(json.loads(os.environ.get("BENCH_MARKS", "[]")))
_mutex = threading.Lock()
_numbers: list[int] = []
_waits: list[float] = []
_first = 0.0
_characters = 0


def record(number: int, text: str, sent: float) -> int:
    global _first, _characters
    now = time.monotonic()  # one clock for all of a machine's processes
    with _mutex:
        _first = _first or now
        _characters += len(text)
        _numbers.append(number)
        if sent:
            _waits.append(now - sent)
        if len(_numbers) in _marks:
            seen = {"seconds": now - _first, "numbers": _numbers, "characters": _characters, "waits": _waits}
            Path("tally").write_text(json.dumps(seen))
            Path("tally").rename(f"tally-{len(_numbers)}")
    return number + 1
