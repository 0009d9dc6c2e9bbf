"""Replaces a connection that the database has dropped, in the threads that outlive a restart of the database."""

from contextlib import suppress

from asgiref.sync import SyncToAsync
from django.db import connections


def check_at_next_query() -> None:
    """Has Django test each of this thread's connections before its next query, as CONN_HEALTH_CHECKS does."""
    for each in connections.all(initialized_only=True):
        if each.connection is not None and each.autocommit and not each.in_atomic_block:
            each.health_check_enabled, each.health_check_done = True, False


def prepare_listener(is_async: bool) -> None:
    """Asks for that test in the thread where a listener's queries will run."""
    if not is_async:
        check_at_next_query()
        return
    # Async code shares this thread, which takes its work in order. The caller may be on it, and so must not wait.
    with suppress(RuntimeError):  # the interpreter is exiting
        SyncToAsync.single_thread_executor.submit(check_at_next_query)
