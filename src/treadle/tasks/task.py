"""Task, the handle on a declared function, and the options for its jobs."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from copy import copy
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, NoReturn, ParamSpec, Self, TypedDict, TypeVar, Unpack

from treadle.context import AppContext
from treadle.enqueue.call import Call, make_call
from treadle.enqueue.target import EnqueueTarget
from treadle.jobs.fetch import fetch
from treadle.jobs.history import TaskHistory, read_history
from treadle.jobs.job import Job
from treadle.jobs.query import Jobs
from treadle.jobs.running import RunningJob
from treadle.jobs.spec import OnFailure
from treadle.limits.dedupe import Debounce, Throttle, Unique
from treadle.model.asynchronous import async_version
from treadle.model.backoff import Backoff
from treadle.model.errors import InvalidOption, TreadleError
from treadle.model.names import check_name
from treadle.model.times import Duration
from treadle.tasks.definition import TaskDefinition
from treadle.tasks.handler import with_providers
from treadle.tasks.options import check_enqueue_options
from treadle.tasks.settings import FailureHandler, Settings, layered
from treadle.tasks.supply import Stubs

P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class JobOptions(TypedDict, total=False):
    """Options for jobs, which an app's defaults, a task, a schedule and one enqueue can each give."""

    queue: str  # "default"; a queue exists once it is named
    priority: int  # 0; lower runs first, equal runs in the order enqueued
    attempts: int  # 10 in all
    backoff: Backoff  # Backoff.exponential()
    timeout: Duration | None  # None; for one attempt
    expires: Duration | None  # None; a job not started this long after it was due is cancelled
    keep: Duration | None  # 24 h for a completed or cancelled job; None is for ever
    keep_failed: Duration | None  # None
    archive: bool  # False; True files the completed job under its UTC day and keeps it
    dedupe: Unique | Throttle | Debounce | None
    on_failure: "Task[[str], Any] | Call[Any] | None"  # enqueued when the job fails for good; a task gets its id


class AppDefaults(JobOptions, total=False):
    """What an app's defaults can give: the options for jobs, and `logs`."""

    logs: bool


class EnqueueOptions(JobOptions, total=False):
    """Options for one enqueue."""

    id: str  # while a job with this id is stored, enqueueing returns that job
    delay: Duration
    at: datetime  # a naive datetime is refused
    after: Sequence[Job[Any] | Call[Any]]
    tx: object  # an open transaction on the store's database: psycopg, asyncpg, SQLAlchemy, Django or sqlite3
    on_commit: object  # a SQLAlchemy session or Django connection, on any store: enqueue once it commits
    correlation_id: str  # this and trace_id pass to the jobs that this job enqueues
    trace_id: str
    meta: Mapping[str, str]


class Task(FailureHandler, Generic[P, R]):
    """A declared function, and the ways to make jobs of it.

    Arguments are validated against the signature at enqueue and again before the handler runs, and the result against
    the return annotation.
    """

    fn: Callable[P, Any]  # the plain function; it runs the provider of each Depends parameter that a call leaves out

    def __init__(self, definition: TaskDefinition, context: AppContext | None) -> None:
        fn = definition.fn
        self._fn = with_providers(fn, definition.signature.providers, self._stubs)
        self.__doc__, self.__module__ = fn.__doc__, getattr(fn, "__module__", __name__)
        # A `using` copy reads the definition and the context of its original, so registering that binds the copy too.
        self._original = self
        self._definition = definition
        self._context = context
        self._settings: Settings = {}
        self._target: EnqueueTarget | None = None
        self._wrapped_targets: dict[int, EnqueueTarget] | None = None  # by the number of positional arguments

    @property
    def name(self) -> str:
        """The name that its jobs are stored under."""
        return self._original._definition.name

    @property
    def jobs(self) -> Jobs[R]:
        """A query over this task's jobs."""
        return Jobs(self._app_context(), None, definition_of(self).signature).filter(task=self.name)

    def using(self, **options: Unpack[EnqueueOptions]) -> Self:
        """The same task, with these options for the jobs that it makes."""
        other = copy(self)
        other._settings = layered(self._settings, check_enqueue_options(options, f"{self.name}.using()"))
        other._target = None
        definition_of(self).check_dedupe(other._settings)
        return other

    def prepare(self, /, *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        """Validates the arguments and returns a call to enqueue later. It stores nothing."""
        definition, target = self._original._definition, self._target
        if target is None or target.definition is not definition:
            target = self._target = EnqueueTarget(self._app_context(), definition.manifest, self._settings, definition)
            self._wrapped_targets = None
        signature = definition.signature
        if signature.is_wrapped:
            target = self._wrapped_target(definition, min(len(args), len(signature.names)))
        return make_call(target, signature.bind(args, kwargs), signature)

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Makes a job with these arguments, and returns once the store has it."""
        return self.prepare(*args, **kwargs).enqueue()

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """The async form of `enqueue`. Concurrent calls share one write."""
        return await self.prepare(*args, **kwargs).aenqueue()

    def job(self, id: str) -> Job[R]:
        """A typed handle on the job of this task that has this id."""
        return Job(self._app_context(), check_name(id, "A job's id"), definition_of(self))

    def fetch(self, limit: int = 1, *, lease: Duration = 60) -> list[RunningJob]:
        """Claims jobs with no worker. Each runs again unless it is completed, failed or extended within `lease`."""
        return fetch(self._app_context(), definition_of(self), limit, lease)

    afetch = async_version(fetch)

    def history(self, span: Duration = 86_400) -> TaskHistory:
        """What became of this task's jobs over the last `span`, up to 30 days. Pruning jobs does not change it."""
        return read_history(self._app_context(), self.name, span)

    ahistory = async_version(history)

    def _wrapped_target(self, definition: TaskDefinition, positional: int) -> EnqueueTarget:
        """The target for jobs that say how their enqueue was written, which a wrapper can tell."""
        targets = self._wrapped_targets = self._wrapped_targets or {}
        if positional not in targets:
            settings = layered(self._settings, Settings(positional=positional))
            targets[positional] = EnqueueTarget(self._app_context(), definition.manifest, settings, definition)
        return targets[positional]

    def _stubs(self) -> Stubs:
        return self._context.stubs if self._context else {}

    def _as_on_failure(self) -> OnFailure:
        settings = layered(self._settings, Settings(on_failure=None))
        target = EnqueueTarget(self._app_context(), definition_of(self).handler_manifest, settings, None)
        manifest = target.manifest
        if target.is_for_one_job or not manifest.takes_one_argument:
            raise InvalidOption(
                f"For on_failure, {self.name}() must need one argument, the failed job's id, "
                "and have no id, at, tx, on_commit or after. Otherwise pass a prepared call."
            )
        return {"recipe": manifest.without_schedules(), "parameter": manifest.parameters[0]}

    def _app_context(self) -> AppContext:
        if (context := self._original._context) is None:
            raise TreadleError(f"The task {self.name} belongs to no app yet. Call app.register({self.name}) first.")
        return context

    def __repr__(self) -> str:
        return f"<Task {self.name}>"

    if not TYPE_CHECKING:  # so that type checkers flag the call too, and see each subclass's type for `fn`

        def _refuse_change(self, fn: object = None) -> NoReturn:
            raise AttributeError(
                f"{self.name}.fn cannot be replaced, since jobs would not run the replacement. "
                f"In a test, use `with isolate(app) as sandbox: sandbox.stub({self.name}, fn)`."
            )

        fn = property(lambda self: self._fn, _refuse_change, _refuse_change)

        def __call__(self, *args: object, **kwargs: object) -> NoReturn:
            raise TypeError(
                f"{self.name} is a task. Call {self.name}.enqueue(…) to run it in the background, "
                f"or {self.name}.fn(…) to run it here."
            )


class SyncTask(Task[P, R]):
    """A task whose function blocks. A worker runs it in a thread."""

    fn: Callable[P, R]


class AsyncTask(Task[P, R]):
    """A task whose function is async. A worker runs it on its event loop."""

    fn: Callable[P, Coroutine[Any, Any, R]]


def new_task(definition: TaskDefinition, context: AppContext | None = None) -> Task[..., Any]:
    """A handle of the right kind on a definition."""
    return AsyncTask(definition, context) if definition.is_async else SyncTask(definition, context)


def definition_of(task: Task[..., Any]) -> TaskDefinition:
    """The definition behind a handle."""
    return task._original._definition


def settings_of(task: Task[..., Any]) -> Settings:
    """The options that `using` gave this handle."""
    return task._settings


def registered_in(task: Task[..., Any]) -> AppContext | None:
    """The context of the app that the task was last registered in, if any."""
    return task._original._context


def bind(task: Task[..., Any], definition: TaskDefinition, context: AppContext) -> Task[..., Any]:
    """Points a task and all its `using` copies at an app. Returns the original, which has no options of a `using`."""
    original = task._original
    original._definition, original._context = definition, context
    return original
