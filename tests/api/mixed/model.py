"""What the manual says that each step does. It uses nothing of Treadle's."""

from .job_model import JobModel
from .schedule_model import AddedSchedule, DeclaredSchedule
from .steps import Add, Enqueue, Options, Publish, Remove, Run, Step, Unsubscribe, Version, Wait, Work


class Model:
    def __init__(self) -> None:
        self.jobs = JobModel()
        self.declared, self.added = DeclaredSchedule(self.jobs), AddedSchedule(self.jobs)
        self.subscriptions: dict[tuple[str, str], Options] = {}

    def take(self, step: Step) -> list[Run]:
        """Returns what the handlers must log. A transaction is given as the calls whose rows it stored."""
        match step:
            case Enqueue(task, message, options, has_dependant):
                job = self.jobs.enqueue(task, message, options)
                if has_dependant:
                    self.jobs.enqueue("plain", message, {"after": job, "queue": "last"})
            case Publish():
                self.publish(step)
            case Unsubscribe(topic, task):
                self.subscriptions.pop((topic, task), None)
            case Add(schedule):
                self.added.add(schedule)
            case Remove():
                self.added.schedule = None
            case Wait(seconds):
                self.jobs.now += seconds
            case Work(version, queues, beside):
                if beside:
                    self.start_worker(beside, Version())
                self.start_worker(version, beside or Version())
                return self.jobs.run(queues)
        return []

    def publish(self, step: Publish) -> None:
        for (topic, task), subscribed in self.subscriptions.items():
            if topic == step.topic:
                options = subscribed | step.options
                if "id" in options:
                    options["id"] = options["id"], topic, task
                has_several = sum(each == task for _, each in self.subscriptions) > 1
                self.jobs.enqueue(task, step.message, options, topic if "dedupe" in options and has_several else None)

    def start_worker(self, version: Version, beside: Version) -> None:
        self.subscriptions |= version.subscriptions
        self.declared.start_worker(version, beside)
        self.added.start_worker()
