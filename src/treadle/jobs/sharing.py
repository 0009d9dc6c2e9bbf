"""What a person sees and does when apps share a namespace."""

from collections.abc import Iterable

from treadle.context import AppContext
from treadle.jobs.workers import live_workers
from treadle.model.errors import TreadleError
from treadle.model.names import check_name
from treadle.stores.protocol import Store
from treadle.stores.records import all_records
from treadle.tasks.held_names import release_name
from treadle.tasks.reversals import REVERSALS, History


def release(context: AppContext, tasks: Iterable[str]) -> list[str]:
    """Frees these task names and their aliases, and returns those that an app held."""
    given = [check_name(task, "A task's name") for task in tasks]
    names = list(dict.fromkeys(context.aliases.all_names(given)))
    for worker in live_workers(context.store):
        if running := sorted({*names} & {*worker.tasks}):
            raise TreadleError(
                f"A worker on {worker.host} (pid {worker.pid}) still runs {running[0]!r}, and would take the next "
                "app's jobs. Stop it first. Nothing was released."
            )
    return [name for name in names if release_name(context.store, name)]


def read_warnings(store: Store) -> list[str]:
    """A message, with the remedy, for each declaration that keeps changing back."""
    histories, now = map(History.load, all_records(store, REVERSALS).values()), store.now()
    return sorted(warning for each in histories if each and (warning := each.warning(now)))
