"""Measures workers with default options whose store is across a network."""

from functools import partial

from by_store import Measure, Setting, main
from drains import drain

DELAY = 5  # milliseconds added to a round trip
SLOTS = 10  # of a default worker


def busy_share(setting: Setting) -> float:
    return drain(setting.url, setting.folder, "slow", setting.scaled(800), delay=setting.delay).busy_slots / SLOTS


def rate(case: str, workers: int, jobs: int, setting: Setting) -> float:
    return drain(setting.url, setting.folder, case, setting.scaled(jobs), delay=setting.delay, workers=workers).rate


MEASURES = {
    "slots": Measure("Slots kept busy by 20 ms handlers", "%", busy_share),
    "limited-1": Measure(
        "Jobs/s under `Concurrency(5)` over 1,000 keys: one worker", "", partial(rate, "concurrency", 1, 1200)
    ),
    "limited-8": Measure("The same, eight workers", "", partial(rate, "concurrency", 8, 8000), once=True),
    "plain-8": Measure("Jobs/s with no limit, eight workers", "", partial(rate, "plain", 8, 10_000), once=True),
}

if __name__ == "__main__":
    main(__doc__, MEASURES, DELAY)
