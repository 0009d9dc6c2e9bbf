"""What the parts of one app share."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from typing import Any, NamedTuple, Protocol, TypeVar

from treadle.enqueue.middleware import EnqueueMiddleware
from treadle.enqueue.stored_rules import StoredRules
from treadle.enqueue.transactions.drivers import TransactionAdapter, adapt
from treadle.events import EventKind, Events
from treadle.jobs.info import JobInfo
from treadle.limits.rules import LimitSetting
from treadle.model.batcher import RequestBatcher
from treadle.model.errors import InvalidOption, StoreSealed, StoreUnavailable, suggest
from treadle.model.logs import GuardedLogger
from treadle.model.names import check_name
from treadle.model.worker_hooks import WorkerHooks
from treadle.stores.protocol import Store
from treadle.stores.types import Enqueued, Micros, NewJob, StoredJob
from treadle.tasks.aliases import Aliases
from treadle.tasks.declarations import Declarations
from treadle.tasks.definition import TaskDefinition
from treadle.tasks.manifest import QueueRules, paths_of
from treadle.tasks.settings import Settings
from treadle.tasks.subscriptions import Subscription
from treadle.tasks.supply import Stubs
from treadle.workflows.shared_writes import SharedWrites

T = TypeVar("T")

# The test kit's `running_job` puts a function here, which gives an app a substitute before it can use its own store.
STORE_GUARDS: list[Callable[["AppContext"], None]] = []


class OpenTransaction(NamedTuple):
    """What an enqueue should take as its `tx` or its `on_commit`. One of them at least is None."""

    tx: object = None
    on_commit: object = None
    others: tuple[object, ...] = ()  # further connections whose commits an `on_commit` enqueue must wait for


class TransactionProvider(Protocol):
    """Finds a framework's open transaction, for writes that name none."""

    def current(self, *, must_wait: bool) -> OpenTransaction:
        """The transaction of the calling thread. With `must_wait`, it is given as `on_commit` and never as `tx`."""

    async def run_in_its_thread(self, write: Callable[[], T]) -> T:
        """Calls `write` in the thread that owns the calling task's transaction."""


class AppContext:
    """One app's store, declarations, middleware and listeners. Users hold an App, which is a handle on this."""

    def __init__(self, store: Store, logger: logging.Logger, defaults: Settings, max_payload: int) -> None:
        self.logger = GuardedLogger(logger)
        self.name: str | None = None
        self.defaults = defaults
        self.max_payload = max_payload
        self.events = Events(self.logger)
        self.definitions: dict[str, TaskDefinition] = {}
        self.aliases = Aliases()
        self.queues: dict[str, QueueRules] = {}
        self.stored_rules = StoredRules(self.queues, self.find_definition)
        self.subscriptions: dict[str, dict[str, Subscription]] = {}  # by topic and task
        self.sync_middleware: list[Callable[[Any], AbstractContextManager[Any]]] = []
        self.async_middleware: list[Callable[[Any], AbstractAsyncContextManager[Any]]] = []
        self.enqueue_middleware: list[EnqueueMiddleware] = []
        self.lifespan: Callable[[], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]] | None = None
        self.other_apps_seen: set[tuple[str, str]] = set()  # each task and named app whose job this unnamed one ran
        self.enqueues = RequestBatcher(self._enqueue_together)
        self.status_reads = RequestBatcher(self._read_together)
        self.record_reads = RequestBatcher(self._look_up_together)
        self.step_writes = SharedWrites(lambda: self.store)
        # `treadle.extensions` sets these, for frameworks and for the test kit.
        self.find_store: Callable[[], Store] = lambda: store
        self.transactions: TransactionProvider | None = None
        self.adapt_transaction: Callable[[object], TransactionAdapter] = adapt
        self.worker_hooks: list[WorkerHooks] = []
        self.maintenance_steps: list[Callable[[], bool]] = []
        self.is_retry_result: Callable[[str], bool] | None = None
        self.task_finders: list[Callable[[object], Any]] = []  # from a framework's task to its Task, or None
        self.stubs: Stubs = {}  # for providers
        self.framework_stubs: dict[str, Callable[..., Any]] = {}  # for a framework's tasks, by name
        self.substitutions = 0  # how many `substitute_store` blocks are open
        self.task_loaders: list[Callable[[], object]] = []  # those that have yet to run
        self._loading = threading.RLock()

    @property
    def store(self) -> Store:
        """The store that the app's jobs are in just now."""
        if STORE_GUARDS:
            STORE_GUARDS[0](self)
        return self.find_store()

    def set_name(self, name: str) -> None:
        """Names the app. Its tasks' jobs carry the name from here on."""
        self.name = self.defaults["app"] = check_name(name, "An app's name")
        self.add_defaults({})

    def add_defaults(self, defaults: Settings) -> None:
        """Adds to the app's defaults, for the tasks that it has already too."""
        self.defaults.update(defaults)
        for definition in self.definitions.values():
            definition.set_defaults(self.defaults, self.max_payload)

    def load_tasks(self) -> None:
        """Runs the hooks that declare a framework's tasks, once each. A hook that raises runs again the next time."""
        with self._loading:
            while self.task_loaders:
                load = self.task_loaders.pop(0)
                try:
                    load()
                except BaseException:
                    self.task_loaders.insert(0, load)
                    raise

    def find_definition(self, name: str) -> TaskDefinition | None:
        """The task that has this name or alias, if this app has it."""
        return self.definitions.get(self.aliases.current(name))

    def all_limits(self) -> list[LimitSetting]:
        """The limits of every task and queue."""
        owners: list[TaskDefinition | QueueRules] = [*self.definitions.values(), *self.queues.values()]
        return [limit for owner in owners for limit in owner.limits]

    def declarations(self, tasks: Iterable[str]) -> Declarations:
        """What a process that runs these tasks tells the store. It refuses a queue's `per` that fits no task."""
        for queue, rules in self.queues.items():
            parameters = {name for each in self.definitions.values() for name in each.signature.names}
            for path in paths_of(None, rules.limits):
                if (root := path.partition(".")[0]) not in parameters:
                    advice = suggest(root, parameters)
                    use = "has the cost" if any(each.get("cost") == path for each in rules.limits) else "is per"
                    raise InvalidOption(f"A limit of queue {queue!r} {use} {root!r}, which no task takes.{advice}")
        manifests = [self.definitions[task].manifest_under(self.queues.values()) for task in tasks]
        all_tasks = self.aliases.all_names(self.definitions)
        return Declarations(
            manifests, self.queues, self.subscriptions, all_tasks, self.name, self.logger, self.stored_rules.forget
        )

    def needs_loop(self, task: str) -> bool:
        """Whether the task's attempts start on the event loop, and not in a thread."""
        return self.definitions[task].is_async or bool(self.async_middleware)

    def local_now(self) -> Micros:
        """The time with no trip to the store, which dating an error is not worth."""
        return clock() if (clock := self.store.clock) else time.time_ns() // 1000

    def announce(self, kind: EventKind, ids: Sequence[str]) -> None:
        """Reads these jobs and tells this process's listeners about them, if it has any for the event."""
        if ids and kind in self.events.listeners:
            try:
                found = self.store.get(ids)
            except StoreUnavailable as error:
                self.report(error)  # the change itself has landed, so its caller must not see a failure
                return
            for id in ids:
                if id in found:
                    self.events.emit(kind, JobInfo(found[id], store=self.store))

    def report(self, error: BaseException) -> None:
        """Logs a fault of the store or of maintenance, and tells the listeners for "error"."""
        if isinstance(error, StoreUnavailable | StoreSealed):
            self.logger.warning("%s", error)
        else:
            self.logger.error("Treadle met a fault", exc_info=error)
        with suppress(KeyboardInterrupt, SystemExit):  # from a listener, on a supervisor's main thread
            self.events.emit("error", error)

    def _enqueue_together(self, batches: list[Sequence[NewJob]]) -> list[list[Enqueued]]:
        store, jobs = self.store, [job for batch in batches for job in batch]
        answers = iter(store.enqueue(self.stored_rules.apply(store, jobs)))
        return [[next(answers) for _ in batch] for batch in batches]

    def _look_up_together(self, keys: list[tuple[str, str]]) -> list[str | None]:
        distinct = list(set(keys))
        found = dict(zip(distinct, self.store.lookup(distinct), strict=True))
        return [found[key] for key in keys]

    def _read_together(self, ids: list[str]) -> list[StoredJob | None]:
        found = self.store.get(list(set(ids)), payloads=False)
        return [found.get(id) for id in ids]
