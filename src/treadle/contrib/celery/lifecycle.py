"""Celery's signals and settings for a worker's life, under `treadle worker`."""

import logging
import os
from dataclasses import dataclass
from math import inf
from typing import Self

from celery import Celery, signals
from celery.utils.nodenames import default_nodename

from treadle.contrib.celery.settings import (
    concurrency_of,
    has_process_pool,
    is_changed,
    is_sigterm_cold,
    is_too_many_processes,
    report_settings,
)
from treadle.extensions import WorkerDefaults, WorkerHooks

_LOG_SIGNALS = signals.setup_logging, signals.after_setup_logger, signals.after_setup_task_logger
_LOG_SETTINGS = "worker_log_format", "worker_task_log_format", "worker_log_datefmt", "worker_task_log_datefmt"
_OTHER_SLOTS = 10  # for ticks and native jobs, beside those for Celery's tasks


@dataclass(eq=False)
class _Worker:
    """What receivers get in place of Celery's worker and its consumer."""

    app: Celery
    hostname: str
    pool_cls: str  # Django's fixup reads it

    @property
    def controller(self) -> Self:
        """The worker of a consumer."""
        return self

    def __str__(self) -> str:
        return self.hostname


class Lifecycle(WorkerHooks):
    """Sends Celery's signals at the moments when its prefork worker would."""

    def __init__(self, celery_app: Celery, *, isolated: bool) -> None:
        self._app = celery_app
        self._isolated = isolated
        self._worker = _Worker(celery_app, default_nodename(None), "prefork" if isolated else "threads")

    def loaded(self, log_level: str | None) -> None:
        """Sends the signals of set-up. A child is not forked, so it has only what its own receivers set up."""
        app, worker = self._app, self._worker
        app.loader.on_worker_init()
        signals.celeryd_init.send(sender=worker.hostname, instance=worker, conf=app.conf, options={})
        signals.worker_init.send(sender=worker)
        if any(each.receivers for each in _LOG_SIGNALS) or any(is_changed(app, each) for each in _LOG_SETTINGS):
            app.log.setup(logging.getLevelNamesMapping()[(log_level or "info").upper()], hostname=worker.hostname)
        signals.celeryd_after_setup.send(sender=worker.hostname, instance=worker, conf=app.conf)

    def defaults(self) -> WorkerDefaults:
        """The settings that size, recycle and stop Celery's pool."""
        conf, defaults = self._app.conf, WorkerDefaults(grace=inf)
        if is_sigterm_cold():
            defaults["grace"] = max(float(conf.get("worker_soft_shutdown_timeout") or 0), 0)
        if count := concurrency_of(self._app):
            if not self._isolated:
                defaults["concurrency"] = count
            elif has_process_pool(self._app) and not is_too_many_processes(count):
                defaults.update({"isolated": count, "concurrency": count + _OTHER_SLOTS})
        if conf.worker_max_tasks_per_child:
            defaults["max_jobs"] = int(conf.worker_max_tasks_per_child)
        if conf.worker_max_memory_per_child:
            defaults["max_memory"] = int(conf.worker_max_memory_per_child) * 1024
        return defaults

    def starting(self) -> None:
        """Names what cannot be honoured."""
        report_settings(self._app, isolated=self._isolated)

    def ready(self) -> None:
        """Sends worker_ready."""
        signals.worker_ready.send(sender=self._worker)

    def child_starting(self) -> None:
        """Sends worker_process_init."""
        self._app.loader.init_worker_process()
        signals.worker_process_init.send(sender=self._worker.hostname)

    def stopping(self) -> None:
        """Sends worker_shutting_down."""
        signals.worker_shutting_down.send(sender=self._worker.hostname, sig="SIGTERM", how="Warm", exitcode=0)

    def child_stopped(self) -> None:
        """Sends worker_process_shutdown."""
        signals.worker_process_shutdown.send(sender=self._worker.hostname, pid=os.getpid(), exitcode=0)

    def stopped(self) -> None:
        """Sends worker_shutdown."""
        self._app.loader.shutdown_worker()
        signals.worker_shutdown.send(sender=self._worker)
