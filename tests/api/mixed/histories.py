"""Makes a random history from a seed."""

import itertools
import random
from dataclasses import replace

from treadle import Unique

from .steps import (
    LONG_WAIT,
    TASKS,
    TOPICS,
    Add,
    Enqueue,
    Message,
    Options,
    Publish,
    Remove,
    Savepoint,
    Schedule,
    Step,
    Transaction,
    Unsubscribe,
    Version,
    Wait,
    Work,
)

LENGTH = 56


def random_history(seed: str, transaction_options: list[str]) -> list[Step]:
    """It ends with workers that run all that is left."""
    return _Author(seed, transaction_options).history()


class _Author:
    """Keeps each history to a few tasks, versions and schedules, so that its steps meet."""

    def __init__(self, seed: str, transaction_options: list[str]) -> None:
        self.random = random.Random(seed)
        self.transaction_options = transaction_options
        self.numbers = itertools.count(1)
        self.tasks = self.random.sample(TASKS, 2)
        # The two keys differ, since nothing says which of two schedules ticks first.
        declared, self.added = self.schedules("x"), self.schedules("y")
        app_name, last = self.pick(None, None, "shop"), self.pick(None, declared[2])
        self.versions = [Version(self.subscriptions(), each, app_name) for each in (*declared[:2], last)]
        self.version = self.versions[0]

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def options(self, **choices) -> Options:
        return {name: self.pick(*values) for name, values in choices.items() if self.chance(0.35)}

    def message(self, key: str | None = None) -> Message:
        return Message(key or self.pick("x", "x", "y"), next(self.numbers))

    def schedules(self, key: str) -> list[Schedule]:
        """Three versions of one schedule, with two calls and two timings between them."""
        task = self.pick(*(task for task in self.tasks if task != "debounced"))
        calls = [
            (self.message(key), self.options(expires=[2, 5]) | {"queue": self.pick("default", "slow")}) for _ in "ab"
        ]
        first = Schedule(task, *calls[0], 2, self.pick(None, 1, 3), self.pick("run", "run", "skip"))
        first.overlap = self.pick("allow", "skip")
        others = []
        for _ in range(2):
            message, options = self.pick(*calls)
            times = self.pick(first.times, first.times, 1)
            others.append(replace(first, message=message, options=options, period=self.pick(2, 3), times=times))
        return [first, *others]

    def subscriptions(self) -> dict[tuple[str, str], Options]:
        chosen = {}
        for topic, task in itertools.product(TOPICS, self.tasks):
            if self.chance(0.7):
                chosen[topic, task] = self.options(queue=["slow"], expires=[2, 5])
                if task == "plain":
                    chosen[topic, task] |= self.options(dedupe=[Unique(per="message.key")])
        return chosen

    def call(self) -> Enqueue | Publish:
        options = self.options(queue=["default", "slow"], expires=[1, 3])
        if self.chance(0.5):
            return Publish(self.pick(*TOPICS), self.message(), options | self.options(id=["a", "a", "b"]))
        task = self.pick(*self.tasks)
        options |= self.options(id=[f"{task}-a", f"{task}-b"])
        if task != "debounced":
            options |= self.options(delay=[2, 5])
        return Enqueue(task, self.message(), options, has_dependant=self.chance(0.3))

    def body(self, depth: int) -> list[Enqueue | Publish | Savepoint]:
        return [
            Savepoint(self.body(depth - 1), self.chance(0.5), self.chance(0.3))
            if depth and self.chance(0.3)
            else self.call()
            for _ in range(self.pick(1, 2, 3))
        ]

    def transaction(self) -> Transaction:
        option = self.pick(*self.transaction_options)
        joined_end = self.pick("flush", "commit") if self.chance(0.25) else None
        return Transaction(option, self.body(2), self.chance(0.75), self.chance(0.2), joined_end)

    def work(self) -> Work:
        before = self.version
        if self.chance(0.5):
            self.version = self.pick(*self.versions)
        beside = before if before is not self.version and self.chance(0.4) else None
        return Work(self.version, self.pick(None, ["default"]), beside)

    def history(self) -> list[Step]:
        weights = {
            self.call: 14,
            self.transaction: 5,
            self.work: 8,
            lambda: Wait(self.pick(1, 1, 2, 3, 5)): 14,
            lambda: Wait(LONG_WAIT): 1.5,
            lambda: Add(self.pick(*self.added)): 5,
            Remove: 1,
            lambda: Unsubscribe(self.pick(*TOPICS), self.pick(*self.tasks)): 1.5,
        }
        first = Work(self.version)
        steps = [make() for make in self.random.choices(list(weights), list(weights.values()), k=LENGTH)]
        return [first, *steps, Work(self.version), Wait(10), Work(self.version)]
