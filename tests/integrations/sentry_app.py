"""An app whose events go to a file, from each process of a real worker. `test_sentry.py` runs it."""

import json
import os
import time

import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.worker import BackgroundWorker

from treadle import App, Backoff
from treadle.contrib.sentry import TreadleIntegration


class SlowTransport(sentry_sdk.Transport):
    """Sends late, from a daemon thread, so that an exit with no flush loses the event."""

    sender = BackgroundWorker()

    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            self.sender.submit(lambda: self.write(event))

    def write(self, event):
        time.sleep(0.2)
        with open("events", "a") as file:
            file.write(json.dumps(event) + "\n")

    def flush(self, timeout, callback=None):
        self.sender.flush(timeout)


integrations = [TreadleIntegration(), LoggingIntegration(event_level=40)]
sentry_sdk.init(transport=SlowTransport(), integrations=integrations, auto_enabling_integrations=False)
app = App("sqlite:///jobs.db", defaults={"backoff": Backoff.fixed(0)})


@app.task(name="crash", isolated=True, attempts=1)
def crash() -> None:
    os._exit(3)


@app.task(name="fail", isolated=True, attempts=1)
def fail(user: str | None) -> None:
    if user:
        sentry_sdk.set_user({"id": user})
    raise ValueError(user or "nobody")
