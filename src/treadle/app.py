"""The app: one store, the tasks that use it, and the way to all else."""

import inspect
import logging
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from types import EllipsisType, MappingProxyType, ModuleType
from typing import Any, TypeVar, Unpack, cast

from treadle.context import AppContext
from treadle.enqueue.batch import EnqueueBatch
from treadle.enqueue.by_name import prepare_by_name
from treadle.enqueue.call import Call
from treadle.enqueue.topics import Topic
from treadle.enqueue.transactions.reading import aread, read
from treadle.events import EventKind, Listener
from treadle.jobs.job import Job
from treadle.jobs.query import Jobs
from treadle.jobs.queue import Queue
from treadle.jobs.sharing import read_warnings, release
from treadle.jobs.space import read_space
from treadle.jobs.stats import (
    Activity,
    QueueInfo,
    Stats,
    read_activity,
    read_queues,
    read_stats,
    read_topics,
)
from treadle.jobs.waiters import release_subscription
from treadle.jobs.workers import WorkerInfo, read_workers
from treadle.limits.limit import Limit
from treadle.limits.report import LimitInfo, read_limits
from treadle.limits.rules import Concurrency, Fair, Ordered, Rate, check_limits, check_shared, name_limits
from treadle.model.asynchronous import async_version
from treadle.model.constants import LARGEST_PAYLOAD
from treadle.model.errors import InvalidOption
from treadle.model.logger import LOGGER
from treadle.model.names import check_count, check_name
from treadle.model.times import Duration, to_seconds
from treadle.schedules.schedules import Schedules
from treadle.stores.protocol import MigratingStore, Store
from treadle.stores.urls import default_store, resolve_store
from treadle.tasks.definition import Batching
from treadle.tasks.manifest import QueueRules
from treadle.tasks.options import check_defaults, check_enqueue_options, check_inherit
from treadle.tasks.registry import Registry, TaskDecorator, TaskOptions
from treadle.tasks.task import AppDefaults, EnqueueOptions, JobOptions, Task
from treadle.worker.settings import WorkerSettings
from treadle.worker.worker import Worker

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Lifespan = Callable[["App"], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]]

_NO_ARGS: Mapping[str, Any] = MappingProxyType({})


class App:
    """A store of jobs, and the tasks that use it.

    `store` is a URL, a psycopg pool, a redis-py client or a Store. The default is $TREADLE_URL, or else a SQLite file
    treadle.db beside the module that makes the app. Nothing connects before first use.

    An app with a `name` holds its tasks' names in the namespace, and another app that has one of them cannot start.

    `inherit` names the `meta` entries that pass from a job to those that it enqueues, publishes or gathers, and to its
    `on_failure`. A call's own entry wins. A batch handler passes on only the entries that all its jobs share.
    """

    def __init__(
        self,
        store: str | Store | Any | None = None,
        *,
        name: str | None = None,
        namespace: str = "treadle",
        defaults: AppDefaults | JobOptions | None = None,
        inherit: Sequence[str] = (),
        migrate: bool = True,
        max_payload: int = 8 * 2**20,
        lifespan: Lifespan | None = None,
        logger: logging.Logger | None = None,
    ) -> None:
        if store is None:
            caller = sys._getframe(1)
            store = default_store(caller.f_globals, caller.f_code.co_filename, namespace, migrate=migrate)
        self._context = AppContext(
            resolve_store(store, namespace, migrate=migrate),
            logger or LOGGER,
            check_defaults(defaults or {}, "App's defaults"),
            check_count(max_payload, "max_payload", most=LARGEST_PAYLOAD),
        )
        if name is not None:
            self._context.set_name(name)
        if names := check_inherit(inherit, "App's inherit"):
            self._context.defaults["inherit"] = names
        if lifespan is not None:
            self._context.lifespan = partial(as_lifespan(lifespan), self)
        self.namespace: str = getattr(self.store, "namespace", namespace)  # a Store object has its own
        self._registry = Registry(self._context)
        self.task = TaskDecorator(self._registry.register)
        self.tasks: Mapping[str, Task[..., Any]] = self._registry
        self.jobs: Jobs[Any] = Jobs(self._context)
        self.schedules = Schedules(self._context)

    @property
    def name(self) -> str | None:
        """The name that tells this app from others in its namespace."""
        return self._context.name

    @property
    def store(self) -> Store:
        """The store that holds this app's jobs."""
        return self._context.store

    @property
    def logger(self) -> logging.Logger:
        """The logger that Treadle writes to for this app."""
        return self._context.logger.target

    def register(self, *tasks: Task[..., Any] | ModuleType, prefix: str = "") -> None:
        """Binds tasks that were declared with the bare `@task`, or all those of a module."""
        for source in tasks:
            self._registry.register(source, prefix)

    def batch(
        self, size: int, *, wait: Duration = 0, **options: Unpack[TaskOptions]
    ) -> Callable[[Callable[[list[T]], Any]], Task[[T], Any]]:
        """Declares a task whose handler gets up to `size` jobs at once, waiting up to `wait` for more.

        Each job is one item of the handler's list. It returns None, or a result or an exception for each item.
        """
        batching = Batching(check_count(size, "A batch's size"), to_seconds(wait, "A batch's wait"))
        return cast(Any, TaskDecorator(self._registry.register, {"batching": batching})(**options))  # type: ignore[no-any-return]

    def topic(self, name: str, type: type[T]) -> Topic[T]:
        """A handle on the topic whose messages have this type."""
        return Topic(self._context, self._registry, name, type)

    def queue(
        self,
        name: str,
        *,
        max_size: int | EllipsisType | None = ...,
        limits: Sequence[Concurrency | Rate | Ordered | Fair] | EllipsisType = ...,
    ) -> Queue:
        """A handle on the queue. What is given here is declared for it, and what is left out stays as it is."""
        name = check_name(name, "A queue's name")
        context = self._context
        rules = before = context.queues.get(name, QueueRules())
        if max_size is not ...:
            rules = replace(rules, max_size=None if max_size is None else check_count(max_size, "max_size"))
        if limits is not ...:
            checked = check_limits(limits, "A queue's limits", of_queue=True)
            rules = replace(rules, limits=name_limits(checked, "queue", name))
            others = [limit for limit in context.all_limits() if not any(limit is old for old in before.limits)]
            check_shared([*others, *rules.limits])
        if rules is not before:
            context.queues[name] = rules
        return Queue(context, name)

    def limit(self, name: str) -> Limit:
        """A handle on the limit that was declared with this `name=`, in any process. Its methods check the name."""
        return Limit(self._context, check_name(name, "A limit's name"))

    def enqueue(self, task: str, args: Mapping[str, Any] = _NO_ARGS, **options: Unpack[EnqueueOptions]) -> Job[Any]:
        """Enqueues a task by name, with or without its code. A name unknown to this app and the store is refused."""
        return self.prepare(task, args, **options).enqueue()

    async def aenqueue(
        self, task: str, args: Mapping[str, Any] = _NO_ARGS, **options: Unpack[EnqueueOptions]
    ) -> Job[Any]:
        """The async form of `enqueue`."""
        settings = check_enqueue_options(options, "enqueue()")
        prepare = partial(prepare_by_name, self._context, task, args, settings)
        return await (await aread(self._context, settings.get("tx"), prepare)).aenqueue()

    def prepare(self, task: str, args: Mapping[str, Any] = _NO_ARGS, **options: Unpack[EnqueueOptions]) -> Call[Any]:
        """The call that `enqueue` would store, for `enqueue_many`."""
        settings = check_enqueue_options(options, "enqueue()")
        return read(self._context, settings.get("tx"), partial(prepare_by_name, self._context, task, args, settings))

    def enqueue_many(self, calls: Iterable[Call[T]], *, tx: object = None) -> list[Job[T]]:
        """Stores a job for each call, all or none, in one write."""
        return EnqueueBatch(self._context, calls, tx).store()

    async def aenqueue_many(self, calls: Iterable[Call[T]], *, tx: object = None) -> list[Job[T]]:
        """The async form of `enqueue_many`."""
        return await EnqueueBatch(self._context, calls, tx).astore()

    def job(self, id: str) -> Job[Any]:
        """A handle on the job that has this id."""
        return Job(self._context, check_name(id, "A job's id"))

    def stats(self) -> Stats:
        """Counts and totals over all queues."""
        return read_stats(self._context)

    def workers(self) -> list[WorkerInfo]:
        """Lists the workers whose leases have not run out."""
        return read_workers(self._context)

    def queues(self) -> list[QueueInfo]:
        """Lists the queues that have had a job, or are declared or paused."""
        return read_queues(self._context)

    def activity(self, span: Duration = 3600, step: Duration = 60, *, queue: str | None = None) -> list[Activity]:
        """What happened in each step of the last `span`, which is an hour at most. The last step is still open."""
        return read_activity(self._context, span, step, queue)

    def limits(self, most: int = 100) -> list[LimitInfo]:
        """Lists the limits that hold jobs back, are paused or are overridden, by key, the longest backlog first."""
        return read_limits(self._context, check_count(most, "most"))

    def topics(self) -> Mapping[str, Sequence[str]]:
        """The names of each topic's subscribers."""
        return read_topics(self._context)

    def warnings(self) -> list[str]:
        """A message, with the remedy, for a nearly full store and for each declaration that keeps changing back."""
        declarations = read_warnings(self.store)
        return [*filter(None, [read_space(self.store).warning]), *declarations]

    def release(self, *tasks: str) -> list[str]:
        """Frees task names, whichever app holds them, and returns those that were held.

        Their stored jobs pass to the next app that has the name. It refuses while a live worker runs one of them.
        """
        return release(self._context, tasks)

    def on(self, kind: EventKind, listener: Listener | None = None) -> Any:
        """Listens to what happens in this process. With no listener, it is a decorator."""
        return self._context.events.add(kind, listener, once=False)

    def once(self, kind: EventKind, listener: Listener | None = None) -> Any:
        """Like `on`, but the listener hears only the next such event."""
        return self._context.events.add(kind, listener, once=True)

    def off(self, kind: EventKind, listener: Listener) -> None:
        """Removes a listener."""
        self._context.events.remove(kind, listener)

    def middleware(self, around: F) -> F:
        """Adds a generator, sync or async, that takes the RunningJob and yields once, around each attempt.

        Async ones wrap sync ones, which run in the handler's own thread or task. In each kind, the first is outermost.
        """
        if inspect.isasyncgenfunction(around):
            self._context.async_middleware.append(asynccontextmanager(around))
        elif inspect.isgeneratorfunction(around):
            self._context.sync_middleware.append(contextmanager(around))
        else:
            raise InvalidOption("Middleware must be a generator function that takes the job and yields once.")
        return around

    def enqueue_middleware(self, around: F) -> F:
        """Adds a generator that takes a list of OutgoingJob and yields once, around each write of new jobs.

        It runs in the caller's own thread or task, for async enqueues too. The first added is outermost.
        """
        if not inspect.isgeneratorfunction(around):
            raise InvalidOption("Enqueue middleware must be a sync generator function that yields once.")
        self._context.enqueue_middleware.append(contextmanager(around))
        return around

    def worker(
        self,
        *,
        queues: Sequence[str] | None = None,
        tasks: Sequence[str] | None = None,
        concurrency: int = 10,
        lease: Duration = 15,
        poll: Duration = 1,
        grace: Duration = 25,
    ) -> Worker:
        """A worker in this process, for all queues and all of this app's tasks unless some are named."""
        self._context.load_tasks()
        return Worker(
            self._context, WorkerSettings.checked(self._context, queues, tasks, concurrency, lease, poll, grace)
        )

    def migrate(self, *, force: bool = False) -> None:
        """Creates or upgrades the store's tables now, even with migrate=False.

        It refuses while workers of a release that the upgrade would cut off are live, unless `force`.
        """
        if isinstance(store := self.store, MigratingStore):
            store.migrate(force=force)
        store.stats()  # a store with no tables to make must still be reachable and usable

    def close(self) -> None:
        """Closes the store's connections. Using the app again opens new ones."""
        release_subscription(self._context.store)
        self._context.store.close()

    astats = async_version(stats)
    aworkers = async_version(workers)
    amigrate = async_version(migrate, is_long=True)
    aqueues = async_version(queues)
    aactivity = async_version(activity)
    alimits = async_version(limits)
    atopics = async_version(topics)
    awarnings = async_version(warnings)
    arelease = async_version(release)
    aclose = async_version(close, is_long=True)

    def __repr__(self) -> str:
        return f"<App on {self.store.description}>"


def context_of(app: App) -> AppContext:
    """The context behind an app, for Treadle's own command line, test kit and extensions."""
    return app._context


def as_lifespan(fn: Any) -> Any:
    """The function that takes the app and returns a context manager, for any form of lifespan."""
    if not callable(fn):
        raise InvalidOption("The lifespan must be a function that takes the app and returns a context manager.")
    if inspect.isasyncgenfunction(fn):
        return asynccontextmanager(fn)
    return contextmanager(fn) if inspect.isgeneratorfunction(fn) else fn
