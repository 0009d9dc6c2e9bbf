"""Read by mypy and pyright, and never run. Each must flag the lines marked `# wrong`, and no others."""

from collections.abc import Coroutine, Iterator
from typing import Any, Literal, assert_type

from treadle import App, Backoff, Call, Cron, Depends, Every, Job, JobInfo, Rate, Signal, Unique, current_job, task

app = App("memory://")


@app.task
def repeat(text: str, times: int = 2) -> str:
    return text * times


@app.task
async def measure(text: str) -> int:
    return len(text)


@app.task(queue="slow", backoff=Backoff.fixed(5))
def split(text: str, *, on: str) -> list[str]:
    return text.split(on)


@task(attempts=3)
async def halve(number: int) -> float:
    return number / 2


def open_log() -> Iterator[list[str]]:
    yield []


@app.task
def note(text: str, *, log: list[str] = Depends(open_log)) -> int:
    return len(log)


@app.batch(10)
def note_all(texts: list[str], *, log: list[str] = Depends(open_log)) -> None: ...


def provided_parameters() -> None:
    assert_type(note.enqueue("a"), Job[int])
    assert_type(note.fn("a", log=[]), int)
    note_all.enqueue("a")
    note.enqueue()  # wrong


def results() -> None:
    assert_type(repeat.enqueue("a"), Job[str])
    assert_type(repeat.enqueue("a", times=3).result(), str)
    assert_type(measure.enqueue("a").result(), int)
    assert_type(split.enqueue("a b", on=" ").result(timeout=1), list[str])
    assert_type(halve.enqueue(1).result(), float)
    assert_type(measure.using(delay=5).enqueue("a").result(), int)
    assert_type(measure.prepare("a"), Call[int])
    assert_type(measure.prepare("a").enqueue().result(), int)
    assert_type(measure.job("id").info().result, int | None)
    assert_type(measure.jobs.filter(state="failed").take(1), list[JobInfo[int]])
    assert_type(app.enqueue_many([measure.prepare("a")]), list[Job[int]])
    assert_type(app.enqueue_many(repeat.prepare(text) for text in "ab"), list[Job[str]])


async def async_results() -> None:
    assert_type(await repeat.aenqueue("a"), Job[str])
    assert_type(await (await measure.aenqueue("a")).aresult(), int)
    assert_type(await (await repeat.prepare("a").aenqueue()).aresult(timeout=1), str)
    assert_type(await measure.job("id").ainfo(), JobInfo[int])
    assert_type(await app.aenqueue_many([measure.prepare("a")]), list[Job[int]])
    async for info in measure.job("id").watch():
        assert_type(info, JobInfo[int])


async def plain_functions() -> None:
    assert_type(repeat.fn("a"), str)
    assert_type(split.fn("a b", on=" "), list[str])
    assert_type(await measure.fn("a"), int)
    assert_type(await halve.fn(1), float)
    pending: Coroutine[Any, Any, int] = measure.fn("a")
    await pending


async def wrong_arguments() -> None:
    repeat.enqueue(1)  # wrong
    repeat.enqueue()  # wrong
    repeat.enqueue("a", tims=3)  # wrong
    split.enqueue("a b", " ")  # wrong
    halve.enqueue("1")  # wrong
    await measure.aenqueue(1)  # wrong
    measure.prepare(1)  # wrong
    measure.using(delay=5).enqueue(1)  # wrong
    repeat.fn(1)  # wrong
    await measure.fn(1)  # wrong


async def wrong_options() -> None:
    measure.using(dealy=5)  # wrong
    measure.using(priority="high")  # wrong
    app.task(attempts="3")  # wrong
    app.jobs.filter(state="done")  # wrong
    await measure.job("id").aresult(timeout="soon")  # wrong


def wrong_result() -> str:
    return measure.enqueue("a").result()  # wrong


names = app.topic("names", str)


@names.subscribe
def count(name: str) -> int:
    return len(name)


@names.subscribe(attempts=3, limits=[Rate(5, per="name")], dedupe=Unique())
async def shout(name: str) -> str:
    return name.upper()


def double(number: int) -> int:
    return number * 2


@app.batch(10, wait=1)
def save(numbers: list[int]) -> None: ...


async def topics_batches_and_schedules() -> None:
    assert_type(count.enqueue("a").result(), int)
    assert_type(shout.enqueue("a").result(), str)
    assert_type(await names.apublish("a", delay=1), list[Job[Any]])
    save.enqueue(1)
    await app.schedules.aadd("daily", count.prepare("a"), Cron("@daily", times=3))
    names.publish(1)  # wrong
    names.subscribe(double)  # wrong
    names.subscribe(attempts=3)(double)  # wrong
    save.enqueue([1])  # wrong
    Every(5, missed="all")  # wrong


@app.task
def total(numbers: list[int]) -> int:
    return sum(numbers)


def graphs() -> None:
    text, length = repeat.prepare("a"), measure.enqueue("a")
    assert_type(text.future_result, str)
    assert_type(length.future_result, int)
    assert_type(halve.enqueue(measure.prepare(text.future_result).future_result), Job[float])
    assert_type(total.enqueue([length.future_result, 1]), Job[int])
    measure.using(after=[text, length]).enqueue("a")
    halve.enqueue(text.future_result)  # wrong
    measure.prepare(length.future_result)  # wrong
    total.enqueue([text.future_result])  # wrong
    halve.enqueue(length)  # wrong
    measure.using(after=[length.id])  # wrong


def failure_handlers() -> None:
    app.task(on_failure=measure)
    app.task(on_failure=halve.prepare(1))
    halve.using(on_failure=count)
    halve.using(on_failure=None)
    App("memory://", defaults={"on_failure": measure})
    measure.using(on_failure=halve)  # wrong
    measure.using(on_failure=split)  # wrong
    measure.using(on_failure=print)  # wrong


async def fetch(url: str) -> bytes:
    return url.encode()


async def steps() -> None:
    job = current_job()
    assert_type(job.step("double", double, 1), int)
    assert_type(job.step("split", split.fn, "a b", on=" "), list[str])
    assert_type(await job.astep("fetch", fetch, "a"), bytes)
    assert_type(await job.astep("double", double, 1), int)
    assert_type(job.gather("measure", [measure.prepare("a")]), list[int])
    assert_type(await job.agather("repeat", map(repeat.prepare, "ab")), list[str])
    job.step("double", double, "1")  # wrong
    job.step("double", double)  # wrong
    await job.astep("fetch", fetch, 1)  # wrong
    job.gather("measure", [measure.enqueue("a")])  # wrong
    sum(job.gather("measure", [measure.prepare("a")], return_exceptions=True))  # wrong
    sum(await job.agather("measure", [measure.prepare("a")], return_exceptions=True))  # wrong
    job.sleep("rest", "1s")  # wrong


async def signals(handle: Job[int]) -> None:
    job = current_job()
    count = Signal("count", int)
    limit = Signal[int | None]("limit", int | None)
    verdict: Signal[Literal["yes", "no"]] = Signal("verdict", Literal["yes", "no"])
    assert_type(job.wait("count", count, timeout=60), int)
    assert_type(job.wait("names", Signal("names", list[str])), list[str])
    assert_type(job.wait("limit", limit), int | None)
    assert_type(await job.await_("verdict", verdict), Literal["yes", "no"])
    assert_type(handle.send(limit, None, id="a"), bool)
    assert_type(await handle.asend(verdict, "yes"), bool)
    handle.send(count, "1")  # wrong
    handle.send(limit, "1")  # wrong
    await handle.asend(verdict, "maybe")  # wrong
    job.wait("count", "count")  # wrong
