"""Django tasks that nothing imports at start-up."""

import asyncio
import functools
import logging
import os
import signal
import threading
import time

from asgiref.sync import sync_to_async
from django.db import connection
from django.tasks import signals, task

from treadle import Fail, current_job

loops, used = [], []


def with_sender(fn):
    @functools.wraps(fn)
    def call(*args, loud=False, **kwargs):
        return fn("ADA" if loud else "ada", *args, **kwargs)

    return call


@task
def send(user: "NotImported", /, subject="Hello", *more, urgent=None, **headers):  # noqa: F821
    return [user, subject, more, urgent, headers]


@task
def same(value):
    return value


@task
@with_sender
def greet(sender, name):
    return f"{sender} greets {name}"


@task
def report(kind):
    return kind


@task
def fail_in_a_group():
    raise ExceptionGroup("both", [KeyError("slight"), ExceptionGroup("inner", [Fail("grave")])])


@task
def outstay():
    logging.getLogger("lab").info("waiting")
    current_job().wait_for_stop(5)
    return "partial"


@task
def be_heard_slowly():
    def hear(**_):
        time.sleep(0.2)
        print("heard", flush=True)

    signals.task_finished.connect(hear, weak=False)


@task
def crash():
    os.kill(os.getpid(), signal.SIGKILL)


@task
def on_main_thread():
    return threading.current_thread() is threading.main_thread()


@task
def threaded():
    return on_main_thread.call()


@task
async def count_loops():
    used.append(await sync_to_async(lambda: connection.cursor().db)())
    loops.append(asyncio.get_running_loop())
    return len(loops), len(set(loops))
