"""Celery's remote control, answered from the store."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from celery import Celery, states
from celery.app import control
from celery.utils.functional import maybe_list

from treadle import App, JobInfo, JobNotFound, State, TreadleError, WorkerInfo
from treadle.contrib.celery.beat import tick_task_name
from treadle.contrib.celery.messages import META, Message
from treadle.contrib.celery.revocations import UNSTARTED, add_revocations, keys_of, keys_of_message, messages_in
from treadle.extensions import worker_of

Replies = list[dict[str, Any]] | None  # one for each live worker, if the caller asked for replies

_UNSTARTED_STATES = states.PENDING, states.RECEIVED, states.RETRY, states.REJECTED


class Control(control.Control):
    """Revokes, purges and inspects. Each command holds for all workers, including those that start later."""

    def __init__(self, app: Celery, treadle_app: App, plan_pruning: Callable[[], object]) -> None:
        super().__init__(app)
        self._treadle_app = treadle_app
        self._plan_pruning = plan_pruning

    def revoke(
        self, task_id: Any, destination: Any = None, terminate: bool = False, *_: Any, **options: Any
    ) -> Replies:
        """Keeps the tasks from starting. With `terminate`, it cancels those that are running too."""
        ids = [str(each) for each in maybe_list(task_id)]
        running = self._revoke(keys_of(ids, {}), terminate)
        backend = self.app.backend
        for id in ids:
            state = backend.get_state(id)
            if id not in running and state in _UNSTARTED_STATES:
                backend.mark_as_revoked(id, "revoked")
            elif id in running and terminate and state not in states.READY_STATES:
                backend.mark_as_revoked(id, "terminated")
        return self._replies(f"tasks {ids} flagged as revoked", options)

    def revoke_by_stamped_headers(
        self, headers: Mapping[str, Any], destination: Any = None, terminate: bool = False, *_: Any, **options: Any
    ) -> Replies:
        """Revokes each task that has any of these stamps."""
        self._revoke(keys_of([], headers), terminate)
        done = "revoked" if terminate else "flagged as revoked, but not terminated"  # Celery's replies
        return self._replies(f"headers {headers} {done}", options)

    def purge(self, connection: object = None) -> int:
        """Cancels every Celery task that has yet to start, and returns how many there were."""
        return self._treadle_app.jobs.filter(state=UNSTARTED, meta=META).cancel()

    discard_all = purge

    def broadcast(
        self, command: str, arguments: Any = None, destination: Any = None, *_: Any, **__: Any
    ) -> list[dict[str, Any]] | None:
        """Answers for each live worker, as `ping` and `inspect` ask. It refuses a command that would change one."""
        if command in ("revoke", "revoke_by_stamped_headers"):
            getattr(self, command)(**arguments)
            return None
        workers = [each for each in self._treadle_app.workers() if not destination or _node(each) in destination]
        answers = self._answers(command, workers)
        return [{_node(worker): answer} for worker, answer in zip(workers, answers, strict=True)]

    def _replies(self, text: str, options: Mapping[str, Any]) -> Replies:
        return [{_node(each): {"ok": text}} for each in self._treadle_app.workers()] if options.get("reply") else None

    def _revoke(self, keys: set[str], terminate: bool) -> set[str]:
        """Returns the ids of the revoked tasks that were running. A job that starts later finds the records."""
        app, running = self._treadle_app, set()
        add_revocations(app, keys)
        self._plan_pruning()
        for job, message in messages_in(app, ["running"]):
            if keys & keys_of_message(message):
                running.add(message.id)
                if terminate:
                    with suppress(JobNotFound):
                        app.job(job.id).cancel()
        return running

    def _answers(self, command: str, workers: list[WorkerInfo]) -> Iterable[Any]:
        match command:
            case "ping":
                return [{"ok": "pong"} for _ in workers]
            case "registered":
                own = "celery.", tick_task_name(self.app)
                return [sorted(name for name in each.tasks if not name.startswith(own)) for each in workers]
            case "active_queues":
                every = [queue.name for queue in self._treadle_app.queues()]
                return [[{"name": name} for name in each.queues or every] for each in workers]
            case "active":
                return self._by_worker("running", workers)
            case "reserved":
                return [[] for _ in workers]  # a worker claims only what it starts
            case "scheduled":
                return self._by_worker("scheduled", workers)
        raise TreadleError(f"Treadle's workers do not answer Celery's {command!r}. Use the App or the treadle command.")

    def _by_worker(self, state: State, workers: list[WorkerInfo]) -> Iterable[list[dict[str, Any]]]:
        """Lists each worker's tasks. No worker holds a scheduled one, so the first worker stands for all."""
        found: dict[str | None, list[dict[str, Any]]] = {}
        for job, message in messages_in(self._treadle_app, [state]) if workers else ():
            request = self._described(job, message)
            if state == "running":
                found.setdefault(worker_of(job), []).append(request)
            else:
                entry = {"eta": job.run_at.isoformat(), "priority": message.priority, "request": request}
                found.setdefault(workers[0].id, []).append(entry)
        return [found.get(each.id, []) for each in workers]

    def _described(self, job: JobInfo[Any], message: Message) -> dict[str, Any]:
        received = message.received(self.app)
        args, kwargs, _ = received.payload
        return {
            "id": message.id,
            "name": job.task,
            "type": job.task,
            "args": args,
            "kwargs": kwargs,
            "time_start": job.started_at and job.started_at.timestamp(),
            "delivery_info": received.delivery_info,
        }


def _node(worker: WorkerInfo) -> str:
    return f"celery-{worker.pid}@{worker.host}"
