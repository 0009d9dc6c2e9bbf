"""The ids of the jobs that `publish(id=…)` makes."""

from collections.abc import Callable, Iterable

from treadle.model.constants import DIGEST_LENGTH
from treadle.model.names import LONGEST_NAME
from treadle.model.rule_names import digest
from treadle.model.stored import to_text
from treadle.stores.protocol import Reader
from treadle.tasks.aliases import Aliases


def published_ids(
    reader: Reader, aliases: Aliases, topic: str, id: str, tasks: Iterable[str], has_other_topic: Callable[[str], bool]
) -> dict[str, tuple[str, str]]:
    """For each subscriber, its job's id, and the name of its task, which for a repeat is that of the stored job.

    A job that 0.1.0 published has no topic in its id. It counts as this topic's only if its task has no other.
    """
    ids = {
        task: (_job_id(topic, id, name), _id_without_topic(id, name))
        for task in tasks
        for name in [aliases.oldest(task)]
    }
    stored = reader.get([each for pair in ids.values() for each in pair], payloads=False)
    chosen = {}
    for task, (own, earlier) in ids.items():
        if own in stored:
            chosen[task] = own, stored[own].task
        elif earlier in stored and aliases.current(stored[earlier].task) == task and not has_other_topic(task):
            chosen[task] = earlier, task
        else:
            chosen[task] = own, task
    return chosen


def _job_id(topic: str, id: str, task: str) -> str:
    """The start is for people. The hash keeps ids apart, since any of the three names may have a colon."""
    return f"{id}:{topic}:{task}"[: LONGEST_NAME - DIGEST_LENGTH - 1] + ":" + digest(to_text([topic, id, task]))


def _id_without_topic(id: str, task: str) -> str:
    joined = f"{id}:{task}"
    return joined if len(joined) <= LONGEST_NAME else digest(joined)
