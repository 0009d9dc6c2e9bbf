"""`beat_schedule` as declared schedules.

A tick makes a small job that does what beat does: it has Celery's scheduler send the entry. So the entry's lazy
arguments, its routes, the signals of publishing and its task's own `apply_async` all run at each tick.
"""

import hashlib
import logging
from copy import copy
from datetime import timedelta
from typing import Any, NamedTuple
from uuid import NAMESPACE_OID, uuid5

from celery import Celery, signals
from celery.app.backends import by_url
from celery.beat import PersistentScheduler, ScheduleEntry, Scheduler
from celery.exceptions import ImproperlyConfigured
from celery.schedules import crontab
from celery.utils.imports import symbol_by_name

from treadle import App, Cron, Every, InvalidOption, Retry, RunningJob, current_job
from treadle.contrib.celery.beat_timing import timing_of
from treadle.extensions import local_now, was_retried

OWN_RECEIVER = "treadle.beat"  # the id under which this module listens for beat_init

_FIRST = -(2**31)  # the priority of a tick, which must not wait behind its queue's backlog
_DEPLOY = timedelta(minutes=15)  # how long a tick waits for a worker that has its entry
_LONGEST_KEY = 120
_logger = logging.getLogger("treadle.celery")


class _Ticked(NamedTuple):
    """An entry that workers tick."""

    entry: ScheduleEntry
    timing: Cron | Every


class _Sender(Scheduler):
    """Celery's scheduler, used only to send. It keeps the error that `apply_entry` would only log."""

    error: Exception | None = None

    def apply_async(self, *args: Any, **kwargs: Any) -> Any:
        """Sends an entry's task."""
        try:
            return super().apply_async(*args, **kwargs)
        except Exception as error:
            self.error = error
            return None


def declare_schedules(celery_app: Celery, app: App) -> None:
    """Declares a schedule for each entry of `beat_schedule` that workers can tick.

    Their task is declared even with no entry, since a tick from before a deploy may still be queued.
    """
    ticked = _ticked(celery_app)

    def send_entry(entry: str) -> None:
        job = current_job()
        if entry in ticked:
            _send(celery_app, app, ticked[entry].entry, job)
        elif local_now(app) - job.enqueued_at < _DEPLOY:
            raise Retry(5, spend=False)
        else:
            _logger.warning("A tick of %r is dropped, since beat_schedule has no such entry.", entry)

    timings, queue = [each.timing for each in ticked.values()], celery_app.conf.task_default_queue
    app.task(send_entry, name=tick_task_name(celery_app), queue=queue, schedule=timings, keep=3600, dedupe=None)


def tick_task_name(celery_app: Celery) -> str:
    """The name of the task that sends entries. The Celery app's name keeps two apps in one store apart."""
    return f"beat.{celery_app.main or 'celery'}"


def guard_beat(celery_app: Celery) -> None:
    """Keeps a `celery beat` that is still run from sending the entries that workers tick."""

    def leave_out_ticked(sender: Any, **_: Any) -> None:
        if sender.app is not celery_app or not (names := [each.entry.name for each in _ticked(celery_app).values()]):
            return
        if not _is_celerys_own(sender.scheduler_cls):
            raise SystemExit(
                "Treadle's workers tick beat_schedule, so this scheduler would send each entry a second time. "
                "Name it in the beat_scheduler setting, and they will leave every entry to it."
            )
        for name in names:
            sender.scheduler.schedule.pop(name, None)
        _logger.warning("Treadle's workers tick these entries, so beat leaves them out: %s", ", ".join(names))

    signals.beat_init.connect(leave_out_ticked, weak=False, dispatch_uid=(OWN_RECEIVER, id(celery_app)))


def left_to_beat(celery_app: Celery) -> list[str]:
    """Says what workers do not tick, in a sentence for each."""
    if not _is_celerys_own(celery_app.conf.beat_scheduler):
        return ["beat_scheduler is not Celery's own, so workers tick no entry. Keep `celery beat` running."]
    return [
        f"beat_schedule[{entry.name!r}] has a schedule that workers cannot tick ({type(entry.schedule).__name__}). "
        "Keep `celery beat` running, which then sends only such entries."
        for entry in _entries(celery_app)
        if timing_of(entry.schedule) is None
    ]


def _is_celerys_own(scheduler: Any) -> bool:
    if isinstance(scheduler, str) and not scheduler.startswith("celery."):
        return False  # and not imported, since only beat's environment need have it
    return symbol_by_name(scheduler) in (Scheduler, PersistentScheduler)


def _entries(celery_app: Celery) -> list[ScheduleEntry]:
    celery_app.finalize(auto=True)  # receivers of on_after_finalize add entries
    entries = []
    for name, fields in (_built_in(celery_app) | celery_app.conf.beat_schedule).items():
        try:
            entry = ScheduleEntry(**{**fields, "name": name, "app": celery_app})
            timing_of(entry.schedule)
        except (TypeError, ValueError, AttributeError, InvalidOption) as error:
            raise InvalidOption(f"beat_schedule[{name!r}] is not valid: {error}") from error
        if not isinstance(entry.task, str) or entry.schedule is None:
            raise InvalidOption(f"beat_schedule[{name!r}] needs a 'schedule', and a task's name as its 'task'.")
        entries.append(entry)
    return entries


def _built_in(celery_app: Celery) -> dict[str, Any]:
    """Beat's own entry, which deletes old rows from a `result_backend` such as django-db. The store needs none."""
    conf = celery_app.conf
    if not conf.result_backend or not conf.result_expires:
        return {}
    try:
        backend, _ = by_url(conf.result_backend, celery_app.loader)
    except (ImproperlyConfigured, ImportError):  # so it gets no rows either
        return {}
    entry = {"task": "celery.backend_cleanup", "schedule": crontab(0, 4), "options": {"expires": 12 * 3600}}
    return {} if backend.supports_autoexpire else {"celery.backend_cleanup": entry}


def _ticked(celery_app: Celery) -> dict[str, _Ticked]:
    """The entries that workers tick, by the keys of their schedules."""
    ticked = {}
    for entry in _entries(celery_app) if _is_celerys_own(celery_app.conf.beat_scheduler) else ():
        key = _key(str(entry.name))
        options = {"key": key, "args": {"entry": key}, "queue": _queue(celery_app, entry), "priority": _FIRST}
        if timing := timing_of(entry.schedule, expires=None, **options):
            ticked[key] = _Ticked(entry, timing)
    return ticked


def _key(name: str) -> str:
    """The entry's name, or a short form if a schedule cannot have it. An unnamed entry's name is its whole call."""
    if name.isprintable() and name == name.strip() and 0 < len(name) <= _LONGEST_KEY:
        return name
    return f"{ascii(name)[1:-1][:_LONGEST_KEY].strip()}~{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"


def _queue(celery_app: Celery, entry: ScheduleEntry) -> str:
    """The queue for an entry's ticks: its task's, which some worker of this app must serve, or else the default."""
    if (task := celery_app.tasks.get(entry.task)) is None:
        return str(celery_app.conf.task_default_queue)
    options = {"queue": entry.options.get("queue") or getattr(task, "queue", None)}
    route = celery_app.amqp.router.route(options, entry.task, entry.args or (), entry.kwargs, task)
    queue = route.get("queue")
    return str(queue.alias or queue.name if queue else celery_app.conf.task_default_queue)


def _send(celery_app: Celery, app: App, entry: ScheduleEntry, job: RunningJob) -> None:
    deadline = celery_app.conf.beat_cron_starting_deadline
    is_late = deadline is not None and job.enqueued_at - job.run_at > timedelta(seconds=deadline)
    if is_late and isinstance(entry.schedule, crontab):
        return
    if (job.attempt > 1 or was_retried(job)) and app.jobs.filter(parent=job.id).take(1):
        return  # an earlier attempt sent it
    entry = copy(entry)
    entry.options = options = {"task_id": str(uuid5(NAMESPACE_OID, job.id)), **entry.options}
    options["headers"] = dict(options.get("headers") or {})  # the scheduler and Sentry write to it
    if isinstance(expires := options.get("expires"), int | float):
        # Beat would have sent it when the tick's job was made, however long that job then waited.
        if (ends := job.enqueued_at + timedelta(seconds=expires)) <= local_now(app):
            return
        options["expires"] = ends
    sender = _Sender(celery_app, lazy=True)
    sender.apply_entry(entry)
    if sender.error:
        raise sender.error
