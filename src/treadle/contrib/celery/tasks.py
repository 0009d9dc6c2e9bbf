"""Declares a Celery app's tasks in a Treadle app, with the tasks that serve them."""

import math
import threading
from collections.abc import Sequence
from typing import Any

from celery import Celery
from celery.exceptions import BackendError, OperationalError
from celery.utils.time import rate

from treadle import App, JobOptions, Rate, StoreUnavailable
from treadle.contrib.celery.endings import report_ending
from treadle.contrib.celery.handler import Handler, hard_limit
from treadle.contrib.celery.messages import Message
from treadle.contrib.celery.revocations import KEPT, cancel_revoked, prune_revocations
from treadle.contrib.celery.sender import Sender
from treadle.extensions import Interruption, local_now, on_interruption

_NO_DEFAULTS = JobOptions(dedupe=None, expires=None, timeout=None, on_failure=None)
_OUTAGES = StoreUnavailable, OperationalError, BackendError  # the last two are how Celery passes on the first
_FIRST = JobOptions(priority=-1000)  # ahead of any message
_CANCEL_PERIOD = 10  # seconds of revocations that share one pass over the scheduled jobs


class AdoptedTasks:
    """The Treadle tasks of one Celery app."""

    def __init__(self, celery_app: Celery, app: App, *, isolated: bool) -> None:
        @app.task(name="celery.report_ending", retry_on=_OUTAGES, **_NO_DEFAULTS | _FIRST)
        def report(ended: Interruption) -> None:
            """Tells Celery of a task that crashed, timed out, expired or was cancelled."""
            report_ending(celery_app, app, ended)

        @app.task(name="celery.prune_revocations", **_NO_DEFAULTS)
        def prune() -> None:
            """Deletes Celery's old revocations."""
            prune_revocations(app)

        @app.task(name="celery.cancel_revoked", **_NO_DEFAULTS | _FIRST | JobOptions(keep=60))
        def cancel() -> None:
            """Cancels the revoked jobs that wait for an ETA."""
            cancel_revoked(app, ["scheduled"])

        self._celery_app = celery_app
        self._app = app
        self._isolated = isolated
        self._prune = prune
        self._cancel = cancel
        # Celery decides whether a task runs again, so Treadle gives each job one attempt.
        self._options = _NO_DEFAULTS | JobOptions(attempts=1, on_failure=on_interruption(report))
        self._sender = Sender(celery_app, app, self._options)
        self._handler = Handler(celery_app, app, self._sender, isolated=isolated)
        self._declared: set[str] = set()
        self._lock = threading.RLock()

    def declare_all(self) -> None:
        """Imports what Celery's worker would, by autodiscovery, `imports` and `include`, and declares every task."""
        celery_app = self._celery_app
        celery_app.set_default()  # for `shared_task` in the threads that a task starts
        celery_app.loader.import_default_modules()
        celery_app.finalize()
        for name in list(celery_app.tasks):
            self._declare(name)
        tasks, everywhere = celery_app.tasks, celery_app.conf.task_soft_time_limit
        limited = ["task_soft_time_limit"] if everywhere else [name for name in tasks if tasks[name].soft_time_limit]
        if limited and not self._isolated:
            self._app.logger.warning("With isolated=False, no soft time limit is raised: %s.", ", ".join(limited))

    def send(self, message: Message, queues: Sequence[str]) -> None:
        """Stores a job of the message in each of the queues."""
        if self._celery_app.finalized and (name := message.headers["task"]) in self._celery_app.tasks:
            self._declare(name)
        self._sender.send(message, queues)

    def plan_pruning(self) -> None:
        """Sees that jobs will soon cancel what was just revoked, and delete this hour's revocations once old."""
        now, queue = local_now(self._app), self._celery_app.conf.task_default_queue
        id = f"celery-revoked-{int(now.timestamp() // _CANCEL_PERIOD)}"
        self._cancel.using(id=id, queue=queue, delay=_CANCEL_PERIOD).enqueue()
        id = f"celery-revocations-{now:%Y%m%d%H}"
        self._prune.using(id=id, queue=queue, delay=KEPT.total_seconds() + 3600).enqueue()

    def _declare(self, name: str) -> None:
        with self._lock:
            if name not in self._declared:
                task, conf = self._celery_app.tasks[name], self._celery_app.conf
                queue = getattr(task, "queue", None)
                options = self._options | JobOptions(
                    queue=queue if isinstance(queue, str) else conf.task_default_queue, timeout=hard_limit(task)
                )
                limits = [] if conf.worker_disable_rate_limits else _rate_limits(task)
                declare = self._app.task(name=name, isolated=self._isolated, limits=limits, **options)
                if isinstance(logs := getattr(task, "logs", None), bool):  # a task's class may have a method so named
                    declare = declare(logs=logs)
                declare(self._handler.run)
                self._declared.add(name)


def _rate_limits(task: Any) -> list[Rate]:
    """Spaces the starts evenly, as Celery does. A high rate goes in groups, since each claim is a trip to the store."""
    if not (per_second := rate(task.rate_limit)):
        return []
    group = math.ceil(per_second / 10)
    return [Rate(group, group / per_second)]
