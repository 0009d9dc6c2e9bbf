"""The tasks of random workflows: a handler that follows a list of instructions, and logs what it does and sees.

Whether a step fails depends only on the log, so a crash at any point changes no workflow's end.
"""

import gc
import json
import time
from collections import defaultdict
from pathlib import Path

from treadle import App, Backoff, Fail, JobFailed, Signal, StepInterrupted, current_job

EARLY, LATE = Signal("early", str), Signal("late", str)
MOMENT, DAY = 0.05, 86_400
TASKS = ("flow", "async_flow", "part", "compensate")


class Log:
    """One workflow's file, which every process appends to."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def write(self, event: str, name: str = "", value: object = None) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps([event, name, value]) + "\n")

    def read(self, event: str) -> dict[str, list]:
        """The values of that event by name, with the names in the order that they first came."""
        found = defaultdict(list)
        for each, name, value in map(json.loads, self.path.read_text().split("\n")[:-1]):
            if each == event:
                found[name].append(value)
        return found


class Interpreter:
    """One run of a handler. It is a coroutine so that the blocking and the async handler can share it."""

    def __init__(self, app: App, log: Log, pause: float, *, is_async: bool) -> None:
        self.job, self.tasks, self.log, self.pause, self.is_async = current_job(), app.tasks, log, pause, is_async
        self.is_deployed, self.is_mended = bool(log.read("deployed")), bool(log.read("mended"))

    async def run(self, program: list[str]) -> list:
        if self.is_deployed:
            await self.step("added")
        answers = []
        for number, kind in enumerate(program):
            name = f"{kind} {number}"
            answers.append(await self.follow(kind, name))
            self.log.write("saw", name, answers[-1])
        return answers

    async def follow(self, kind: str, name: str) -> object:
        part, backoff = self.tasks["part"], Backoff.fixed(MOMENT)
        match kind:
            case "step":
                return await self.step(name)
            case "stumble":
                return await self.step(name, failures=1)
            case "own attempts":
                return await self.step(name, failures=2, attempts=100, backoff=backoff)
            case "caught" | "exhausted":
                options = {} if kind == "caught" else {"attempts": 2, "backoff": backoff}
                try:
                    return await self.step(name, None, **options)
                except (ConnectionError, StepInterrupted) as error:
                    await self.step(f"instead of {name}")
                    return repr(error) if isinstance(error, ConnectionError) else "interrupted"
            case "sleep" | "long sleep":
                return await self.call("sleep", name, MOMENT if kind == "sleep" else DAY)
            case "early":
                return await self.call("wait", name, EARLY)
            case "late" | "deploy" | "long wait":
                return await self.call("wait", name, LATE, timeout=DAY if kind == "late" else None)
            case "wait timeout" | "gather timeout":
                try:
                    return await self.follow(f"uncaught {kind}", name)
                except TimeoutError:
                    return "timed out"
            case "uncaught wait timeout":
                return await self.call("wait", name, LATE, timeout=MOMENT)
            case "uncaught gather timeout" | "long gather":
                calls = [part.prepare(1), part.using(delay=DAY).prepare(2)]
                return await self.call("gather", name, calls, timeout=DAY if kind == "long gather" else MOMENT)
            case "gather" | "changed gather":
                count = 2 + (kind == "changed gather" and self.is_deployed)
                return await self.call("gather", name, [part.prepare(n) for n in range(count)], timeout=DAY)
            case "caught child":
                try:
                    return await self.call("gather", name, [part.prepare(0), part.prepare(1, str(self.log.path), name)])
                except JobFailed:
                    return "child failed"
            case "failed child":
                broken = part.using(id=f"{self.job.id}.part").prepare(1, str(self.log.path), name)
                return await self.call("gather", name, [part.prepare(0), broken])
            case "undo":
                return await self.call("undo", name, self.tasks["compensate"].prepare(name, str(self.log.path)))
            case "emit":
                return self.job.emit(name)
            case "fail" if not self.is_mended:
                raise Fail(name)
        return None

    async def step(self, name: str, failures: int | None = 0, **options: object) -> int:
        """A step whose every call returns a new value. With no count of failures, it fails until its fallback runs."""

        def work() -> int:
            calls, stamp = self.log.read("called"), time.monotonic_ns()
            self.log.write("called", name, stamp)
            time.sleep(self.pause)
            if not calls[f"instead of {name}"] if failures is None else len(calls[name]) < failures:
                raise ConnectionError(name)
            return stamp

        async def async_work() -> int:
            return work()

        job = self.job.using(**options) if options else self.job
        return await job.astep(name, async_work) if self.is_async else job.step(name, work)

    async def call(self, method: str, *args: object, **options: object) -> object:
        if self.is_async:
            return await getattr(self.job, "await_" if method == "wait" else f"a{method}")(*args, **options)
        return getattr(self.job, method)(*args, **options)


def declare(app: App, pause: float = 0) -> App:
    task = app.task(attempts=100, backoff=Backoff.fixed(0))

    @task
    def flow(program: list[str], log: str) -> list:
        try:
            Interpreter(app, Log(log), pause, is_async=False).run(program).send(None)
        except StopIteration as end:
            return end.value
        raise AssertionError("the blocking handler awaited something")

    @task
    async def async_flow(program: list[str], log: str) -> list:
        return await Interpreter(app, Log(log), pause, is_async=True).run(program)

    @task
    def part(number: int, log: str = "", flaw: str = "") -> int:
        if flaw and flaw not in Log(log).read("mended"):
            raise Fail(flaw)
        return number

    @task
    def stamp(name: str, log: str) -> int:
        Log(log).write("stamped", name, now := time.monotonic_ns())
        return now

    @task
    async def loop(count: int, log: str) -> None:
        for name in map(str, range(count)):
            Log(log).write("gathered", name, *await current_job().agather(name, [stamp.prepare(name, log)]))

    @task
    def compensate(name: str, log: str) -> None:
        Log(log).write("undoing", name, [current_job().id, time.monotonic()])
        time.sleep(pause)
        Log(log).write("undone", name, time.monotonic())

    return app


if (settings := Path(__file__).with_name("settings.json")).exists():
    app = declare(App(**json.loads(settings.read_text())), pause=0.01)
    if __name__ == "workload":  # in a worker, whose exit would otherwise walk every module several times
        gc.freeze()
        gc.collect()  # which ends the wait that support/startup sets, so that the test runs with the usual collector
