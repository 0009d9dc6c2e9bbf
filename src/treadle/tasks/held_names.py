"""Which named app holds each task name, so that two apps in one namespace never run each other's jobs."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Self

from treadle.jobs.spec import read_spec, with_options
from treadle.model.errors import IncompatibleStore
from treadle.model.stored import parsed, shaped, to_text
from treadle.stores.protocol import Store
from treadle.stores.types import Change, Claim, Put

TASK_APPS = "task_apps"  # the record scope of a TaskApp for each task name that a named app has held


class TaskApp(NamedTuple):
    """The app that holds a task name, if any does."""

    app: str | None = None
    released_by: Sequence[str] = ()  # the apps whose jobs of that name pass to the next app that has it

    def dump(self) -> str:
        """The text of its record."""
        return to_text(self._asdict())

    @classmethod
    def load(cls, text: str | None) -> Self:
        """Reads its record. A corrupt one counts as none."""
        return parsed(text, lambda fields: cls(**shaped(fields, {"app": str | None, "released_by": list}))) or cls()


class HeldNames:
    """The task names that one app may run."""

    def __init__(self, app: str | None, released: Collection[tuple[str, str | None]] = ()) -> None:
        self._app = app
        self._released = released  # pairs of a task and an app that released it

    def adopt(self, claims: list[Claim]) -> list[Claim]:
        """Makes this app's own the claimed jobs that another app enqueued under a name that it has since released."""
        if not self._released:
            return claims
        return [
            each._replace(spec=with_options(each.spec, app=self._app))
            if (each.task, read_spec(each.spec).app) in self._released
            else each
            for each in claims
        ]


def hold_names(store: Store, app: str | None, tasks: Collection[str]) -> HeldNames:
    """Takes all of these names for a named app. Raises IncompatibleStore, and takes none, if another holds one."""
    while True:
        stored = dict(zip(tasks, store.lookup([(TASK_APPS, task) for task in tasks]), strict=True))
        found = {task: TaskApp.load(text) for task, text in stored.items()}
        if taken := {task: each.app for task, each in found.items() if each.app not in (None, app)}:
            raise _refusal(app, taken)
        puts = [
            Put(TASK_APPS, task, each._replace(app=app).dump(), stored[task])
            for task, each in found.items()
            if each.app != app
        ]
        if not puts or store.apply(Change(puts=puts)) is not None:
            return HeldNames(app, {(task, other) for task, each in found.items() for other in each.released_by})


def release_name(store: Store, task: str) -> bool:
    """Frees a task name. Returns whether an app held it."""
    while True:
        [text] = store.lookup([(TASK_APPS, task)])
        if (found := TaskApp.load(text)).app is None:
            return False
        freed = TaskApp(None, sorted({*found.released_by, found.app}))
        if store.apply(Change(puts=[Put(TASK_APPS, task, freed.dump(), text)])) is not None:
            return True


def _refusal(app: str | None, taken: Mapping[str, str | None]) -> IncompatibleStore:
    held = ", ".join(f"{task!r} belongs to the app {other!r}" for task, other in sorted(taken.items())[:10])
    return IncompatibleStore(
        f"In this namespace, the task name {held}, and this app {f'is {app!r}' if app else 'has no name'}. "
        "If they are one app, give both the same name. If they are two, give this task another name='…', or this app "
        "its own namespace. To hand a name over, stop the other app's workers and run `treadle release TASK`."
    )
