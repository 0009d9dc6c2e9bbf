"""Call: a job that is validated and not stored yet."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar, cast

from treadle.enqueue.batch import EnqueueBatch
from treadle.enqueue.prepared import PreparedCall
from treadle.enqueue.target import EnqueueTarget
from treadle.jobs.job import Job
from treadle.jobs.spec import OnFailure
from treadle.model.errors import InvalidOption
from treadle.tasks.manifest import TaskManifest
from treadle.tasks.settings import FailureHandler
from treadle.tasks.signature import Signature
from treadle.workflows.placeholder import Placeholder

R = TypeVar("R", covariant=True)


class Call(PreparedCall, FailureHandler, Generic[R]):
    """A task with validated arguments, ready to be enqueued.

    Each enqueue of it makes a job. Its dependants all wait for the first of those, and store that job if need be.
    """

    @property
    def future_result(self) -> R:
        """A placeholder for the result.

        Pass it as an argument, or in a list or dict that is one, and that job waits for this one. Any other use raises.
        """
        definition = self.target.definition
        return cast(R, Placeholder(self, definition.signature.returns if definition else Any))

    def enqueue(self) -> Job[R]:
        """Stores its job and those of the calls that it depends on, all or none."""
        [job] = EnqueueBatch(self.target.context, [self]).store()
        return job

    async def aenqueue(self) -> Job[R]:
        """The async form of `enqueue`."""
        [job] = await EnqueueBatch(self.target.context, [self]).astore()
        return job

    def _as_on_failure(self) -> OnFailure:
        manifest, args = reusable(self, "A call for on_failure")
        return {"recipe": manifest.using({"on_failure": None}).without_schedules(), "args": args}

    def __repr__(self) -> str:
        return f"<Call of {self.target.manifest.task}>"


def make_call(target: EnqueueTarget, values: Mapping[str, Any], signature: Signature | None) -> Call[Any]:
    """Validates and encodes arguments. With no signature, for a task whose code is elsewhere, as JSON values."""
    if Placeholder.in_use and (call := _call_with_placeholders(target, values, signature.types if signature else {})):
        return call
    if signature:
        return Call(target, signature.arguments.encode(values, target.max_payload))
    from treadle.tasks.values.plain import plain_codec

    return Call(target, plain_codec(f"The arguments of {target.manifest.task}()").encode(values, target.max_payload))


def reusable(call: Call[Any], what: str) -> tuple[TaskManifest, str]:
    """The manifest and arguments from which any process can make jobs of the call later."""
    target = call.target
    if call.dependencies or target.is_for_one_job:
        raise InvalidOption(f"{what} makes its jobs later, so it cannot have an id, at, tx, on_commit or dependency.")
    return target.manifest, call.encoded_args


def _call_with_placeholders(
    target: EnqueueTarget, values: Mapping[str, Any], hints: Mapping[str, Any]
) -> Call[Any] | None:
    """None if there is no placeholder among the values."""
    from treadle.workflows.placeholder_encoder import PlaceholderEncoder, has_placeholders

    if not has_placeholders(values, target.context.max_payload):
        return None
    encoder = PlaceholderEncoder(target.manifest.task, target.context.max_payload)
    args = encoder.encode(values, hints)
    target.check_dependant(args, encoder.tag)
    return Call(target, args, tuple(encoder.dependencies), encoder.tag)
