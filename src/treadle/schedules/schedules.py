"""An app's schedules."""

from collections.abc import Iterator, Sequence
from typing import Any

from treadle.context import AppContext
from treadle.enqueue.call import Call, reusable
from treadle.jobs.job import Job
from treadle.model.asynchronous import Stream, async_version
from treadle.model.errors import InvalidOption
from treadle.model.names import check_name
from treadle.schedules import controls
from treadle.schedules.added import remove_added
from treadle.schedules.report import ScheduleInfo, read_schedules
from treadle.schedules.scheduled_call import ScheduledCall
from treadle.schedules.scheduler import Scheduler
from treadle.schedules.timing import Cron, Every, check_schedule
from treadle.tasks.definition import storable_spec

_PAGE = 500


class Schedules(Stream[ScheduleInfo]):
    """An app's schedules. Those declared on a task follow the code, and those added here stay until removed."""

    def __init__(self, context: AppContext) -> None:
        self._context = context

    def add(self, name: str, call: Call[Any], when: str | Cron | Every) -> None:
        """Stores a schedule that makes a job of the call at each tick. It replaces any of that name."""
        name, timing = check_name(name, "A schedule's name"), check_schedule(when, "when")
        if not isinstance(call, Call):
            raise InvalidOption(f"A schedule needs a call made by task.prepare(), not {call!r:.80}.")
        if timing.args or timing.key:
            raise InvalidOption("An added schedule takes its arguments from its call, and its name stands for a key.")
        self._refuse_declared(name)
        manifest, args = reusable(call, "A schedule's call")
        manifest.using(timing.spec.settings).check_keys(args)
        Scheduler(self._context, []).add(ScheduledCall(name, storable_spec(timing.spec), manifest, args, is_added=True))

    def remove(self, name: str) -> bool:
        """Deletes an added schedule, and returns whether there was one."""
        name = check_name(name, "A schedule's name")
        if remove_added(self._context.store, name):
            return True
        self._refuse_declared(name)
        return False

    def run_now(self, name: str) -> Job[Any]:
        """Enqueues a schedule's call, even if it is paused or has ended. Its timing and its count stay as they are.

        Under `overlap="skip"`, an unfinished job of the schedule is returned, and no other is made.
        """
        job = controls.run_now(self._context, name)
        return Job(self._context, job.id, created=job.created)

    def pause(self, name: str) -> None:
        """Drops a schedule's ticks until `resume`, whatever is deployed meanwhile. Its jobs so far still run."""
        controls.pause(self._context, name)

    def resume(self, name: str) -> None:
        """Ends a pause. The schedule goes on from its next tick, and makes up for none."""
        controls.resume(self._context, name)

    aadd = async_version(add)
    aremove = async_version(remove)
    arun_now = async_version(run_now)
    apause = async_version(pause)
    aresume = async_version(resume)

    def _refuse_declared(self, name: str) -> None:
        for definition in self._context.definitions.values():
            if name in definition.schedules:
                raise InvalidOption(f"The schedule {name!r} is declared on task {definition.name}. Change it there.")

    def _chunks(self) -> Iterator[Sequence[ScheduleInfo]]:
        return read_schedules(self._context, _PAGE)
