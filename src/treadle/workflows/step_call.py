"""One call of `step`: its stored result, or else the storing of what its function returns."""

from collections.abc import Callable
from typing import Any

from treadle.jobs.unstored import UnstoredResult, why_unstored
from treadle.model.errors import InvalidArguments
from treadle.stores.types import Put
from treadle.tasks.functions import return_type
from treadle.workflows.step_options import StepOptions
from treadle.workflows.steps import StepError, StepLog


class Step:
    """One call of `step`, in parts, so that the blocking and the async form can share them."""

    def __init__(self, log: StepLog, name: str, fn: Callable[..., Any], options: StepOptions) -> None:
        from treadle.tasks.values.plain import codec_for

        self._log = log
        self._name = name
        self.options = options
        self._codec = codec_for(return_type(fn), f"The result of step {name!r}")
        text = log.recall("step", name, in_tx=options.begins_in_tx)
        self.earlier_errors = log.errors_to_store(name.strip())  # for a step with `tx` to store with its result
        log.raise_if_failed(name)
        self._text = text if log.state_of(name) == "completed" else None
        self._returned: list[Any] = []  # holds the function's value, if that ran in this attempt

    @property
    def is_stored(self) -> bool:
        """Whether the step has its result, so that its function must not run."""
        return self._text is not None

    @property
    def value(self) -> Any:
        """The result, read back from its stored text so that the first run sees what a replay will.

        One that could not be stored is the function's own value in the attempt that ran it, and a stand-in on a replay.
        """
        if reason := why_unstored(self._text, f"Step {self._name!r}"):
            return self._returned[0] if self._returned else UnstoredResult(reason)
        return self._codec.decode(str(self._text))

    def __enter__(self) -> None:
        """Surrounds the call of the step's function. A generator would write to its exception, which may be frozen."""

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            self._log.note_error(self._name, error)

    def accept(self, value: Any) -> str:
        """Takes what the function returned, and gives the text to store."""
        try:
            self._text = self._codec.encode_result(value, self._log.attempt.context.max_payload)
        except InvalidArguments as error:
            raise StepError(str(error)) from None  # a retry would repeat the step's effects
        self._returned = [value]
        return self._text

    def store(self, value: Any) -> None:
        """Stores what the function returned, unless the attempt was asked to stop meanwhile."""
        if puts := self._result_puts(value):
            self._log.writer.put(puts)

    async def astore(self, value: Any) -> None:
        """The async form of `store`. If nothing is written it awaits nothing, so the handler can reach its `aundo`."""
        if puts := self._result_puts(value):
            await self._log.writer.aput(puts)

    def _result_puts(self, value: Any) -> list[Put]:
        text = self.accept(value)
        if self._log.is_only_stopping:  # the value may be partial, so it is not stored, but an `undo` may need it
            return []
        if not self._log.may_outlast_wait(self._name):
            self._log.check_going_on()
        return [self._log.record("step", self._name, text)]
