"""Where a task's jobs go, and with which options."""

from collections.abc import Mapping, Sequence

from treadle.context import AppContext
from treadle.jobs.attempt import Attempt
from treadle.jobs.spec import read_spec
from treadle.limits.keys import meets, read_values
from treadle.model.errors import InvalidOption
from treadle.stores.types import Claim, Dedupe, JobTemplate, NewJob
from treadle.tasks.definition import TaskDefinition
from treadle.tasks.manifest import QueueRules, TaskManifest, TemplateMaker
from treadle.tasks.settings import Settings, inherited, layered, storable

_NO_RULES = QueueRules()


class EnqueueTarget:
    """A task in one app, with the options of one `using`. Many calls share one, and so share their templates.

    `definition` types the jobs' results. `stored_rules` apply if this app does not declare the queue itself.
    """

    def __init__(
        self,
        context: AppContext,
        manifest: TaskManifest,
        settings: Settings,
        definition: TaskDefinition | None,
        stored_rules: QueueRules = _NO_RULES,
    ) -> None:
        self.context = context
        self.definition = definition
        self.custom_id = settings.get("id")
        self.after = settings.get("after", ())
        self.tx = settings.get("tx")
        self.on_commit = settings.get("on_commit")
        if self.tx is not None and self.on_commit is not None:
            raise InvalidOption("An enqueue takes tx or on_commit, not both.")
        self.has_transaction = self.tx is not None or self.on_commit is not None
        self.manifest = manifest.using(storable(settings))
        self.max_payload = min(context.max_payload, manifest.max_payload)
        self._queue = self.manifest.queue
        self._stored_rules = stored_rules
        self._cached: tuple[QueueRules, tuple[str, str] | None, TemplateMaker] | None = None
        self.reads_meta = False  # whether a key comes from meta, as of the last `template_maker`
        if self.after:
            self.check_dependant()

    @property
    def is_for_one_job(self) -> bool:
        """Whether it has an option that makes no sense for jobs that are made later, again and again."""
        return bool(self.custom_id or self.after or self.has_transaction or "at" in self.manifest.settings)

    def check_dependant(self, args: str = "{}", placeholder_tag: str | None = None) -> None:
        """Refuses a job that waits for others if it is deduped, or if a limit's key would come from a placeholder."""
        task = self.manifest.task
        if self.manifest.settings.get("dedupe"):
            raise InvalidOption(f"A call of {task} cannot both wait for other jobs and be deduped. Use dedupe=None.")
        if placeholder_tag is None or not (paths := self.manifest.limit_paths(self._rules())):
            return
        values = read_values(args, {})
        for path in paths:
            if meets(values, path, placeholder_tag):
                raise InvalidOption(f"{task}() has a limit per {path!r}, so that cannot be a future_result.")

    def template_maker(self, parent: Attempt | None) -> TemplateMaker:
        """A function from arguments to the template of a job that `parent` enqueues, or that no handler does."""
        rules = self.context.queues.get(self._queue, self._stored_rules)
        enqueuer = (parent.claim.id, parent.claim.token) if parent else None
        if self._cached:
            cached_rules, cached_enqueuer, make = self._cached
            if cached_rules is rules and cached_enqueuer == enqueuer:
                return make
        if rules.limits and (definition := self.context.find_definition(self.manifest.task)):
            definition.signature.check_paths(self.manifest.limit_paths(rules), final=True)
        make = self._maker(parent, rules)
        self.reads_meta = self.manifest.reads_meta(rules)
        self._cached = rules, enqueuer, make
        return make

    def with_final_meta(self, job: NewJob, parent: Attempt | None) -> NewJob:
        """The job with the keys of its meta as enqueue middleware left it."""
        made = self._maker(parent, self._rules(), read_spec(job.template.spec).meta)(job.args)
        template = job.template._replace(
            keys=made.keys, ordered_gates=made.ordered_gates, dedupe=made.dedupe, parent=made.parent
        )
        return job._replace(template=template)

    def _rules(self) -> QueueRules:
        return self.context.queues.get(self._queue, self._stored_rules)

    def _maker(self, parent: Attempt | None, rules: QueueRules, meta: Mapping[str, str] | None = None) -> TemplateMaker:
        manifest = self.manifest
        if parent:
            # Under the test kit's `running_job`, only the target's app knows what is inherited.
            names = [name for each in (parent.context, self.context) for name in each.defaults.get("inherit", ())]
            batch = [read_spec(member.spec) for member in parent.batch] if names else []
            passed_on = inherited(parent.claim.id, read_spec(parent.claim.spec), names, batch)
            manifest = manifest.using(layered(passed_on, manifest.settings))
        make = (manifest if meta is None else manifest.with_meta(meta)).template_maker(rules)
        if parent and parent.batch and parent.claim.task == manifest.task and manifest.settings.get("dedupe"):
            return _with_member_as_parent(make, manifest, parent.batch)
        return make


def _with_member_as_parent(make: TemplateMaker, manifest: TaskManifest, batch: Sequence[Claim]) -> TemplateMaker:
    """Names as a job's parent the batch member that holds its dedupe key.

    A running job does not absorb the jobs that it enqueues itself, and a store knows only one parent for each job.
    """
    members: dict[Dedupe | None, str] = {}
    for claim in batch:  # its arguments are stored already, and must not be refused
        remake = manifest.with_meta(read_spec(claim.spec).meta).template_maker(_NO_RULES, has_caller=False)
        if dedupe := remake(claim.args).dedupe:
            members[dedupe] = claim.id

    def make_for_member(args: str) -> JobTemplate:
        template = make(args)
        return template._replace(parent=members.get(template.dedupe, template.parent))

    return make_for_member
