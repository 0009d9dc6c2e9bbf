"""Takes each step through Treadle's public API, with real workers."""

from contextlib import ExitStack, suppress

from treadle import App, Debounce, Every, NoSubscribers, Throttle, Unique, current_job
from treadle.testing.conformance import Clock

from .steps import (
    MAX_WAIT,
    PERIOD,
    TASKS,
    Add,
    Enqueue,
    Message,
    Publish,
    Remove,
    Run,
    Schedule,
    Step,
    Unsubscribe,
    Version,
    Wait,
    Work,
)

KEY = "message.key"
DEDUPE = {
    "unique": Unique(per=KEY),
    "throttled": Throttle(PERIOD, per=KEY),
    "debounced": Debounce(PERIOD, per=KEY, max_wait=MAX_WAIT),
}


def every(schedule: Schedule, **more) -> Every:
    return Every(schedule.period, times=schedule.times, missed=schedule.missed, overlap=schedule.overlap, **more)


class User:
    def __init__(self, store) -> None:
        store.clock = self.clock = Clock()
        self.store = store
        self.log: list[Run] = []
        self.publisher = App(store)  # has none of the subscribers' code
        self.publisher.migrate()
        self.app = self.build(Version())  # the version that was deployed last

    def build(self, version: Version) -> App:
        defaults = {"keep": None, "keep_failed": None}  # pruning would free the ids
        app = App(self.store, defaults=defaults, **({"name": version.app_name} if version.app_name else {}))

        def handle(message: Message) -> None:
            self.log.append(Run(current_job().task, message, current_job().queue))

        for name in TASKS:
            options = {"dedupe": DEDUPE.get(name)}
            if (schedule := version.schedule) and schedule.task == name:
                options["schedule"] = every(schedule, args={"message": schedule.message}, **schedule.options)
            app.task(handle, name=name, **options)
        for (topic, task), options in version.subscriptions.items():
            app.topic(topic, Message).subscribe(app.tasks[task].using(**options))
        return app

    def take(self, step: Step, **transaction) -> list[Run]:
        """Returns what the handlers logged meanwhile."""
        logged = len(self.log)
        match step:
            case Enqueue(task, message, options, has_dependant):
                job = self.app.tasks[task].using(**options, **transaction).enqueue(message)
                if has_dependant:
                    self.app.tasks["plain"].using(after=[job], queue="last", **transaction).enqueue(message)
            case Publish(topic, message, options):
                with suppress(NoSubscribers):  # if that is wrong, the log will lack the message
                    self.publisher.topic(topic, Message).publish(message, **options, **transaction)
            case Unsubscribe(topic, task):
                self.publisher.topic(topic, Message).unsubscribe(task)
            case Add(schedule):
                call = self.app.tasks[schedule.task].using(**schedule.options).prepare(schedule.message)
                self.app.schedules.add("added", call, every(schedule))
            case Remove():
                self.app.schedules.remove("added")
            case Wait(seconds):
                self.clock.advance(seconds)
            case Work():
                self.work(step)
        return self.log[logged:]

    def work(self, step: Work) -> None:
        self.app = self.build(step.version)
        with ExitStack() as stack:
            if step.beside:
                other = self.build(step.beside).worker()
                other.pause()
                other.run_once()  # so that its maintenance is done, and does not race with the next worker's
                stack.enter_context(other)
            self.app.worker(queues=step.queues).drain(30)
