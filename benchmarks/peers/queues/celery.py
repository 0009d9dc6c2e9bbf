from collections.abc import Iterable

from celery import Celery

from ..tally import CONCURRENCY, URL, record
from . import Arguments

SETTINGS = "def handler, solo pool, late acks, prefetch 100, hiredis, one producer, no gossip, no results"

app = Celery(broker=URL)
app.conf.update(task_acks_late=True, task_ignore_result=True, worker_prefetch_multiplier=CONCURRENCY)
handle = app.task(name="handle")(record)


def connect() -> None:
    with app.producer_or_acquire() as producer:
        producer.connection.ensure_connection()


def enqueue_each(jobs: Iterable[Arguments]) -> None:
    with app.producer_or_acquire() as producer:
        for job in jobs:
            handle.apply_async(job, producer=producer)


enqueue_bulk = enqueue_each  # a group, too, sends its messages one by one


def work() -> None:
    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=warning"]
    app.worker_main(["worker", "--pool=solo", "--concurrency=1", *quiet])
