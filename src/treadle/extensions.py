"""The seams for code that extends Treadle, such as a framework's integration, a tracer or a test kit.

`treadle.contrib` imports only this module, `treadle` and `treadle.stores`. An application should need none of it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import Any

from treadle.app import App, Lifespan, as_lifespan, context_of
from treadle.context import OpenTransaction, TransactionProvider
from treadle.enqueue.call import Call
from treadle.enqueue.transactions.drivers import TransactionAdapter
from treadle.enqueue.transactions.drivers import adapt as adapt_transaction
from treadle.jobs.attempt import StoredOutcome
from treadle.jobs.info import JobInfo, stored_job_of
from treadle.jobs.job_sleep import JobSleep
from treadle.jobs.observers import OBSERVERS, AttemptError, Observer, is_observed
from treadle.jobs.outcomes import ErrorInfo, Fail, Retry, StopReason, raised, read_errors
from treadle.jobs.running import RunningJob, attempt_of
from treadle.jobs.spec import read_spec
from treadle.jobs.unstored import UnstoredResult
from treadle.jobs.waiting import refuse_wait_in_transaction
from treadle.model.constants import LARGEST_META, LARGEST_PAYLOAD
from treadle.model.errors import suggest
from treadle.model.exception_trees import leaves
from treadle.model.names import check_count, new_id
from treadle.model.times import to_datetime
from treadle.model.worker_hooks import WorkerDefaults, WorkerHooks
from treadle.schedules.continued_run import continue_run
from treadle.stores.protocol import Store
from treadle.tasks.options import check_defaults, check_inherit, check_job_options
from treadle.tasks.task import Task, definition_of, new_task, registered_in
from treadle.worker.processes.cpus import usable_cpus
from treadle.worker.processes.interrupter import call_interruptibly, is_in_handler
from treadle.worker.running_loop import outside_the_loop
from treadle.workflows import interruptions
from treadle.workflows.interruptions import Interruption, InterruptionHandler, mark_as_seen

__all__ = [
    "LARGEST_META",
    "AttemptError",
    "Interruption",
    "JobSleep",
    "Observer",
    "OpenTransaction",
    "StoredOutcome",
    "TransactionAdapter",
    "TransactionProvider",
    "WorkerDefaults",
    "WorkerHooks",
    "adapt_transaction",
    "add_maintenance",
    "add_observer",
    "add_outermost_middleware",
    "add_worker_hooks",
    "after_outcome_is_stored",
    "as_lifespan",
    "batch_meta",
    "before_each_listener",
    "before_tasks_are_read",
    "call_interruptibly",
    "check_can_wait",
    "check_job_options",
    "count_as_retried",
    "deciding_error",
    "earlier_errors",
    "enqueue_as_continuation",
    "for_enqueue_only",
    "handler_of",
    "has_async_handler",
    "has_substitute_store",
    "has_timeout",
    "is_in_handler",
    "is_in_transaction",
    "is_observed",
    "is_registered",
    "joins_transaction",
    "leaves",
    "local_now",
    "mark_as_begun",
    "mark_as_seen",
    "new_id",
    "on_interruption",
    "outside_the_loop",
    "pass_arguments_as_stored",
    "prefer_isolation",
    "provide_defaults",
    "provide_lifespan",
    "provide_name",
    "provide_store",
    "provide_task_finder",
    "provide_transactions",
    "result_or_stand_in",
    "stop_reason",
    "stub_of",
    "suggest",
    "usable_cpus",
    "was_retried",
    "worker_of",
]


def provide_name(app: App, name: str) -> None:
    """Names the app, for a framework whose settings come late. Call it before the app's first use."""
    context_of(app).set_name(name)


def provide_defaults(app: App, defaults: Mapping[str, Any], inherit: Sequence[str], max_payload: int | None) -> None:
    """Sets these arguments of App, for a framework whose settings come late. Call it before the app's first use."""
    context, settings = context_of(app), check_defaults(defaults, "the app's defaults")
    if names := check_inherit(inherit, "the app's inherit"):
        settings["inherit"] = names
    if max_payload is not None:
        context.max_payload = check_count(max_payload, "max_payload", most=LARGEST_PAYLOAD)
    context.add_defaults(settings)


def provide_lifespan(app: App, lifespan: Lifespan) -> None:
    """Sets the app's lifespan, for a framework whose settings come late."""
    context_of(app).lifespan = partial(as_lifespan(lifespan), app)


def before_each_listener(app: App, prepare: Callable[[bool], None]) -> None:
    """Calls `prepare(False)` before each listener, and `prepare(True)` too before the body of an async one."""
    context_of(app).events.prepare = prepare


def provide_store(app: App, find_store: Callable[[], Store]) -> None:
    """Makes the app call `find_store` at each use, for a framework whose settings come late or change."""
    context_of(app).find_store = find_store


def provide_transactions(app: App, provider: TransactionProvider) -> None:
    """Makes enqueues, `send` and `complete` that name no transaction use the one that the provider finds."""
    context_of(app).transactions = provider


def joins_transaction(app: App) -> bool:
    """Whether an enqueue from the calling thread would be written in a framework's open transaction."""
    provider = context_of(app).transactions
    return provider is not None and provider.current(must_wait=False).tx is not None


def is_in_transaction(app: App) -> bool:
    """Whether a rollback of a framework's open transaction would drop an enqueue from the calling thread."""
    provider = context_of(app).transactions
    return provider is not None and provider.current(must_wait=False) != OpenTransaction()


def check_can_wait(app: App, what: str) -> None:
    """Raises TreadleError if the calling thread's transaction keeps workers from ending `what`, such as "Task 7"."""
    refuse_wait_in_transaction(context_of(app), what)


def before_tasks_are_read(app: App, hook: Callable[[], object]) -> None:
    """Has `hook` run once, before a worker, the command line, the dashboard or the test kit reads the app's tasks."""
    context_of(app).task_loaders.append(hook)


def mark_as_begun(job: RunningJob) -> None:
    """Stores that the handler begins its work, for `Interruption.has_begun`. Raises LeaseLost."""
    interruptions.mark_as_begun(attempt_of(job))


def provide_task_finder(app: App, find: Callable[[object], Task[..., Any] | None]) -> None:
    """Lets the test kit take a framework's own task. `find` gives the Task that runs it, or None for anything else."""
    context_of(app).task_finders.append(find)


def stub_of(app: App, task: str) -> Callable[..., Any] | None:
    """The function that the test kit has put in place of the function of a framework's task, if it has."""
    return context_of(app).framework_stubs.get(task)


def prefer_isolation(task: Task[..., Any]) -> None:
    """Isolates a registered task under `treadle worker`, and still lets an embedded worker run it, in a thread."""
    definition_of(task).isolated = True


def pass_arguments_as_stored(task: Task[..., Any]) -> None:
    """Gives a registered task's handler each job's JSON arguments by keyword. Only an enqueue then validates them."""
    definition = definition_of(task)
    definition.validates_at_start, definition.handler.is_plain = False, True


def after_outcome_is_stored(job: RunningJob, callback: Callable[[StoredOutcome], object]) -> None:
    """Has `callback` called in the listeners' thread once the store has taken this attempt's outcome, if it does."""
    attempt_of(job).on_stored = callback


def has_substitute_store(app: App) -> bool:
    """Whether the app has the test kit's store in place of its own, as under `isolate`."""
    return context_of(app).substitutions > 0


def add_outermost_middleware(app: App, around: Callable[[RunningJob], Iterator[None]]) -> None:
    """Adds sync middleware around all the sync middleware that the app has."""
    context_of(app).sync_middleware.insert(0, contextmanager(around))


def add_worker_hooks(app: App, hooks: WorkerHooks) -> None:
    """Has `treadle worker` call the hooks as its processes start and stop."""
    context_of(app).worker_hooks.append(hooks)


def add_maintenance(app: App, step: Callable[[], bool]) -> None:
    """Makes each worker call `step` when it prunes, about once a second, and again at once if it returns True.

    A step does a bounded amount of work, and may run in several workers at the same time.
    """
    context_of(app).maintenance_steps.append(step)


def count_as_retried(app: App, is_retry: Callable[[str], bool]) -> None:
    """Has the tasks' history count a completed job as a retry if `is_retry` is true of its result's JSON.

    This is for a framework whose retry is a new job. `is_retry` must be quick, and must not raise.
    """
    context_of(app).is_retry_result = is_retry


def add_observer(observer: Observer) -> None:
    """Shows the observer the jobs of every app in this process, whether the app is made before or after."""
    OBSERVERS.append(observer)


def local_now(app: App) -> datetime:
    """The time on this machine, or on the test kit's clock."""
    return to_datetime(context_of(app).local_now())


def is_registered(task: Task[..., Any]) -> bool:
    """Whether the task belongs to an app."""
    return registered_in(task) is not None


def handler_of(job: RunningJob) -> Callable[..., Any]:
    """The function that runs the job."""
    return attempt_of(job).definition.handler.fn


def has_async_handler(job: RunningJob) -> bool:
    """Whether the job's function is async."""
    return attempt_of(job).definition.is_async


def batch_meta(job: RunningJob) -> Mapping[str, Mapping[str, str]]:
    """The meta of each job in this call of a batch handler, by id. It is empty for any other handler."""
    return {claim.id: read_spec(claim.spec).meta for claim in attempt_of(job).batch}


def stop_reason(job: RunningJob) -> StopReason | None:
    """Why the handler is asked to stop, if it is."""
    attempt = attempt_of(job)
    return attempt.stop_reason or ("timeout" if attempt.is_stopping else None)


def earlier_errors(job: RunningJob) -> Sequence[ErrorInfo]:
    """The errors of the job's earlier attempts."""
    return read_errors(attempt_of(job).claim.errors)


def deciding_error(job: RunningJob, error: BaseException) -> BaseException:
    """The error that the job records if its handler raises this: the error itself, or the gravest in a group."""
    attempt = attempt_of(job)
    recorded = read_errors(raised(attempt.claim, 0, error, retry=attempt.definition.retries).errors)[-1:]
    names = [each.type for each in recorded]
    return next((each for each in leaves(error, whole=(Fail, Retry)) if type(each).__name__ in names), error)


def result_or_stand_in(info: JobInfo[Any]) -> Any:
    """The job's result. For one that could not be stored, an object that raises ResultNotStored when it is used."""
    return UnstoredResult(reason) if (reason := info.result_error) else info.result


def worker_of(job: RunningJob | JobInfo[Any]) -> str | None:
    """The id of the worker that made the job's latest claim, if that is still known."""
    token = attempt_of(job).claim.token if isinstance(job, RunningJob) else stored_job_of(job).token
    return token and token.rpartition(":")[0]


def for_enqueue_only(app: App, task: Task[..., Any]) -> Task[..., Any]:
    """A handle that enqueues jobs of a bare task in the app, whose workers do not take the task for their own."""
    context = context_of(app)
    return new_task(definition_of(task).for_app(task.name, context.defaults, context.max_payload), context)


def on_interruption(task: Task[[Interruption], Any]) -> Any:
    """An `on_failure` that enqueues `task`, in the job's queue, if the job ends in a way that its handler did not see.

    That is any cancel or failure, but for an error that the handler gave to `mark_as_seen` and then raised.
    """
    return InterruptionHandler(task)


def has_timeout(job: RunningJob) -> bool:
    """Whether the job was stored with a timeout."""
    return read_spec(attempt_of(job).claim.spec).timeout is not None


def enqueue_as_continuation(app: App, job: RunningJob, calls: Sequence[Call[Any]]) -> None:
    """Enqueues calls that carry on a job's work. If the job is a schedule's run, the first gives the run's outcome."""
    continue_run(context_of(app), attempt_of(job).claim, calls)


def was_retried(job: RunningJob | JobInfo[Any]) -> bool:
    """Whether the job had finished, and `retry` has started it afresh."""
    spec = attempt_of(job).claim.spec if isinstance(job, RunningJob) else stored_job_of(job).spec
    return read_spec(spec).workflow.retried > 0
