"""A worker inside the user's own process."""

import asyncio
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Self

from treadle.context import AppContext
from treadle.events import IN_LISTENER
from treadle.jobs.attempt import CURRENT
from treadle.model.asynchronous import async_version
from treadle.model.call_threads import in_own_thread
from treadle.model.errors import TreadleError
from treadle.model.times import Duration, to_seconds
from treadle.worker.embedded_runner import EmbeddedRunner
from treadle.worker.kept_loops import take_loop
from treadle.worker.left_out import leave_out_isolated, raise_if_stranded
from treadle.worker.loop import prepare_loop
from treadle.worker.run import StopCondition, WorkerRun
from treadle.worker.runner import Runner, open_runner
from treadle.worker.settings import WorkerSettings
from treadle.worker.signals import wait_with_signals
from treadle.worker.threads import run_in_thread

_START_POLL_SECONDS = 0.005


class _EmbeddedRun:
    """A `WorkerRun`, with the `Runner` that runs its handlers on some event loop."""

    def __init__(self, context: AppContext, settings: WorkerSettings, until: StopCondition, *, paused: bool) -> None:
        settings, self._left_out = leave_out_isolated(context, settings)
        self.run = WorkerRun(context, settings, until, paused=paused, left_out=self._left_out)
        self.over = threading.Event()
        self.runner: Runner | None = None
        self._context = context
        self._settings = settings

    async def serve(self) -> None:
        """Runs the worker with async handlers on the current loop."""
        try:
            async with open_runner(
                self._context, self.run.dispatcher, self._settings.concurrency, EmbeddedRunner
            ) as runner:
                self.runner = runner
                finished = asyncio.wrap_future(run_in_thread("treadle-run", partial(self._run_with, runner)))
                try:
                    await asyncio.shield(finished)
                except asyncio.CancelledError:
                    self.run.stop()
                    try:
                        await asyncio.shield(finished)
                    finally:
                        self.run.stop(0)  # if it was cancelled again, the grace ends now
                    raise
        finally:
            self.over.set()

    def serve_in_thread(self) -> Future[None]:
        """Runs the worker on one of Treadle's loops, where a handler that ignores its stop can go on afterwards."""
        served: Future[None] = Future()

        async def serve() -> None:
            try:
                try:
                    prepare_loop(self._settings.concurrency)
                    await self.serve()
                finally:
                    loop.release()  # first, so that the caller's next run finds it free
                served.set_result(None)
            except BaseException as error:
                served.set_exception(error)

        loop = take_loop()
        loop.start(serve())
        return served

    def raise_if_stranded(self) -> None:
        """Raises if isolated jobs are left that no worker will run, so that "empty" does not hide them."""
        raise_if_stranded(self._context, self._settings, self._left_out)

    def _run_with(self, runner: Runner) -> None:
        self.run.run(runner)
        if self.run.emptied:
            self.raise_if_stranded()

    @property
    def is_up_or_over(self) -> bool:
        """Whether the worker has started, or has ended without starting."""
        return self.run.started.is_set() or self.over.is_set()


class Worker:
    """Runs an app's jobs in this process. Make one with `App.worker`.

    `with` runs it in the background, and `async with` does so with async handlers on the caller's loop.
    It cannot kill a handler that ignores a stop, so it holds that job until the handler returns.
    It leaves isolated tasks to `treadle worker`.
    """

    def __init__(self, context: AppContext, settings: WorkerSettings) -> None:
        self._context = context
        self._settings = settings
        self._paused = False
        self._embedded: _EmbeddedRun | None = None
        self._lock = threading.Lock()

    def run(self, *, until_empty: bool = False, max_time: Duration | None = None) -> None:
        """Runs jobs, and blocks until the worker is stopped.

        In the main thread, Ctrl-C and SIGTERM stop it, and a second signal ends the grace.
        """
        self._block(_stop_condition(until_empty, max_time))

    async def arun(self, *, until_empty: bool = False, max_time: Duration | None = None) -> None:
        """Runs jobs as `run` does, with async handlers on the caller's loop. Cancelling it stops it gracefully."""
        await self._new_run(_stop_condition(until_empty, max_time)).serve()

    def run_once(self) -> int:
        """Runs one round of at most `concurrency` jobs, and returns how many."""
        return self._block(StopCondition(one_round=True)).dispatcher.status.claimed

    async def arun_once(self) -> int:
        """Runs one round as `run_once` does, with async handlers on the caller's loop."""
        embedded = self._new_run(StopCondition(one_round=True))
        await embedded.serve()
        return embedded.run.dispatcher.status.claimed

    def pause(self) -> None:
        """Stops this worker from claiming. Its running jobs go on."""
        self._paused = True
        if embedded := self._current():
            embedded.run.pause()

    def resume(self) -> None:
        """Lets a paused worker claim again."""
        self._paused = False
        if embedded := self._current():
            embedded.run.resume()

    def drain(self, timeout: Duration | None = None) -> None:
        """Waits until nothing is left to run, or raises TimeoutError. A worker that is not running runs meanwhile."""
        until = _stop_condition(True, timeout)
        embedded = self._current()
        if not (self._wait_until_empty(embedded, until.max_time) if embedded else self._block(until).emptied):
            self._raise_if_timed(until)

    async def adrain(self, timeout: Duration | None = None) -> None:
        """Waits as `drain` does, without blocking the caller's loop."""
        if self._current():
            return await in_own_thread(self.drain, timeout)
        embedded = self._new_run(until := _stop_condition(True, timeout))
        await embedded.serve()
        return None if embedded.run.emptied else self._raise_if_timed(until)

    def stop(self, grace: Duration | None = None) -> None:
        """Stops claiming, waits up to `grace` for running jobs, and hands the rest back."""
        seconds = None if grace is None else to_seconds(grace, "The grace")
        if embedded := self._current():
            embedded.run.stop(seconds)
            if not _is_part_of(embedded):
                embedded.over.wait()

    astop = async_version(stop, is_long=True)

    def __enter__(self) -> Self:
        embedded = self._new_run(StopCondition())
        self._served = embedded.serve_in_thread()
        while not embedded.run.started.wait(_START_POLL_SECONDS):
            if wait([self._served], timeout=0).done:
                self._served.result()
                break
        return self

    def __exit__(self, *exc: object) -> None:
        self.stop()
        self._served.result()

    async def __aenter__(self) -> Self:
        embedded = self._new_run(StopCondition())
        self._serving = asyncio.create_task(embedded.serve())
        try:
            while not embedded.is_up_or_over:
                await asyncio.sleep(_START_POLL_SECONDS)
        except asyncio.CancelledError:
            self._serving.cancel()
            raise
        if embedded.over.is_set():
            await self._serving
        return self

    async def __aexit__(self, *exc: object) -> None:
        if embedded := self._current():
            embedded.run.stop()
        await self._serving

    def _current(self) -> _EmbeddedRun | None:
        embedded = self._embedded
        return embedded if embedded and not embedded.over.is_set() else None

    def _new_run(self, until: StopCondition) -> _EmbeddedRun:
        with self._lock:
            if self._current():
                raise TreadleError("This worker is running already. Make another with app.worker().")
            self._embedded = _EmbeddedRun(self._context, self._settings, until, paused=self._paused)
            return self._embedded

    def _block(self, until: StopCondition) -> WorkerRun:
        embedded = self._new_run(until)
        wait_with_signals(
            embedded.serve_in_thread(), lambda count: embedded.run.stop() if count == 1 else embedded.run.abort()
        )
        return embedded.run

    def _wait_until_empty(self, embedded: _EmbeddedRun, limit: float | None) -> bool:
        began = time.perf_counter()
        embedded.run.dispatcher.nudge()
        while not embedded.run.is_empty(since=began):
            waited = time.perf_counter() - began
            if (limit is not None and waited >= limit) or embedded.over.wait(min(0.05, max(0.001, waited / 10))):
                return False
        if embedded.runner and self._context.events.listeners:
            embedded.runner.publisher.flush(limit)
        embedded.raise_if_stranded()
        return True

    @staticmethod
    def _raise_if_timed(until: StopCondition) -> None:
        if until.max_time is not None:
            raise TimeoutError(f"The worker still had jobs to run after {until.max_time:g} s.")


def _stop_condition(until_empty: bool, max_time: Duration | None) -> StopCondition:
    return StopCondition(until_empty, max_time=None if max_time is None else to_seconds(max_time, "The time limit"))


def _is_part_of(embedded: _EmbeddedRun) -> bool:
    """Whether the caller is something that the run waits for, and so must not wait for the run."""
    if CURRENT.get() or IN_LISTENER.get():
        return True
    with suppress(RuntimeError):
        return embedded.runner is not None and asyncio.get_running_loop() is embedded.runner.loop
    return False
