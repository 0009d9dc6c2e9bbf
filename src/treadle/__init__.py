"""A typed, durable job queue."""

from treadle.app import App
from treadle.enqueue.call import Call
from treadle.enqueue.middleware import OutgoingJob
from treadle.enqueue.topics import Topic
from treadle.events import EventKind
from treadle.jobs.history import TaskHistory
from treadle.jobs.info import JobFailed, JobInfo
from treadle.jobs.job import Job
from treadle.jobs.log_records import LogLine
from treadle.jobs.outcomes import ErrorInfo, Fail, Retry
from treadle.jobs.query import Jobs
from treadle.jobs.queue import Queue
from treadle.jobs.running import RunningJob, current_job
from treadle.jobs.stats import Activity, QueueInfo, Stats
from treadle.jobs.unstored import ResultNotStored
from treadle.jobs.workers import WorkerInfo
from treadle.limits.dedupe import Debounce, Throttle, Unique
from treadle.limits.keys import Meta, Per
from treadle.limits.limit import Limit
from treadle.limits.report import LimitInfo
from treadle.limits.rules import Concurrency, Fair, Ordered, Rate
from treadle.model.asynchronous import Stream
from treadle.model.backoff import Backoff
from treadle.model.errors import (
    InboxFull,
    IncompatibleStore,
    InvalidArguments,
    InvalidOption,
    JobCancelled,
    JobIdTaken,
    JobNotFound,
    LeaseLost,
    NoSubscribers,
    PayloadTooLarge,
    QueueFull,
    StoreSealed,
    StoreUnavailable,
    TreadleError,
    UnknownTask,
)
from treadle.model.times import Duration
from treadle.schedules.report import ScheduleInfo
from treadle.schedules.schedules import Schedules
from treadle.schedules.timing import Cron, Every, ScheduleOptions
from treadle.stores.protocol import Store
from treadle.stores.types import State
from treadle.tasks.providers import Depends
from treadle.tasks.registry import TaskDecorator, TaskOptions, task
from treadle.tasks.task import AsyncTask, EnqueueOptions, JobOptions, SyncTask, Task
from treadle.worker.worker import Worker
from treadle.workflows.graph import Graph
from treadle.workflows.output_records import Emitted
from treadle.workflows.signals import Signal
from treadle.workflows.step_attempts import StepInterrupted
from treadle.workflows.step_info import StepInfo
from treadle.workflows.steps import StepError, StepTimeout
from treadle.workflows.uncommitted_steps import StepNotCommitted

__all__ = [
    "Activity",
    "App",
    "AsyncTask",
    "Backoff",
    "Call",
    "Concurrency",
    "Cron",
    "Debounce",
    "Depends",
    "Duration",
    "Emitted",
    "EnqueueOptions",
    "ErrorInfo",
    "EventKind",
    "Every",
    "Fail",
    "Fair",
    "Graph",
    "InboxFull",
    "IncompatibleStore",
    "InvalidArguments",
    "InvalidOption",
    "Job",
    "JobCancelled",
    "JobFailed",
    "JobIdTaken",
    "JobInfo",
    "JobNotFound",
    "JobOptions",
    "Jobs",
    "LeaseLost",
    "Limit",
    "LimitInfo",
    "LogLine",
    "Meta",
    "NoSubscribers",
    "Ordered",
    "OutgoingJob",
    "PayloadTooLarge",
    "Per",
    "Queue",
    "QueueFull",
    "QueueInfo",
    "Rate",
    "ResultNotStored",
    "Retry",
    "RunningJob",
    "ScheduleInfo",
    "ScheduleOptions",
    "Schedules",
    "Signal",
    "State",
    "Stats",
    "StepError",
    "StepInfo",
    "StepInterrupted",
    "StepNotCommitted",
    "StepTimeout",
    "Store",
    "StoreSealed",
    "StoreUnavailable",
    "Stream",
    "SyncTask",
    "Task",
    "TaskDecorator",
    "TaskHistory",
    "TaskOptions",
    "Throttle",
    "Topic",
    "TreadleError",
    "Unique",
    "UnknownTask",
    "Worker",
    "WorkerInfo",
    "current_job",
    "task",
]
