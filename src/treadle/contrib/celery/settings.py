"""The Celery settings that Treadle cannot honour. No sentence shows a setting's value, which may hold a password."""

import logging
import os
from collections.abc import Iterator

from celery import Celery, Task, signals
from celery.app.defaults import DEFAULTS
from celery.concurrency import ALIASES

from treadle.contrib.celery.beat import OWN_RECEIVER, left_to_beat
from treadle.extensions import usable_cpus

_NO_EVENTS = "No events are sent, so Flower shows nothing. Use `treadle dashboard`."
_INSTEAD = {
    "beat_enable_remote_control": "There is no beat to control. Use `treadle schedules`.",
    "task_send_sent_event": _NO_EVENTS,
    "worker_send_task_events": _NO_EVENTS,
    "worker_agent": "Start the agent from a receiver of worker_ready.",
    "worker_autoscaler": "Processes start as jobs need them, up to --isolated.",
    "worker_consumer": "There is no consumer. Move its code to signals or middleware.",
    "worker_direct": "Give the worker a queue of its own with --queue.",
}
_UNSENT_SIGNALS = {
    "heartbeat_sent": "For a health check, use `treadle workers`.",
    "worker_before_create_process": "Processes are not forked, so they inherit no connection.",
    "eventlet_pool_started": "Use worker_process_init.",
    "eventlet_pool_preshutdown": "Use worker_process_shutdown.",
    "eventlet_pool_postshutdown": "Use worker_process_shutdown.",
    "eventlet_pool_apply": "Use task_prerun.",
    "task_unknown": "A job of an unknown task waits for a worker that has it.",
}
_POOLS = "prefork", "processes", "solo"
_MOST_PROCESSES, _MOST_FOR_A_CPU = 32, 4


def report_settings(celery_app: Celery, *, isolated: bool = True) -> None:
    """Logs a warning for each thing that the project asks for and does not get."""
    for sentence in *_settings(celery_app, isolated), *_tasks(celery_app), *_signals(), *left_to_beat(celery_app):
        logging.getLogger("treadle.celery").warning("Celery: %s", sentence)


def is_changed(celery_app: Celery, name: str) -> bool:
    """Whether a setting differs from its default. One that this version of Celery lacks does not."""
    return name in DEFAULTS and celery_app.conf.get(name) not in (None, DEFAULTS[name])


def has_process_pool(celery_app: Celery) -> bool:
    """Whether `worker_pool` gives each running task a process."""
    return celery_app.conf.worker_pool in (*_POOLS, *(ALIASES[each] for each in _POOLS))


def concurrency_of(celery_app: Celery) -> int:
    """How many tasks the settings ask a worker to run at once, or 0 if they give no number."""
    conf = celery_app.conf
    count = 1 if conf.worker_pool == "solo" else conf.worker_concurrency
    return int(count) if str(count).isdecimal() else 0


def is_too_many_processes(count: int) -> bool:
    """Whether a concurrency was surely meant for a pool that only the command line named, as with `-P gevent`."""
    return count > max(_MOST_PROCESSES, _MOST_FOR_A_CPU * usable_cpus())


def is_sigterm_cold() -> bool:
    """Whether Celery would take SIGTERM for a cold shutdown, which waits only for `worker_soft_shutdown_timeout`."""
    return os.environ.get("REMAP_SIGTERM") == "SIGQUIT"


def _settings(celery_app: Celery, isolated: bool) -> Iterator[str]:
    conf = celery_app.conf
    for name, instead in _INSTEAD.items():
        if is_changed(celery_app, name):
            yield f"{name} has no effect. {instead}"
    if isolated and not has_process_pool(celery_app):
        yield "worker_pool and its worker_concurrency have no effect. For threads, give adopt() isolated=False."
    elif isolated and is_too_many_processes(concurrency_of(celery_app)):
        yield (
            "worker_concurrency has no effect, since it is too high for processes. "
            "For threads, give adopt() isolated=False. For that many processes, give --isolated and --concurrency."
        )
    if is_changed(celery_app, "worker_soft_shutdown_timeout") and not is_sigterm_cold():
        yield "worker_soft_shutdown_timeout has no effect without REMAP_SIGTERM=SIGQUIT. To limit a stop, use --grace."
    if (conf.broker_transport_options or {}).get("queue_order_strategy", "round_robin") != "round_robin":
        yield "queue_order_strategy has no effect. Use priorities, or a worker for each queue."
    if names := sorted(each.alias for each in celery_app.amqp.queues.values() if each.alias and each.auto_delete):
        yield f"A Broadcast queue's task runs on one worker, not on all: {', '.join(names)}. Give each worker a queue."
    for blueprint in "worker", "consumer":
        if steps := sorted(str(step.name) for step in celery_app.steps[blueprint]):
            yield f"The {blueprint}'s bootsteps do not run: {', '.join(steps)}. Use worker_ready and worker_shutdown."


def _tasks(celery_app: Celery) -> Iterator[str]:
    if names := sorted(name for name, task in celery_app.tasks.items() if task.Strategy != Task.Strategy):
        yield f"A task's own Strategy is not used: {', '.join(names)}. Port it, as to a batch task."


def _signals() -> Iterator[str]:
    for name, instead in _UNSENT_SIGNALS.items():
        if getattr(signals, name).receivers:
            yield f"The signal {name} is never sent. {instead}"
    # A receiver that also hears a worker's start, as one that sets up Sentry does, misses nothing.
    heard = {key for signal in (signals.celeryd_init, signals.worker_init) for key, _ in signal.receivers}
    if any(key not in heard and OWN_RECEIVER not in str(key) for key, _ in signals.beat_init.receivers):
        yield "The signal beat_init is sent only by `celery beat`. For workers, use worker_init or worker_ready."
