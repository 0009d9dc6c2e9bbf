"""A step's own attempts. Each try is counted in the store before it begins, so that one which crashes counts too."""

import asyncio

from treadle.jobs.outcomes import Fail, Retry
from treadle.jobs.spec import read_spec
from treadle.model.call_threads import in_thread
from treadle.model.errors import TreadleError
from treadle.model.exception_trees import leaves
from treadle.stores.types import Micros
from treadle.workflows.step_options import StepOptions
from treadle.workflows.steps import ENCLOSING, StepLog


class StepInterrupted(TreadleError):
    """The last of a step's own attempts never ended, as when its worker died."""


class StepAttempts:
    """Surrounds one try of a step, with the storing of its result. It suspends the job for a backoff."""

    def __init__(self, log: StepLog, name: str, options: StepOptions) -> None:
        self._log = log
        self._name = name.strip()
        self._spec = read_spec(log.attempt.claim.spec)
        self._has_own = options.attempts is not None or options.backoff is not None
        self._attempts = options.attempts or self._spec.attempts
        self._backoff = options.backoff or self._spec.backoff
        self._pauses: tuple[tuple[str, Micros], ...] = ()
        if self._has_own and self._attempts > 1:
            log.check_can_wait("A step's own attempt")

    def __enter__(self) -> None:
        if self._has_own and (delay := self._count_try()) is not None:
            self._log.suspend("scheduled", delay)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._has_own and error is not None and (delay := self._after_error(error)) is not None:
            self._log.suspend("scheduled", delay, self._pauses)

    async def __aenter__(self) -> None:
        self._log.running.add(self._name)
        try:
            if self._has_own and (delay := await in_thread(self._count_try)) is not None:
                await self._suspend_last(delay)
        except BaseException:
            self._log.running.discard(self._name)
            self._log.release(self._name)
            raise
        self._token = ENCLOSING.set((*ENCLOSING.get(), (id(self._log), self._name)))

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        ENCLOSING.reset(self._token)
        try:
            if self._has_own and error is not None and (delay := await in_thread(self._after_error, error)) is not None:
                await self._suspend_last(delay)
        finally:
            self._log.running.discard(self._name)

    async def _suspend_last(self, delay: Micros) -> None:
        """Suspends the job once its other async steps have ended, since none can begin afterwards."""
        self._log.running.discard(self._name)
        now = self._log.attempt.context.local_now
        due_at = now() + delay
        while not self._log.enclosing:
            await asyncio.sleep(0.01)
            if not self._log.running:
                break
        self._log.suspend("scheduled", max(due_at - now(), 0), self._pauses)

    def _count_try(self) -> Micros | None:
        """Stores that a try begins, or else returns what is left of the backoff. Raises if no try is left."""
        log, workflow = self._log, self._spec.workflow
        step = log.begun(self._name)
        if step.retried != workflow.retried:  # a person has retried the job, which renews the step's attempts
            step = step._replace(tries=0, due_at=None)
        if step.due_at and step.wakes == workflow.wakes and (left := step.due_at - log.attempt.context.store.now()) > 0:
            return left
        if step.tries >= self._attempts:
            error = StepInterrupted(f"Step {self._name!r} has used its {self._attempts} attempts with no result.")
            log.note_error(self._name, error)
            self._give_up()
            raise error
        log.amend(self._name, state="running", tries=step.tries + 1, retried=workflow.retried, due_at=None)
        log.writer.put([log.record("step", self._name, step.text, state="running")])
        return None

    def _after_error(self, error: BaseException) -> Micros | None:
        """Stores how a try ended. Returns the backoff, or None if the error is for the handler."""
        log = self._log
        failed = log.failed.get(self._name)
        if not failed or failed.error is not error or not isinstance(error, Exception) or log.attempt.is_stopping:
            return None
        tries = log.begun(self._name).tries
        delay = self._backoff.after(tries)
        if isinstance(error, Retry):
            delay = delay if error.delay is None else error.delay
            tries -= not error.spend and self._attempts > 1
            self._pauses = ((error.pause, delay),) if error.pause else ()
        if tries >= self._attempts or not self._is_retried(error):
            self._give_up()
            return None
        del log.failed[self._name]  # the handler never sees this error
        due_at = log.attempt.context.store.now() + delay
        log.amend(self._name, tries=tries, due_at=due_at, wakes=self._spec.workflow.wakes)
        log.writer.put([log.record("step", self._name, failed.text, state="waiting")])
        return delay

    def _is_retried(self, error: Exception) -> bool:
        errors, retries = leaves(error, whole=(Fail, Retry)), self._log.attempt.definition.retries
        if any(isinstance(each, Fail) for each in errors):
            return False
        return retries(error) or all(isinstance(each, Retry) or retries(each) for each in errors)

    def _give_up(self) -> None:
        failed = self._log.failed[self._name]
        failed.is_final = True
        self._log.writer.put([self._log.record("step", self._name, failed.text, state="failed")])
