import asyncio
import json
import subprocess
import sys

import pytest
from opentelemetry import baggage, context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import NoOpTracerProvider, SpanKind, StatusCode

from treadle import App, Backoff, QueueFull, Retry, current_job
from treadle.contrib.otel import instrument


@pytest.fixture
def app():
    return App("memory://")


@pytest.fixture
def spans(app):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrument(app, provider)
    instrument(app, provider)
    return lambda kind="": [span for span in exporter.get_finished_spans() if span.name.startswith(kind)]


@pytest.fixture
def echo(app):
    @app.task
    async def echo(text: str) -> str:
        return text

    return echo


def test_a_trace_goes_through_each_attempt_to_the_jobs_that_it_enqueues(app, spans, echo):
    @app.task(backoff=Backoff.fixed(0), queue="mail")
    def flaky(secret: str) -> None:
        if current_job().attempt == 1:
            raise ConnectionError("refused")
        echo.enqueue(secret)

    job = flaky.using(meta={"tenant": "a"}).enqueue("hunter2")
    app.worker().drain(30)

    sent, sent_on = spans("send")
    failed, passed = spans("process mail")
    [child] = spans("process default")
    assert (sent.name, sent.kind, failed.kind) == ("send mail", SpanKind.PRODUCER, SpanKind.CONSUMER)
    parents = [each.parent.span_id for each in (failed, passed, sent_on, child)]
    assert parents == [each.context.span_id for each in (sent, sent, passed, sent_on)]
    assert {each.trace_id for each in app.jobs} == {f"{sent.context.trace_id:032x}"}
    assert job.info().meta.keys() == {"tenant", "traceparent"}
    assert (failed.status.status_code, failed.attributes["error.type"]) == (StatusCode.ERROR, "ConnectionError")
    assert ([event.name for event in failed.events], passed.status.is_ok) == (["exception"], True)
    assert sent.attributes["messaging.message.id"] == passed.attributes["messaging.message.id"] == job.id
    assert not any("hunter2" in span.to_json() for span in spans())


@pytest.mark.parametrize("way", ["bulk", "async", "by name", "topic", "graph"])
def test_every_way_to_enqueue_is_traced(app, spans, echo, way):
    topic = app.topic("news", str)
    topic.subscribe(echo)
    {
        "bulk": lambda: app.enqueue_many([echo.prepare("a"), echo.using(queue="other").prepare("b")]),
        "async": lambda: asyncio.run(echo.aenqueue("a")),
        "by name": lambda: app.enqueue("echo", {"text": "a"}),
        "topic": lambda: topic.publish("a"),
        "graph": lambda: echo.enqueue(echo.prepare("a").future_result),
    }[way]()
    app.worker().drain(30)
    [sent] = spans("send")
    count = sent.attributes.get("messaging.batch.message_count", 1)
    assert [span.parent.span_id for span in spans("process")] == [sent.context.span_id] * count


def test_waiting_is_no_error(app, spans, echo):
    snoozes = [Retry(0, spend=False)]

    @app.task
    def patient() -> list[str]:
        if snoozes:
            raise snoozes.pop()
        current_job().sleep("nap", 0.05)
        return current_job().gather("both", [echo.prepare("a"), echo.prepare("b")])

    with app.worker():
        assert patient.enqueue().result(30) == ["a", "b"]
    assert len(spans("process")) >= 5
    assert len({span.context.trace_id for span in spans()}) == 1
    assert all(span.status.is_ok and not span.events for span in spans())


def test_a_timeout_and_a_refused_enqueue_are_errors(app, spans):
    @app.task(timeout=0.05, attempts=1)
    def slow() -> None:
        current_job().wait_for_stop(30)

    app.queue("default", max_size=1)
    slow.enqueue()
    with pytest.raises(QueueFull):
        slow.enqueue()
    app.worker().drain(30)
    assert [span.attributes.get("error.type", "").split(".")[-1] for span in spans()] == [
        "",
        "QueueFull",
        "TimeoutError",
    ]


def test_a_batch_links_to_the_enqueue_of_each_job(app, spans):
    @app.batch(2, wait=30)
    def index(ids: list[int]) -> None: ...

    index.enqueue(1)
    index.enqueue(2)
    app.worker().drain(30)
    [batch] = spans("process")
    assert [link.context.span_id for link in batch.links] == [span.context.span_id for span in spans("send")]


def test_what_the_caller_gave_is_kept(spans, echo):
    given = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    info = echo.using(meta=given).enqueue("a").info()
    assert (info.meta, info.trace_id) == (given, "a" * 32)
    assert echo.using(trace_id="mine").enqueue("a").info().trace_id == "mine"


def test_with_no_sdk_a_job_carries_nothing(app, echo):
    instrument(app, NoOpTracerProvider())
    info = echo.enqueue("a").info()
    assert (info.meta, info.trace_id) == ({}, None)


TRACED = """
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from treadle import App
from treadle.contrib.otel import instrument

exporter = ConsoleSpanExporter(out=open("spans", "a"), formatter=lambda span: span.to_json(None) + "\\n")
provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=600_000))
app = App("sqlite:///jobs.db")
instrument(app, provider)

@app.task
def hello() -> None: ...
"""


def test_a_trace_crosses_processes_and_is_flushed_as_a_worker_exits(tmp_path):
    (tmp_path / "jobs.py").write_text(TRACED)
    for command in ["enqueue", "hello"], ["worker", "--until-empty"]:
        subprocess.run([sys.executable, "-m", "treadle", "--app", "jobs", *command], cwd=tmp_path, check=True)
    sent, processed = map(json.loads, (tmp_path / "spans").read_text().splitlines())
    assert (processed["name"], processed["parent_id"]) == ("process default", sent["context"]["span_id"])


def enqueue_with_baggage(task, *args, **entries):
    current = None
    for name, value in entries.items():
        current = baggage.set_baggage(name, value, current)
    token = context.attach(current)
    try:
        return task.enqueue(*args)
    finally:
        context.detach(token)


def test_baggage_reaches_the_handler_its_children_and_its_on_failure(app):
    instrument(app, NoOpTracerProvider())
    seen = {}

    @app.task
    async def note(name: str) -> None:
        seen[name] = dict(baggage.get_all())

    @app.task
    def alert(job_id: str) -> None:
        seen["on_failure"] = dict(baggage.get_all())

    @app.task(attempts=1, on_failure=alert)
    def parent() -> None:
        seen["parent"] = dict(baggage.get_all())
        note.enqueue("child")
        raise ValueError

    enqueue_with_baggage(parent, request_id="r,1=é")
    enqueue_with_baggage(note, "huge", **{f"k{n}": "x" * 5000 for n in range(5)})
    note.enqueue("other")
    app.worker().drain(30)
    given = {"request_id": "r,1=é"}
    assert seen == {"parent": given, "child": given, "on_failure": given, "huge": {}, "other": {}}


def test_a_batch_gets_only_the_baggage_that_its_jobs_share(app, spans):
    seen = []

    @app.batch(2, wait=5)
    def both(items: list[int]) -> None:
        seen.append(dict(baggage.get_all()))

    for number in range(2):
        enqueue_with_baggage(both, number, tenant="acme", request_id=str(number))
    app.worker().drain(30)
    assert seen == [{"tenant": "acme"}]
