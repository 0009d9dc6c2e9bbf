"""Makes keys for jobs that are stored already, from what the store has of their tasks and queues."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from treadle.jobs.spec import read_spec
from treadle.limits.keys import JobKeys, job_keys, with_meta
from treadle.limits.rules import rule_of
from treadle.model.constants import QUEUES, TASKS
from treadle.model.rule_names import GATE
from treadle.stores.limit_records import read_rules
from treadle.stores.protocol import Reader
from treadle.stores.types import COST_PREFIX, LIMITS, Fields, LimitRule, StoredJob
from treadle.tasks.manifest import QueueRules, TaskManifest


class LaneRules(NamedTuple):
    """The rules for one task's jobs in one queue, and the manifest by which their keys are made."""

    manifest: TaskManifest | None
    rules: Sequence[LimitRule]

    def values(self, job: StoredJob) -> tuple[Mapping[str, Any], Collection[str]]:
        """The job's arguments and meta, and its task's parameters. It must have been read with its payloads."""
        manifest, arguments = self.manifest or TaskManifest(job.task, {}, [], [], {}, 0), {}
        with suppress(ValueError, TypeError, RecursionError):  # the job will fail for its arguments when it runs
            arguments = manifest.read_arguments(job.args)
        return with_meta(arguments, read_spec(job.spec).meta), manifest.parameters if self.manifest else arguments

    def keys(self, job: StoredJob) -> JobKeys:
        """The keys that the job would get if it were enqueued now."""
        return job_keys(self.rules, *self.values(job))


def read_lane_rules(
    store: Reader, task: str, queue: str, manifest: TaskManifest | None = None, declared: QueueRules | None = None
) -> LaneRules:
    """Reads a lane's rules. `manifest` and `declared` are this process's own, and add what the store lacks."""
    task_text, queue_text, *limits = store.lookup(
        [(TASKS, task), (QUEUES, queue), (LIMITS, f"task:{task}"), (LIMITS, f"queue:{queue}")]
    )
    manifest = TaskManifest.load(task_text) or manifest
    own = [*(manifest.limits if manifest else ()), *(declared.limits if declared else ())]
    # Claims go by the LIMITS records. A task and its queue may both have a named rule, and only one of them a cost.
    applied = [rule for text in limits if text for rule in read_rules(text) or ()]
    names = {rule["name"] for rule in applied}
    others = [rule_of(limit) for limit in (*own, *QueueRules.load(queue_text).limits) if limit["name"] not in names]
    return LaneRules(manifest, [*others, *applied])


def rule_name_of(name: str) -> str:
    """The rule's name in a gate's, or in that of an entry in a job's `keys`."""
    name = name.removeprefix(COST_PREFIX)
    return name[: parts.end("owner") + 1] if (parts := GATE.fullmatch(name)) else name


def rule_names_of(keys: JobKeys | StoredJob) -> set[str]:
    """The names of the rules for which there is a key, a cost or an ordered gate."""
    return {rule_name_of(name) for name, _ in (*keys.keys, *keys.ordered_gates)}


def key_fields(job: StoredJob, fresh: JobKeys, replaced: Collection[str]) -> Fields:
    """The fields that change when a job takes what `fresh` has for the rules in `replaced`, and keeps the rest."""
    keys = [each for each in job.keys if rule_name_of(each[0]) not in replaced]
    keys += [each for each in fresh.keys if rule_name_of(each[0]) in replaced]
    gates = [each for each in job.ordered_gates if rule_name_of(each.gate) not in replaced]
    gates += [each for each in fresh.ordered_gates if rule_name_of(each.gate) in replaced]
    fields = Fields()
    if set(keys) != set(job.keys):
        fields["keys"] = tuple(keys)
    if set(gates) != set(job.ordered_gates):
        fields["ordered_gates"] = tuple(gates)
    return fields
