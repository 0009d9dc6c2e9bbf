"""Wires a Celery app to a Treadle app."""

from functools import partial

from celery import Celery

from treadle import App, InvalidOption
from treadle.contrib.celery.backend import store_results
from treadle.contrib.celery.beat import declare_schedules, guard_beat
from treadle.contrib.celery.control import Control
from treadle.contrib.celery.handler import is_retry
from treadle.contrib.celery.lifecycle import Lifecycle
from treadle.contrib.celery.tasks import AdoptedTasks
from treadle.contrib.celery.transport import replace_broker
from treadle.extensions import add_worker_hooks, before_tasks_are_read, count_as_retried


def adopt(celery_app: Celery, app: App, *, isolated: bool = True) -> None:
    """From here on, the Celery app's tasks, results and beat schedule live in `app`, and `treadle worker` runs them.

    Each task has a process to itself, as under prefork. With `isolated=False`, tasks share processes, in threads.
    """
    if not isinstance(celery_app, Celery) or not isinstance(app, App):
        raise InvalidOption(f"adopt() takes a Celery app and then a treadle.App, not {celery_app!r} and {app!r}.")
    if "celery.report_ending" in app.tasks:
        raise InvalidOption("This App has adopted a Celery app already. Give each Celery app an App of its own.")
    tasks = AdoptedTasks(celery_app, app, isolated=isolated)
    replace_broker(celery_app, tasks.send)
    store_results(celery_app, app)
    celery_app.control_cls = partial(Control, treadle_app=app, plan_pruning=tasks.plan_pruning)
    vars(celery_app).pop("control", None)
    before_tasks_are_read(app, tasks.declare_all)
    before_tasks_are_read(app, partial(declare_schedules, celery_app, app))
    guard_beat(celery_app)
    count_as_retried(app, is_retry)
    add_worker_hooks(app, Lifecycle(celery_app, isolated=isolated))
