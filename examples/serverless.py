"""A function that a platform calls on a timer. It runs jobs until none is left or its time is nearly up.

`handler` has AWS Lambda's signature. Run this file to see a backlog outlast one call.
"""

import asyncio
from dataclasses import dataclass
from typing import Protocol

from treadle import App

GRACE = 0.5  # seconds that running jobs get once claiming stops: make it longer than a usual job
MARGIN = 2  # seconds for handing back the jobs that are still running, and for returning

app = App()  # in production, $TREADLE_URL names PostgreSQL or Redis, since a function's disk does not last


@app.task
async def send_receipt(order: int) -> None:
    await asyncio.sleep(0.1)  # stands for a call to a mail service


class Context(Protocol):
    def get_remaining_time_in_millis(self) -> int: ...


def handler(event: object, context: Context) -> dict[str, int]:
    seconds = context.get_remaining_time_in_millis() / 1000 - GRACE - MARGIN
    try:
        if seconds > 0:
            app.worker(concurrency=10, grace=GRACE).run(until_empty=True, max_time=seconds)
        return {"ready": app.stats().counts["ready"]}
    finally:
        app.close()  # the platform may freeze the process, and its connections would go stale


@dataclass
class LocalContext:
    millis: int

    def get_remaining_time_in_millis(self) -> int:
        return self.millis


if __name__ == "__main__":
    app.enqueue_many(send_receipt.prepare(order) for order in range(80))
    while ready := handler({}, LocalContext(3000))["ready"]:
        print(f"Out of time, with {ready} jobs left for the next call.")
    print(f"Nothing is left. Sent: {app.stats().total_completed}.")
