"""Which calls make a job, and which jobs run: the rules of dedupe.md, `id`, `expires` and `after`."""

from dataclasses import dataclass
from math import inf

from .steps import MAX_WAIT, PERIOD, Message, Options, Run


@dataclass(eq=False)
class Job:
    task: str
    message: Message
    queue: str
    enqueued_at: int
    run_at: int
    expires_at: float
    dependency: "Job | None"
    has_run: bool = False


class JobModel:
    def __init__(self) -> None:
        self.now = 0
        self.jobs: list[Job] = []
        self.by_id: dict[object, Job] = {}
        self.by_key: dict[object, Job] = {}

    def enqueue(self, task: str, message: Message, options: Options, key_topic: str | None = None) -> Job:
        """Returns the call's own job, or the one that absorbed it."""
        if options.get("id") in self.by_id:
            return self.by_id[options["id"]]
        run_at = options.get("at", self.now) + options.get("delay", PERIOD if task == "debounced" else 0)
        expires_at = run_at + options.get("expires", inf)
        job = Job(task, message, options.get("queue", "default"), self.now, run_at, expires_at, options.get("after"))
        if task != "plain" or "dedupe" in options:
            holder = self.by_key.get(key := (task, message.key, key_topic))
            if holder and self.holds_key(holder):
                self.absorb(holder, job)
                return holder
            self.by_key[key] = job
        if "id" in options:
            self.by_id[options["id"]] = job
        self.jobs.append(job)
        return job

    def is_unfinished(self, job: Job) -> bool:
        return not job.has_run and self.now < job.expires_at

    def holds_key(self, job: Job) -> bool:
        if job.task == "throttled":
            return self.now < job.enqueued_at + PERIOD and (job.has_run or self.is_unfinished(job))
        return self.is_unfinished(job)

    def absorb(self, holder: Job, call: Job) -> None:
        holder.expires_at = max(holder.expires_at, call.expires_at)
        if holder.task == "debounced":
            holder.message, holder.run_at = call.message, min(call.run_at, holder.enqueued_at + MAX_WAIT)
        elif holder.task != "throttled":
            holder.run_at = min(holder.run_at, call.run_at)

    def run(self, queues: list[str] | None) -> list[Run]:
        """One pass is enough, since a dependency is older than its dependant."""
        runs = []
        for job in self.jobs:
            is_due = job.run_at <= self.now and (job.dependency is None or job.dependency.has_run)
            if is_due and self.is_unfinished(job) and (queues is None or job.queue in queues):
                job.has_run = True
                runs.append(Run(job.task, job.message, job.queue))
        return runs
