"""Puts off the first garbage collection of each Python process that a test starts, as imports make next to no garbage.

After one collection, automatic or asked for, the collector runs as usual.
"""

import gc

_USUAL = gc.get_threshold()


def _resume(phase: str, info: dict[str, int]) -> None:
    if phase == "stop":
        gc.set_threshold(*_USUAL)
        gc.callbacks.remove(_resume)


gc.set_threshold(150_000)  # a worker's imports make about 110,000 objects
gc.callbacks.append(_resume)
