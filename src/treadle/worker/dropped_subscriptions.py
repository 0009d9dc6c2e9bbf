"""Ends the stored subscriptions that a worker's code has dropped."""

from treadle.context import AppContext
from treadle.jobs.workers import live_workers
from treadle.stores.types import SECOND, Micros, Put
from treadle.tasks.declarations import all_records, write_changes
from treadle.tasks.held_names import TASK_APPS, TaskApp
from treadle.tasks.subscriptions import TOPICS, topic_scope

_CHECK_INTERVAL = 5 * SECOND


class DroppedSubscriptions:
    """The subscriptions of an app's tasks that the store had when a worker started, and that its code lacks.

    Each ends once no live worker has it. So an old worker that restarts during a deploy ends none of the new code's.
    """

    def __init__(self, context: AppContext) -> None:
        self._context = context
        self._checked_at: Micros = 0
        store, current = context.store, context.aliases.current
        own = set(context.aliases.all_names(context.definitions))
        if context.name:  # its deleted tasks too, which an unnamed app cannot tell from another app's
            own |= {
                task for task, text in all_records(store, TASK_APPS).items() if TaskApp.load(text).app == context.name
            }
        self._left = {
            (topic, task): text
            for topic in all_records(store, TOPICS)
            for task, text in all_records(store, topic_scope(topic)).items()
            if task in own and current(task) not in context.subscriptions.get(topic, ())
        }

    def end_unused(self, now: Micros) -> None:
        """Deletes those that no live worker has. It looks every few seconds, while any is left."""
        if not self._left or abs(now - self._checked_at) < _CHECK_INTERVAL:
            return
        context, self._checked_at = self._context, now
        in_use = [pair for worker in live_workers(context.store) for pair in worker.subscriptions]
        for (topic, task), text in list(self._left.items()):
            if [topic, task] not in in_use:
                if write_changes(context.store, {Put(topic_scope(topic), task, None, text): text}, context.logger):
                    context.logger.warning("%s no longer subscribes to topic %s, so it gets no messages", task, topic)
                del self._left[topic, task]


def stored_subscriptions(context: AppContext) -> list[list[str]]:
    """The topic and the task of each of the app's subscriptions, under all the task's names."""
    names = context.aliases.all_names
    return [[topic, name] for topic, tasks in context.subscriptions.items() for name in names(tasks)]
