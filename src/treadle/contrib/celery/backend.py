"""Celery's result backend, on the records of Treadle's store."""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import count
from typing import Any, ParamSpec, TypeVar

from celery import Celery, current_app, states
from celery.backends.base import KeyValueStoreBackend
from celery.exceptions import TimeoutError as CeleryTimeoutError
from celery.result import GroupResult
from celery.utils.time import get_exponential_backoff_interval

from treadle import App, StoreUnavailable
from treadle.contrib.celery.chords import Chord
from treadle.contrib.celery.former_backend import FormerBackend
from treadle.contrib.celery.records import (
    CHORDS,
    RESULTS,
    Entry,
    due_records,
    look_up,
    name_for,
    time_after,
    update,
)
from treadle.contrib.celery.sent_jobs import job_of
from treadle.extensions import JobSleep, add_maintenance, check_can_wait
from treadle.stores import Change, Micros, Put

Meta = dict[str, Any]
P = ParamSpec("P")
T = TypeVar("T")

_SHORTEST_POLL = 0.005
_DEFAULT_INTERVAL = 0.5
_CHORDS_IN_A_STEP = 20


def store_results(celery_app: Celery, app: App) -> None:
    """Makes the Celery app keep its results in the Treadle app's store, whose workers delete those that expire."""
    # Before Celery 5.7, the public `backend_cls` takes only a name, which could not carry `app`.
    celery_app._get_backend = lambda: ResultBackend(celery_app, app)
    # Celery has no public way to drop a backend that it has already made.
    celery_app._backend_cache, celery_app._local = None, threading.local()
    add_maintenance(app, lambda: _maintain(celery_app, app))


def _maintain(celery_app: Celery, app: App) -> bool:
    """Deletes a page of expired results, and maintains a few chords. True if any record was due."""
    due = due_records(app)
    expired = [each for each in due if each.scope != CHORDS]
    if puts := [put for each in expired for put in (each.deletion, Put(each.scope, each.name, None))]:
        app.store.apply(Change(puts=puts))
    for chord in [each for each in due if each.scope == CHORDS][:_CHORDS_IN_A_STEP]:
        Chord(celery_app.backend, app, chord.name).maintain(chord)
    return bool(due)


class ResultBackend(KeyValueStoreBackend):
    """Keeps tasks' states, saved groups and chords in a Treadle app's store."""

    supports_autoexpire = True
    supports_failure_expires = True
    supports_native_join = True
    supports_result_compression = True

    def __init__(self, celery_app: Celery, app: App) -> None:
        super().__init__(celery_app, url="treadle://")
        self._treadle = app
        self._former = FormerBackend(celery_app, app)

    def __reduce__(self) -> tuple[Any, ...]:
        return _current_backend, ()

    def as_uri(self, include_password: bool = False) -> str:
        """Names the backend in logs."""
        return "treadle://"

    def exception_safe_to_retry(self, exc: Exception) -> bool:
        """Whether `result_backend_always_retry` applies to this error."""
        return isinstance(exc, StoreUnavailable)

    def get(self, key: bytes) -> str | bytes | None:
        """The value at one of Celery's keys."""
        return self.mget([key])[0]

    def mget(self, keys: Sequence[bytes]) -> list[str | bytes | None]:
        """The value at each of these keys."""
        return [entry.payload if entry else None for entry in look_up(self._treadle, RESULTS, keys)]

    def set(self, key: bytes, value: str | bytes) -> None:
        """Stores a value until `result_expires` has passed."""
        update(self._treadle, RESULTS, name_for(key), lambda _: Entry({}, value, self._expiry(states.SUCCESS)))

    def delete(self, key: bytes) -> None:
        """Deletes the value at a key."""
        update(self._treadle, RESULTS, name_for(key), lambda _: None)

    def store_result(
        self, task_id: str, result: Any, state: str, traceback: str | None = None, request: Any = None, **kwargs: Any
    ) -> Any:
        """Stores a task's state, unless a later one is there."""
        name = name_for(self.get_key_for_task(task_id))
        encoded = self.encode_result(result, state)
        payload = self.encode(self._get_result_meta(encoded, state, traceback, request) | {"task_id": task_id})
        retries = getattr(request, "retries", None)

        def change(old: Entry | None) -> Entry | None:
            stored = old.fields if old else {}
            if stored and not _replaces(state, retries, stored):
                return old
            fields = {"state": state, "retries": stored.get("retries", 0) if retries is None else retries}
            return Entry(fields, payload, self._expiry(state))

        if self._with_retries(update, self._treadle, RESULTS, name, change):
            self._former.copy(lambda former: former.store_result(task_id, result, state, traceback, request, **kwargs))
        return encoded

    def task_result_exists(self, task_id: str) -> bool:
        """Whether any state is stored for the task."""
        return bool(self._read([task_id], ask_former=True))

    def cleanup(self) -> None:
        """Deletes expired copies, for the task `celery.backend_cleanup`. Maintenance deletes the results themselves."""
        self._former.copy(lambda former: former.cleanup())

    def wait_for_pending(
        self, result: Any, callback: Callable[..., object] | None = None, propagate: bool = True, **options: Any
    ) -> Any:
        """Waits for an AsyncResult, and returns its value or raises its error."""
        [(_, meta)] = self.get_many([result.id], **options)
        if propagate and meta["status"] in states.PROPAGATE_STATES and (check_parents := options.get("on_interval")):
            check_parents()  # a parent that failed since the last poll has the error that caused this one
        result._maybe_set_cache(meta)
        return result.maybe_throw(propagate=propagate, callback=callback)

    def get_many(
        self,
        task_ids: Iterable[str],
        timeout: float | None = None,
        interval: float | None = _DEFAULT_INTERVAL,
        no_ack: bool = True,
        on_message: Callable[[Meta], object] | None = None,
        on_interval: Callable[[], object] | None = None,
        max_iterations: int | None = None,
        READY_STATES: Collection[str] = states.READY_STATES,
    ) -> Iterator[tuple[str, Meta]]:
        """Yields each task's state once it is ready. Polls start quick, and slow down to `interval`.

        The end of the last task's job brings the next poll forward, if this process sent that task.
        """
        self._ensure_not_eager()
        interval = max(_DEFAULT_INTERVAL if interval is None else interval, _SHORTEST_POLL)
        waiting = dict.fromkeys(task_ids, "")  # each with the last state that `on_message` was given
        started = interval_ends = time.monotonic()
        intervals = 0
        with JobSleep(self._treadle.store) as sleeper:
            while waiting:
                polled_at = time.monotonic()
                is_new_interval = polled_at >= interval_ends
                for id, meta in self._with_retries(self._read, list(waiting), ask_former=is_new_interval).items():
                    if on_message and waiting[id] != repr(meta):
                        waiting[id] = repr(meta)
                        on_message(meta)
                    if meta["status"] in READY_STATES:
                        del waiting[id]
                        yield id, meta
                intervals += is_new_interval
                if not waiting or intervals == max_iterations:
                    return
                is_late = timeout is not None and polled_at - started >= timeout
                if on_interval and (is_new_interval or is_late):
                    on_interval()
                if is_late:
                    raise CeleryTimeoutError("The operation timed out.")
                now = time.monotonic()
                if is_new_interval:
                    check_can_wait(self._treadle, f"Task {next(iter(waiting))}")
                    interval_ends = now + interval
                pause = _poll_pause(now - started, interval)
                job = job_of(next(reversed(waiting))) if pause > _SHORTEST_POLL else None  # quick polls need no help
                sleeper.sleep(pause if timeout is None else max(min(pause, started + timeout - now), 0), job)

    def apply_chord(self, header_result_args: tuple[str, Any], body: Any, **options: Any) -> None:
        """Opens a chord, before its header is sent."""
        group_id, results = header_result_args
        # A header that is a generator is not a plain list, and must not be used up here.
        is_nested = type(results) in (list, tuple) and any(isinstance(each, GroupResult) for each in results)
        self._chord(group_id).begin(self.app.GroupResult(group_id, results) if is_nested else None)

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        """Stores the number of tasks in a chord's header."""
        self._chord(group_id).set_size(chord_size)

    def add_to_chord(self, chord_id: str, result: Any) -> None:
        """Makes a chord wait for one more task."""
        self._chord(chord_id).add(result.id)

    def on_chord_part_return(self, request: Any, state: str, result: Any, **options: Any) -> None:
        """Stores the result of one task of a chord's header, and sends the body after the last."""
        if request.group and request.id:
            self._chord(request.group).return_part(request, state, result)

    def _fail_chain(self, chain: Any, *args: Any, **kwargs: Any) -> None:
        """Also fails the tasks of a group that ends the chain, which Celery would leave pending."""
        super()._fail_chain(chain, *args, **kwargs)
        for step in chain or ():
            if step.get("subtask_type") == "group" and not step["options"].get("chord"):
                self._fail_chain(list(step["kwargs"]["tasks"]), *args, **kwargs)

    def _add_global_keyprefix(self) -> None:
        """Adds none, so that results outlive the old backend's options. The store's namespace keeps projects apart."""

    def _with_retries(self, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Repeats a call in an outage, as `result_backend_always_retry` asks. Celery's own helper came only in 5.7."""
        retries = count(1)
        while True:
            try:
                return call(*args, **kwargs)
            except StoreUnavailable as error:
                if not self.always_retry or (retry := next(retries)) > self.max_retries:
                    raise
                self._treadle.logger.warning("Celery's result backend is waiting for the store: %s", error)
            least, most = self.base_sleep_between_retries_ms, self.max_sleep_between_retries_ms
            time.sleep(get_exponential_backoff_interval(least, retry, most, full_jitter=True) / 1000)

    def _chord(self, group_id: str) -> Chord:
        return Chord(self, self._treadle, name_for(group_id))

    def _expiry(self, state: str) -> Micros | None:
        failure_expires = self.app.conf.get("result_failure_expires")
        is_failure = state == states.FAILURE and failure_expires is not None
        seconds = self.prepare_expires(failure_expires) if is_failure else self.expires
        return time_after(self._treadle, float(seconds)) if seconds else None

    def _read(self, task_ids: list[str], *, ask_former: bool) -> dict[str, Meta]:
        """The states of those tasks that have one."""
        payloads = self.mget([self.get_key_for_task(id) for id in task_ids])
        found = {id: self.decode_result(payload) for id, payload in zip(task_ids, payloads, strict=True) if payload}
        if ask_former:
            found |= {id: meta for id in task_ids if id not in found and (meta := self._former.task_meta(id))}
        return found

    def _get_task_meta_for(self, task_id: str) -> Meta:
        return self._read([task_id], ask_former=True).get(task_id) or {"status": states.PENDING, "result": None}

    def _forget(self, task_id: str) -> None:
        super()._forget(task_id)
        self._former.delete(lambda former: former.forget(task_id))

    def _save_group(self, group_id: str, result: GroupResult) -> GroupResult:
        super()._save_group(group_id, result)
        self._former.copy(lambda former: former.save_group(group_id, result))
        return result

    def _restore_group(self, group_id: str) -> Meta | None:
        meta: Meta | None = super()._restore_group(group_id)
        return meta or self._former.group_meta(group_id)

    def _delete_group(self, group_id: str) -> None:
        super()._delete_group(group_id)
        self._former.delete(lambda former: former.delete_group(group_id))


def _poll_pause(waited: float, interval: float) -> float:
    return min(max(waited / 10, _SHORTEST_POLL), interval)


def _replaces(state: str, retries: int | None, stored: dict[str, Any]) -> bool:
    """Whether a state, from the try with this number, may replace the stored one.

    A success is final, as in Celery. A failure is not, since a person may retry its job.
    """
    if stored["state"] == states.SUCCESS or (stored["state"], state) == (states.FAILURE, states.REVOKED):
        return False
    # A task sends its retry before it stores RETRY, so the next try may have stored a state already.
    return state in states.READY_STATES or retries is None or retries >= stored["retries"]


def _current_backend() -> Any:
    return current_app.backend
