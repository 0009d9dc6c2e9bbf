"""Applies a queue's stored rules to new jobs, for a producer whose own code lacks them or has looser ones."""

import time
from collections.abc import Callable, Mapping, Sequence

from treadle.jobs.spec import read_spec
from treadle.limits.dedupe import apart_by_meta
from treadle.model.constants import QUEUES
from treadle.stores.protocol import Reader, Store
from treadle.stores.types import JobTemplate, NewJob
from treadle.tasks.definition import TaskDefinition
from treadle.tasks.manifest import QueueRules, TemplateMaker

FRESH_SECONDS = 1.0  # how long one reading of a queue's rules serves

FindDefinition = Callable[[str], TaskDefinition | None]


class StoredRules:
    """One app's cache of what the store's queue rules add to its own. Any thread may use it.

    It reads only just before a write, and by the same way to the store. So it waits for nothing that the write would
    not wait for, and in an outage the read's error takes the place of the write's.
    """

    def __init__(self, own: Mapping[str, QueueRules], find_definition: FindDefinition) -> None:
        self._own = own
        self._find_definition = find_definition
        # The store, when its readings go stale, and by queue what it adds. Threads replace this whole.
        self._cache: tuple[Store | None, float, dict[str, _Additions | None]] = None, 0.0, {}

    def forget(self) -> None:
        """Has the next enqueue read the store."""
        self._cache = None, 0.0, {}

    def apply(
        self, store: Store, jobs: Sequence[NewJob], reader: Callable[[], Reader] | None = None
    ) -> Sequence[NewJob]:
        """The jobs, with the keys, ordered gates and `max_size` that their queues' stored rules add."""
        cached_store, stale_at, known = self._cache
        if cached_store is not store or time.monotonic() >= stale_at:
            known = {}
            self._cache = store, time.monotonic() + FRESH_SECONDS, known
        for job in jobs:
            if known.get(job.template.queue, True):  # unread, or it has additions
                break
        else:
            return jobs
        if unread := list({job.template.queue for job in jobs} - known.keys()):
            texts = (reader() if reader else store).lookup([(QUEUES, queue) for queue in unread])
            known.update(zip(unread, map(self._additions, unread, texts), strict=True))
        return [added.to(job) if (added := known[job.template.queue]) else job for job in jobs]

    def _additions(self, queue: str, text: str | None) -> "_Additions | None":
        stored, own = QueueRules.load(text), self._own.get(queue, QueueRules())
        names = {limit["name"] for limit in own.limits}
        limits = [each for each in stored.limits if each["name"] not in names]
        max_size = min((size for size in (stored.max_size, own.max_size) if size is not None), default=None)
        if not limits and max_size == own.max_size:
            return None
        return _Additions(QueueRules(max_size, limits), self._find_definition)


class _Additions:
    """What one queue's stored rules add to an app's own."""

    def __init__(self, rules: QueueRules, find_definition: FindDefinition) -> None:
        self._rules = rules
        self._find_definition = find_definition
        self._makers: dict[tuple[str, str], TemplateMaker] = {}  # by task and spec

    def to(self, job: NewJob) -> NewJob:
        """The job under these rules too."""
        template = job.template._replace(max_size=self._rules.max_size)
        # A job of a task whose code this app lacks was made from the stored rules.
        if self._rules.limits and (definition := self._find_definition(template.task)):
            added = self._maker(definition, template)(job.args)
            template = template._replace(
                keys=tuple(dict(added.keys + template.keys).items()),
                ordered_gates=tuple(
                    {each.gate: each for each in added.ordered_gates + template.ordered_gates}.values()
                ),
            )
            if template.dedupe:
                paths = [path for limit in self._rules.limits for path in limit["per"]]
                template = template._replace(
                    dedupe=apart_by_meta(template.dedupe, paths, read_spec(template.spec).meta)
                )
        return job._replace(template=template)

    def _maker(self, definition: TaskDefinition, template: JobTemplate) -> TemplateMaker:
        key = template.task, template.spec
        if key not in self._makers:
            manifest = definition.manifest_under([self._rules])
            self._makers[key] = manifest.key_maker(self._rules.limits, read_spec(template.spec).meta)
        return self._makers[key]
