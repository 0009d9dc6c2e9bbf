"""The options of jobs and enqueues, as types for the checker and as checks for run time."""

from collections.abc import Mapping
from datetime import datetime
from typing import TypedDict

from treadle.model import options
from treadle.model.backoff import Backoff
from treadle.model.dedupe import Debounce, Throttle, Unique
from treadle.model.times import Duration


class JobOptions(TypedDict, total=False):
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


class EnqueueOptions(JobOptions, total=False):
    id: str  # while a job with this id is stored, enqueueing returns that job
    delay: Duration
    at: datetime  # a naive datetime is refused
    tx: object  # an open transaction on the store's database: psycopg, asyncpg, SQLAlchemy, Django or sqlite3
    on_commit: object  # a SQLAlchemy session or Django connection, on any store: enqueue once it commits
    correlation_id: str  # this and trace_id pass to the jobs that this job enqueues
    trace_id: str
    meta: Mapping[str, str]


JOB_CHECKS = options.JOB_CHECKS
ENQUEUE_CHECKS = JOB_CHECKS | options.ENQUEUE_CHECKS
