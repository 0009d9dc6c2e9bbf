"""OpenTelemetry traces, by the conventions for messaging."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from weakref import WeakValueDictionary

try:
    from opentelemetry import baggage, context, trace
    from opentelemetry.baggage.propagation import W3CBaggagePropagator
    from opentelemetry.context import Context
    from opentelemetry.trace import Link, Span, SpanContext, SpanKind, StatusCode, Tracer, TracerProvider
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError as missing:
    raise ImportError("Tracing needs OpenTelemetry: install treadle[otel].") from missing

from treadle import App, OutgoingJob, Retry, RunningJob
from treadle.extensions import LARGEST_META, add_outermost_middleware, batch_meta, leaves, stop_reason

_W3C = TraceContextTextMapPropagator()
_BAGGAGE = W3CBaggagePropagator()
_instrumented: WeakValueDictionary[int, App] = WeakValueDictionary()  # by id, since a subclass need not be hashable


def instrument(app: App, tracer_provider: TracerProvider | None = None) -> None:
    """Traces the app's enqueues and attempts. The provider is the global one by default. A repeat does nothing."""
    if id(app) not in _instrumented:
        _instrumented[id(app)] = app
        tracing = _Tracing(trace.get_tracer("treadle", tracer_provider=tracer_provider))
        app.enqueue_middleware(tracing.send)
        add_outermost_middleware(app, tracing.process)  # so that the app's own middleware is in the span


class _Tracing:
    """The two pieces of middleware that make the spans."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def send(self, jobs: list[OutgoingJob]) -> Iterator[None]:
        """One span for all the jobs. With a context each, a store could not write them as a set."""
        about = {
            "messaging.destination.name": _only({job.queue for job in jobs}),
            "messaging.treadle.task": _only({job.task for job in jobs}),
            **({"messaging.message.id": jobs[0].id} if len(jobs) == 1 else _counted(len(jobs))),
        }
        with self._span("send", SpanKind.PRODUCER, about) as span:
            _carry_context(jobs)
            _carry_baggage(jobs)
            try:
                yield
            except Exception as error:
                _record(span, error)
                raise

    def process(self, job: RunningJob) -> Iterator[None]:
        """One span for an attempt, linked to the span that sent each of its jobs."""
        about = {"messaging.destination.name": job.queue, "messaging.treadle.task": job.task}
        one = {
            "messaging.message.id": job.id,
            "messaging.message.conversation_id": job.correlation_id,
            "messaging.treadle.attempt": job.attempt,
        }
        batch = batch_meta(job)
        metas = batch or {job.id: job.meta}
        origins = {id: _origin(meta) for id, meta in metas.items()}
        links = [Link(origin, {"messaging.message.id": id}) for id, origin in origins.items() if origin.is_valid]
        attributes = {**about, **(_counted(len(batch)) if batch else one)}
        # From an empty context, or an untraced job would join whichever trace started the worker.
        parent = _W3C.extract(job.meta, _shared_baggage(metas.values()))
        with _attached(parent), self._span("process", SpanKind.CONSUMER, attributes, parent, links) as span:
            error = None
            try:
                yield
            except BaseException as caught:
                error = caught
                raise
            finally:
                if (failure := _failure(job, error)) is not None:
                    _record(span, failure)

    @contextmanager
    def _span(
        self,
        operation: str,
        kind: SpanKind,
        about: Mapping[str, str | int | None],
        parent: Context | None = None,
        links: list[Link] | None = None,
    ) -> Iterator[Span]:
        queue = about["messaging.destination.name"]
        attributes = {
            "messaging.system": "treadle",
            "messaging.operation.name": operation,
            "messaging.operation.type": operation,
            **{name: value for name, value in about.items() if value is not None},
        }
        name = f"{operation} {queue}" if queue else operation
        with self._tracer.start_as_current_span(
            name, parent, kind, attributes, links, record_exception=False, set_status_on_exception=False
        ) as span:
            yield span


def _carry_context(jobs: list[OutgoingJob]) -> None:
    """Writes the current context into each job's meta. A context or a trace_id that the caller gave is kept."""
    carrier: dict[str, str] = {}
    _W3C.inject(carrier)
    for _, alike in groupby(jobs, lambda job: job.meta.get("traceparent")):
        neighbours = list(alike)
        given = _origin(neighbours[0].meta)
        if not (origin := given if given.is_valid else _origin(carrier)).is_valid:
            continue  # no SDK is set up
        trace_id = trace.format_trace_id(origin.trace_id)
        for job in neighbours:
            job.meta.update({} if given.is_valid else carrier)
            job.trace_id = job.trace_id or trace_id


def _carry_baggage(jobs: list[OutgoingJob]) -> None:
    """Writes the current baggage into the meta of each job that has none. It needs no SDK."""
    carrier: dict[str, str] = {}
    _BAGGAGE.inject(carrier)
    # A client may have sent the baggage, and must not be able to make an enqueue fail.
    if 0 < len(carrier.get("baggage", "")) <= LARGEST_META // 2:
        for job in jobs:
            job.meta.setdefault("baggage", carrier["baggage"])


def _shared_baggage(metas: Iterable[Mapping[str, str]]) -> Context:
    """A context with only the baggage that all these jobs have, so that a batch passes on nothing of one member's."""
    first, *others = (baggage.get_all(_BAGGAGE.extract(meta, Context())) for meta in metas)
    shared = Context()
    for name, value in first.items():
        if all(each.get(name) == value for each in others):
            shared = baggage.set_baggage(name, value, shared)
    return shared


@contextmanager
def _attached(current: Context) -> Iterator[None]:
    token = context.attach(current)
    try:
        yield
    finally:
        context.detach(token)


def _origin(meta: Mapping[str, str]) -> SpanContext:
    return trace.get_current_span(_W3C.extract(meta, Context())).get_span_context()


def _failure(job: RunningJob, error: BaseException | None) -> BaseException | None:
    """Being cancelled and being handed back are no faults. A timeout is one, even if the handler returns."""
    if reason := stop_reason(job):
        return TimeoutError("The attempt ran past its timeout.") if reason == "timeout" else None
    errors = [] if error is None else leaves(error)
    return next((each for each in errors if not isinstance(each, Retry) or each.spend), None)


def _record(span: Span, error: BaseException) -> None:
    kind = type(error)
    span.set_attribute("error.type", f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins."))
    span.set_status(StatusCode.ERROR, kind.__name__)
    span.record_exception(error)


def _counted(count: int) -> dict[str, str | int | None]:
    return {"messaging.batch.message_count": count}


def _only(names: set[str]) -> str | None:
    return names.pop() if len(names) == 1 else None
