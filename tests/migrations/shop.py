"""An app that uses every feature that a store keeps. It runs under 0.1.0 too, so it has only that release's API.

Each handler notes the word that it was given, and most jobs' words are their ids. Whatever holds a job back ends after
SOON or after an HOUR.
"""

import logging
import re
import time
from contextlib import closing

from treadle import App, Backoff, Concurrency, Debounce, Every, Ordered, Rate, Throttle, Unique, current_job

SOON, HOUR = 600, 3600
TEXT = 'é "雪" \0 {%s}'
LARGE = "x" * 300_000
KEY = "x#y:0"
QUEUE = "q#1:"

# Each of these tasks has a job that holds its permits, and another that is parked.
UNKEYED = {
    "single": [Concurrency(1)],
    "twice": [Concurrency(3), Concurrency(1)],
    "named": [Concurrency(1, name="pool#1:")],
    "long" * 50: [Concurrency(1)],
}
KEYED = {
    "keyed": [Concurrency(1, per="key")],
    "keyed:0#x": [Concurrency(1, per="key")],  # its old gates' names begin as those of "keyed" do
    "mixed": [Concurrency(2), Concurrency(1, per="key")],  # these had one name
    "two keys": [Concurrency(1, per="word"), Concurrency(1, per="key")],
    "named by key": [Concurrency(1, per="key", name="pool#2:")],
    "in queue": [],
}
LIMITS = {
    **UNKEYED,
    **KEYED,
    "sharing": UNKEYED["named"],
    "sharing by key": KEYED["named by key"],
    "window": [Rate(2, HOUR), Rate(5, SOON)],
    "half-used window": [Rate(2, HOUR, per="key")],
    "bucket": [Rate(1, HOUR, burst=2, per="key")],
    "ordered": [Ordered(per="key", skip_failed=True)],
    "yearly": [Rate(1, 365 * 24 * HOUR, per="key")],
}
DEDUPES = {
    "unique": Unique(),
    "unique until finished": Unique(until="finished"),
    "throttled": Throttle(HOUR, per="key"),
    "debounced": Debounce(SOON, per="key"),
}
FIELDS = (
    "id task queue state attempt attempts priority args result meta needs parent progress progress_message "
    "enqueued_at run_at started_at finished_at"
)


def reason(info):
    """As much of `blocked_by` as 0.1.0 gives, which leaves out lost and due jobs, and a dependency's cause."""
    if info.state in ("ready", "waiting") or (info.blocked_by or "").startswith(("signal ", "job ")):
        return info.blocked_by and info.blocked_by.partition(" (no worker")[0]
    return None


class Shop:
    """Once `upgraded`, its fragile jobs succeed, and its tasks list their limits the other way round."""

    def __init__(self, url, namespace, upgraded=False, migrate=True):
        self.ran = []
        self._place = url, namespace
        logger = logging.Logger("shop")  # jobs fail on purpose
        logger.addHandler(logging.NullHandler())
        defaults = {"backoff": Backoff.fixed(SOON, jitter=0)}
        self.app = app = App(url, namespace=namespace, migrate=migrate, defaults=defaults, logger=logger)

        def echo(word: str, key: str = KEY) -> str:
            if word.startswith("doomed") or (word.startswith("fragile") and not upgraded):
                raise ConnectionError(TEXT)
            self.ran.append(word)
            return word

        def without_key(word: str) -> str:
            return echo(word)

        app.task(name="echo")(echo)
        app.task(name="without key")(without_key)
        app.task(name="declared", schedule=Every(HOUR, args={"word": "declared tick"}))(echo)
        app.queue(QUEUE, limits=[Concurrency(1, per="key")])
        for name, limits in LIMITS.items():
            queue = QUEUE if name == "in queue" else "default"
            app.task(name=name, queue=queue, limits=limits[:: -1 if upgraded else 1])(echo)
        for name, dedupe in DEDUPES.items():
            app.task(name=name, dedupe=dedupe)(echo)

        @app.task(name="alert", limits=[Ordered(), Concurrency(1, per="word")])
        def alert(word: str) -> str:
            return echo(f"alert: {word}")

        app.topic("news", str).subscribe(alert)

        @app.task(name="join")
        def join(words: list[str]) -> str:
            return echo("+".join(words))

        @app.task(name="steps")
        def steps(word: str) -> str:
            first = current_job().step("first", echo, "step")
            current_job().sleep("nap", SOON)
            return echo(f"{word} after {first}")

        @app.task(name="gather")
        def gather(word: str) -> str:
            children = [app.tasks["echo"].prepare(each) for each in ("child", "fragile child")]
            return echo("+".join([word, *current_job().gather("both", children)]))

    def add(self, task, word, key=None, **options):
        return self.app.tasks[task].using(**{"id": word[:40], **options}).enqueue(word, *filter(None, [key]))

    def work(self):
        """Runs all that can run now, and returns the words of those jobs in order."""
        worker = self.app.worker(concurrency=100)
        while worker.run_once() or self.app.store.stats()[-1] or worker.run_once():  # the last field asks for follow-up
            pass
        ran, self.ran = self.ran, []
        return ran

    def skip_to(self, seconds):
        """Puts this app's clock that far ahead."""
        self.app.store.clock = lambda: round((time.time() + seconds) * 1e6)

    def stock(self, backlog=0):
        """`backlog` more jobs are parked for good, over many keys."""
        self._stock_limits()
        self._stock_states()
        self._stock_keys_and_order()
        self.app.enqueue_many(self.app.tasks["yearly"].prepare("backlog", str(n % 20)) for n in range(backlog))
        self.app.schedules.add("added", self.app.tasks["alert"].prepare("added tick"), Every(SOON / 2, times=1))
        self.work()
        assert self.app.job("fragile revived").retry()
        self.work()
        self._stock_unseen()

    def _stock_limits(self):
        for task in *UNKEYED, *KEYED:
            self.add(task, f"held {task}")
            [held] = self.app.tasks[task].fetch(lease=SOON)
            self.add(task, f"parked {task}")
        held.progress(40, "under way")
        held.extend(SOON)  # which waits for the progress to be written
        for task in "sharing", "sharing by key":
            self.add(task, f"parked {task}")
        for task, count in ("window", 3), ("half-used window", 1), ("bucket", 4):
            for number in range(count):
                self.add(task, f"{task} {number}")

    def _stock_states(self):
        echo = self.app.tasks["echo"]
        self.add("echo", TEXT, id="completed", meta={"kept": "yes"})
        self.add("echo", LARGE, id="large result")
        self.add("echo", LARGE, id="large arguments", delay=SOON)
        self.add("echo", "cancelled").cancel()
        self.add("echo", "scheduled", delay=SOON)
        failed, retrying = self.add("echo", "fragile failed", attempts=1), self.add("echo", "fragile retrying")
        echo.using(id="failed dependant").enqueue(failed.future_result)
        self.app.tasks["join"].using(id="waiting").enqueue([echo.prepare("met").future_result, retrying.future_result])
        self.add("steps", "sleeping")
        self.add("gather", "gathering")
        self.app.queue("paused").pause()
        self.add("echo", "paused", queue="paused")
        self.add("echo", "paused, urgent", queue="paused", priority=-5)
        self.add("echo", "expiring", queue="paused", expires=SOON)

    def _stock_keys_and_order(self):
        self.add("unique", "unique", delay=SOON)
        self.add("unique", "freed")
        self.add("unique until finished", "fragile unique")
        self.add("throttled", "throttled")
        self.add("debounced", "debounced")
        self.add("ordered", "fragile revived", attempts=1)
        self.add("ordered", "front", delay=SOON)
        self.add("ordered", "behind", priority=-1)
        self.add("alert", "first", delay=SOON)

    def _stock_unseen(self):
        """Jobs that no worker of this release has looked at."""
        tasks = self.app.tasks
        self.add("echo", "doomed and failed", attempts=1, on_failure=tasks["alert"])
        tasks["echo"].fetch()[0].fail(ValueError("its follow-up is yet to come"))
        self.add("echo", "doomed", attempts=1, on_failure=tasks["alert"])
        self.add("echo", "doomed too", attempts=1, on_failure=tasks["keyed"].prepare("limited handler"))
        tasks["join"].using(id="unlinked").enqueue([tasks["echo"].prepare("unseen").future_result])
        self.add("without key", "exempt", queue=QUEUE)
        with closing(self.bare_app()) as producer:  # it does not know of the queue's limit, so its job has no key

            @producer.task(name="echo", queue=QUEUE)
            def echo(word: str, key: str = KEY) -> str: ...

            echo.using(id="keyless").enqueue("keyless")

    def bare_app(self):
        url, namespace = self._place
        return App(url, namespace=namespace)

    def described(self):
        """All that the public API shows, as plain values."""
        app, stats, jobs = self.app, self.app.stats(), list(self.app.jobs)
        return {
            **{
                info.id: [
                    *(getattr(info, name) for name in FIELDS.split()),
                    reason(info),
                    [vars(each) for each in info.errors],
                ]
                for info in jobs
            },
            "order": [info.id for info in jobs],
            "counts": dict(stats.counts),
            "totals": {name: value for name, value in vars(stats).items() if name.startswith("total")},
            "activity": sum(step.started for step in app.activity()),
            "limits": self.limits(),
            "schedules": self.schedules(),
            "topics": {topic: list(tasks) for topic, tasks in app.topics().items()},
            "queues": [(queue.name, queue.paused) for queue in app.queues()],
        }

    def schedules(self):
        return [(each.name, each.task, dict(each.args), each.next_at, each.ticks) for each in self.app.schedules]

    def limits(self):
        """Takes only the kind from each name, since 0.1.0 misreads a task's name that has a # in it."""
        found = self.app.limits()
        return sorted(
            (re.findall("[A-Z]\\w+", each.name)[0], each.running, each.backlog, each.first or "") for each in found
        )

    def close(self):
        self.app.close()
