"""A typed, durable job queue."""

from treadle.app import App
from treadle.client.call import Call
from treadle.client.graph import Graph
from treadle.client.info import JobFailed, JobInfo
from treadle.client.job import Job
from treadle.client.jobs import Jobs
from treadle.client.options import EnqueueOptions, JobOptions
from treadle.client.overview import Activity, LimitInfo, QueueInfo
from treadle.client.queue import Queue
from treadle.client.registry import TaskDecorator, TaskOptions, task
from treadle.client.running import RunningJob, current_job
from treadle.client.schedules import ScheduleInfo, Schedules
from treadle.client.stats import Stats, WorkerInfo
from treadle.client.steps import StepError
from treadle.client.stream import Stream
from treadle.client.task import AsyncTask, SyncTask, Task
from treadle.client.topic import Topic
from treadle.client.when import Cron, Every, ScheduleOptions
from treadle.lifecycle.site import EventKind
from treadle.model.backoff import Backoff
from treadle.model.dedupe import Debounce, Throttle, Unique
from treadle.model.errors import (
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
    StoreUnavailable,
    TreadleError,
    UnknownTask,
)
from treadle.model.keys import Per
from treadle.model.limits import Concurrency, Ordered, Rate
from treadle.model.outcomes import ErrorInfo, Fail, Retry
from treadle.model.records import State
from treadle.model.times import Duration
from treadle.stores.protocol import Store
from treadle.worker.worker import Worker

__all__ = [
    "Activity",
    "App",
    "AsyncTask",
    "Backoff",
    "Call",
    "Concurrency",
    "Cron",
    "Debounce",
    "Duration",
    "EnqueueOptions",
    "ErrorInfo",
    "EventKind",
    "Every",
    "Fail",
    "Graph",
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
    "LimitInfo",
    "NoSubscribers",
    "Ordered",
    "PayloadTooLarge",
    "Per",
    "Queue",
    "QueueFull",
    "QueueInfo",
    "Rate",
    "Retry",
    "RunningJob",
    "ScheduleInfo",
    "ScheduleOptions",
    "Schedules",
    "State",
    "Stats",
    "StepError",
    "Store",
    "StoreUnavailable",
    "Stream",
    "SyncTask",
    "Task",
    "TaskDecorator",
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
