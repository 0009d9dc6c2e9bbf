"""Earlier names of tasks. A stored job keeps the name that it was enqueued under, so old workers can still run it.

What the two names must share is stored where code that knows only the old name looks for it:

- A job of the new name passes the gates of every name, and a schedule's tick moves the cursor of every name.
- A dedupe key and a topic's subscription can have only one name, so they use the oldest.
"""

from collections.abc import Container, Iterable, Sequence

from treadle.limits.rules import LimitSetting, name_limits
from treadle.model.errors import InvalidOption
from treadle.model.names import check_name
from treadle.stores.protocol import Reader, Store
from treadle.stores.types import ClaimRequest, ExchangeReply, LeaseOwner, NewJob, Outcome


def check_aliases(value: object, what: str) -> list[str]:
    """The check for a task's `aliases` option."""
    if not isinstance(value, list | tuple):
        raise InvalidOption(f"{what} must be a list of names, oldest first, such as ['old_name'], not {value!r:.80}.")
    return list(dict.fromkeys(check_name(each, "An alias") for each in value))


def prefixed_aliases(name: str, declared_name: str, aliases: Iterable[str]) -> list[str]:
    """A task's aliases in one app, with the prefix that `register` gave its name."""
    prefix = name.removesuffix(declared_name)
    found = [check_name(prefix + alias, "An alias") for alias in aliases]
    if name in found:
        raise InvalidOption(f"The task {name!r} has its own name as an alias. List only its earlier names.")
    return found


def limits_under(names: Iterable[str], limits: Sequence[LimitSetting]) -> list[LimitSetting]:
    """A task's limits, once for each of its names. A limit that has a name of its own comes only once."""
    return list({each["name"]: each for name in names for each in name_limits(limits, "task", name)}.values())


class Aliases:
    """The aliases of one app's tasks."""

    def __init__(self) -> None:
        self._of_task: dict[str, Sequence[str]] = {}
        self._task_of: dict[str, str] = {}

    def add(self, task: str, aliases: Sequence[str], tasks: Container[str]) -> None:
        """Notes a new task, unless its name or an alias is taken. `tasks` has the names of the app's other tasks."""
        for name in task, *aliases:
            if owner := self._task_of.get(name):
                raise InvalidOption(f"The task {task!r} cannot use the name {name!r}, which is an alias of {owner!r}.")
            if name in tasks:
                raise InvalidOption(f"The task {task!r} cannot have the alias {name!r}, which is another task's name.")
        if aliases:
            self._of_task[task] = aliases
            self._task_of |= dict.fromkeys(aliases, task)

    def current(self, name: str) -> str:
        """The name of the task that has this alias. Any other name comes back as it is."""
        return self._task_of.get(name, name)

    def oldest(self, task: str) -> str:
        """The first name that the task had."""
        return self._of_task.get(task, (task,))[0]

    def all_names(self, tasks: Iterable[str]) -> list[str]:
        """The tasks' names, each followed by its aliases."""
        return [name for task in tasks for name in (task, *self._of_task.get(task, ()))]

    def repeatable_ids(self, jobs: Iterable[NewJob]) -> list[str]:
        """The custom ids, among these jobs, that a job of an alias may have already."""
        return [job.id for job in jobs if job.custom_id and job.template.task in self._of_task] if self._of_task else []

    def name_repeats(self, jobs: list[NewJob], reader: Reader) -> list[NewJob]:
        """Gives each job that repeats the id of an alias's job that alias, since a store refuses another task's id."""
        stored = reader.get(self.repeatable_ids(jobs), payloads=False)
        return [
            job._replace(template=job.template._replace(task=first.task))
            if (first := stored.get(job.id)) and self._task_of.get(first.task) == job.template.task
            else job
            for job in jobs
        ]

    def exchange(
        self,
        store: Store,
        owner: LeaseOwner,
        number: int,
        outcomes: Sequence[Outcome],
        requests: Sequence[ClaimRequest],
    ) -> ExchangeReply:
        """An exchange that also claims the jobs of aliases. Each claim that it returns has its task's current name."""
        if not self._task_of:
            return store.exchange(owner, number, outcomes, requests)
        widened = [
            each._replace(tasks=self.all_names(each.tasks), unfit_tasks=self.all_names(each.unfit_tasks))
            for each in requests
        ]
        reply = store.exchange(owner, number, outcomes, widened)
        claims = [
            each._replace(task=self._task_of[each.task]) if each.task in self._task_of else each
            for each in reply.claims
        ]
        return reply._replace(claims=claims)
