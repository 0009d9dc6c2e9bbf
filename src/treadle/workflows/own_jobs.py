"""The jobs that follow-up enqueues for a job that has ended: its `on_failure` handler and its undo calls."""

from treadle.jobs.spec import read_spec
from treadle.model.constants import TASKS
from treadle.stores.protocol import Store
from treadle.stores.types import NewJob, StoredJob
from treadle.tasks.declarations import own_job, stored_rules
from treadle.tasks.manifest import TaskManifest
from treadle.tasks.settings import Settings, inherited, layered

# Tracers carry these in enqueue middleware, which follow-up does not run.
_TRACE_META = "traceparent", "tracestate", "baggage", "sentry-trace", "sentry-baggage"


def child_of(store: Store, parent: StoredJob, manifest: TaskManifest, id: str, args: str) -> NewJob:
    """The job for a call that `parent` stored earlier, under the limits of today."""
    if newer := TaskManifest.load(*store.lookup([(TASKS, manifest.task)])):
        manifest = manifest.with_limits_of(newer)  # the parent outlives the code that stored the call
    # The manifests say what is inherited, since this process may have none of the app's code.
    names = [*(newer or manifest).settings.get("inherit", ()), *_TRACE_META]
    passed_on = inherited(parent.id, read_spec(parent.spec), names)
    manifest = manifest.using(
        layered(passed_on, Settings(meta=own)) if (own := manifest.settings.get("meta")) else passed_on
    )
    return own_job(manifest, stored_rules(store, manifest.queue), id, args)
