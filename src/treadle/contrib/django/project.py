"""The project's one app, tied to Django's transactions and connections."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

from asgiref.sync import SyncToAsync, ThreadSensitiveContext, sync_to_async
from django.db import close_old_connections, connections, reset_queries

from treadle import App, RunningJob, Store
from treadle.contrib.django.detect_tests import is_test_run
from treadle.contrib.django.options import project_location
from treadle.contrib.django.reconnect import check_at_next_query, prepare_listener
from treadle.contrib.django.store import ProjectStores, has_transaction, is_store_database
from treadle.contrib.django.stores_for_tests import StoresForTests
from treadle.extensions import (
    OpenTransaction,
    before_each_listener,
    has_async_handler,
    has_substitute_store,
    provide_store,
    provide_transactions,
)

T = TypeVar("T")

stores = ProjectStores()
stores_for_tests = StoresForTests(stores)


def _current_store() -> Store:
    return stores_for_tests.current() if is_test_run() else stores.at(project_location())


def _holds_the_jobs(connection: Any) -> bool:
    return stores_for_tests.holds_the_jobs(connection) if is_test_run() else is_store_database(connection)


app = App("memory://")  # which is never opened: the settings may not be ready yet
provide_store(app, _current_store)
before_each_listener(app, prepare_listener)


class _Atomic:
    """Finds the open transactions of Django's connections."""

    def current(self, *, must_wait: bool) -> OpenTransaction:
        found = tuple(filter(has_transaction, connections.all(initialized_only=True)))
        if not found:
            return OpenTransaction()
        if len(found) == 1 and _holds_the_jobs(found[0]) and not must_wait:
            return OpenTransaction(tx=found[0])
        return OpenTransaction(on_commit=found[0], others=found[1:])  # the job's rows may be in any of them

    async def run_in_its_thread(self, write: Callable[[], T]) -> T:
        return await sync_to_async(write)()


provide_transactions(app, _Atomic())


@contextmanager
def fresh_connections() -> Iterator[None]:
    """Treats connections as a request does, except under `isolate`, where closing would end a test's transaction."""
    if has_substitute_store(app):
        yield
        return
    reset_queries()
    close_old_connections()
    check_at_next_query()  # for a connection that CONN_MAX_AGE has kept
    try:
        yield
    finally:
        close_old_connections()


@app.middleware
def _fresh_connections(job: RunningJob) -> Iterator[None]:
    with nullcontext() if has_async_handler(job) else fresh_connections():
        yield


@app.middleware
async def _own_thread_for_queries(job: RunningJob) -> AsyncIterator[None]:
    """Gives a job's async code a thread for its queries. Jobs that shared one could never close its connection."""
    if has_substitute_store(app):
        yield
        return
    async with ThreadSensitiveContext() as own:
        try:
            yield
        finally:
            if own in SyncToAsync.context_to_thread_executor:  # the thread starts at its first use
                await sync_to_async(connections.close_all)()
