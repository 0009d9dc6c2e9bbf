"""The dependant's side of the resolver: writing its links, checking its dependencies, and releasing or ending it.

`resolver.py` has the algorithm, and the step numbers here refer to it. A write that turns out stale is dropped
wherever the job still has `needs_followup`, since the next sweep returns that job.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from treadle.context import AppContext
from treadle.jobs.controls import reopened_spec
from treadle.jobs.outcomes import DEPENDENCY_CANCELLED, DEPENDENCY_FAILED, add_error, raised_by_gather, read_errors
from treadle.jobs.spec import read_spec, with_workflow
from treadle.jobs.unstored import why_unstored
from treadle.jobs.updates import apply_and_announce, expect_unchanged, reread, update_with_retry
from treadle.model.constants import TASKS
from treadle.stores.types import FINISHED, Change, Fields, Micros, Patch, Put, StoredJob
from treadle.tasks.manifest import TaskManifest
from treadle.workflows import links
from treadle.workflows.links import Link, LinkKind
from treadle.workflows.placeholder import fill, placeholder_text

_BULK_MAX_DEPENDENCIES = 20  # of one job
BULK_MAX_RESULT_CHARS = 16_384  # since one write copies the result into many jobs


class BrokenDependency(NamedTuple):
    """A dependency that failed, was cancelled or was deleted, so that its dependant cannot run."""

    id: str
    job: StoredJob | None  # None if it was deleted


# Step 2: new dependants, in bulk.


def resolve_new_in_bulk(context: AppContext, jobs: Sequence[StoredJob]) -> set[str]:
    """Does the whole follow-up of new dependants in two common cases, with one write for each case.

    Returns the ids of the jobs that it dealt with. This is only a shortcut: a review gives any job the same outcome,
    but takes several writes for each job, which makes a wide fan-out many times slower.
    """
    store = context.store
    ids = [job.id for job in jobs if _is_unlinked(job) and not job.errors]
    new = [
        job
        for job in links.read_with_payloads(store, ids).values()
        if job.state == "waiting" and _is_unlinked(job) and len(job.needs) <= _BULK_MAX_DEPENDENCIES
    ]
    if not new:
        return set()
    dependencies = store.get(list({id for job in new for id in job.needs}), payloads=False)
    completed = {id for id, dependency in dependencies.items() if dependency.state == "completed"}
    unfinished = {id for id, dependency in dependencies.items() if dependency.state not in FINISHED}
    released = _release_in_bulk(context, [job for job in new if completed.issuperset(job.needs)])
    return released | _link_in_bulk(context, [job for job in new if unfinished.issuperset(job.needs)], dependencies)


def _is_unlinked(job: StoredJob) -> bool:
    return read_spec(job.spec).workflow.linked == 0


def _release_in_bulk(context: AppContext, jobs: list[StoredJob]) -> set[str]:
    """Releases jobs whose dependencies have all completed. Such jobs need no links."""
    ids = list({id for job in jobs for id in job.needs})[: links.PAGE]
    results = {
        id: result
        for id, dependency in links.read_with_payloads(context.store, ids).items()
        if dependency.state == "completed" and len(result := dependency.result or "null") < BULK_MAX_RESULT_CHARS
    }
    jobs = [job for job in jobs if all(id in results for id in job.needs)]
    if not jobs:
        return set()
    now = context.store.now()
    patches = [release_with(context, job, [results[id] for id in job.needs], now) for job in jobs]
    return {job.id for job in jobs} if apply_and_announce(context, Change(patches)) else set()


def _link_in_bulk(context: AppContext, jobs: list[StoredJob], dependencies: dict[str, StoredJob]) -> set[str]:
    """Links jobs whose dependencies are all unfinished, and leaves them waiting."""
    if not jobs:
        return set()
    # Race: a dependency finishes before this write, with no link to follow. So each one's version is checked.
    patches = {
        id: Patch(id, dependencies[id].version, {} if dependencies[id].has_followup else {"has_followup": True})
        for job in jobs
        for id in job.needs
    }
    puts = []
    for job in jobs:
        fields: Fields = {"spec": with_workflow(job.spec, linked=None), "needs_followup": False}
        if as_dependency := patches.get(job.id):  # in a chain a job is both, and a Change may name it only once
            fields |= as_dependency.fields or {}
        patches[job.id] = Patch(job.id, job.version, fields)
        puts += _create_links(job, job.needs)
    if context.store.apply(Change(list(patches.values()), puts)) is not None:
        return {job.id for job in jobs}
    if not (half := len(jobs) // 2):
        return set()
    # In halves, each read afresh, or a claim of a chain's first job would leave every other job to its own review.
    return resolve_new_in_bulk(context, jobs[:half]) | resolve_new_in_bulk(context, jobs[half:])


# Step 4a: writing the links.


def write_links(context: AppContext, job: StoredJob) -> StoredJob | None:
    """Writes the links that the job still lacks. Returns the job as it then is, or None if another process changed it.

    Each page lands with the job's count of written links. So neither a crash nor a second resolver writes a page
    twice, which would turn a link that was met in between back into an unmet one.
    """
    if read_spec(job.spec).workflow.linked is None:
        return job
    if not (with_needs := context.store.get([job.id]).get(job.id)):
        return None
    needs = with_needs.needs
    while (start := read_spec(job.spec).workflow.linked) is not None:
        end = start + links.PAGE
        count = Patch(job.id, job.version, {"spec": with_workflow(job.spec, linked=end if end < len(needs) else None)})
        if context.store.apply(Change([count], _create_links(job, needs[start:end]))) is None:
            return None
        if not (fresh := reread(context, job.id)):
            return None
        job = fresh
    return job


def _create_links(job: StoredJob, dependencies: Sequence[str]) -> list[Put]:
    # Dedupe can make one job both a placeholder's dependency and an `after`. So with any placeholder, all give results.
    kind: LinkKind = "result" if read_spec(job.spec).workflow.placeholder_tag else "after"
    return [put for id in dict.fromkeys(dependencies) for put in Link(id, job.id, kind).create()]


# Step 4b: checking the dependencies.


def check_dependencies(context: AppContext, job: StoredJob) -> Iterator[BrokenDependency]:
    """Meets each of the job's links that can be met now, and makes sure that the other dependencies will notify it.

    It works through a page of links at a time, as it is iterated, and yields the first broken dependency of each page
    that has one. It stops early if the job has changed, in which case the caller's own write will be stale too.
    """
    return check_links(context, job, links.unmet(context.store, job.id))


def check_links(context: AppContext, job: StoredJob, pages: Iterable[list[Link]]) -> Iterator[BrokenDependency]:
    """Does what `check_dependencies` does, for only these unmet links of the job."""
    for page in pages:
        while page:
            dependencies = context.store.get([link.dependency for link in page], payloads=False)
            # Race: a dependency finishes just before it is subscribed to, and notifies nobody. So read it again.
            if not _subscribe(context, page, dependencies):
                # Inputs are taken even if the job is about to end. By its revival, their jobs may have been pruned.
                if _meet(context, job, [link for link in page if link.is_met_by(dependencies.get(link.dependency))]):
                    if broken := _first_broken(page, dependencies):
                        yield broken
                    break
                if not (fresh := reread(context, job.id)) or fresh.version != job.version:
                    return
            page = links.still_unmet(context.store, page)


def _subscribe(context: AppContext, page: list[Link], dependencies: dict[str, StoredJob]) -> bool:
    """Gives `has_followup` and a `dependant:` record to the dependencies that lack one. Returns whether any did."""
    if any(map(_set_has_followup, dependencies.values())):
        update_with_retry(context, list(dependencies.values()), _set_has_followup)
        return True
    # Race: a dependency is removed, and a new job takes its custom id. The new job has no `dependant:` record.
    pending = [link for link in page if (job := dependencies.get(link.dependency)) and job.state != "completed"]
    records = context.store.lookup([link.dependant_key for link in pending]) if pending else []
    missing = [link for link, record in zip(pending, records, strict=True) if not record]
    if missing:
        unchanged = expect_unchanged(*(dependencies[link.dependency] for link in missing))
        context.store.apply(Change(unchanged, [put for link in missing for put in link.restore_dependant_record()]))
    return bool(missing)


def _set_has_followup(dependency: StoredJob) -> Patch | None:
    """A failed or cancelled dependency gets the flag too, since a person may retry it."""
    if dependency.has_followup or dependency.state == "completed":
        return None
    return Patch(dependency.id, dependency.version, {"has_followup": True})


def _meet(context: AppContext, job: StoredJob, ready: list[Link]) -> bool:
    """Meets links from the dependant's side. False if the job, a link or a dependency has changed since it was read."""
    dependencies = links.read_with_payloads(context.store, [link.dependency for link in ready])
    groups = []
    for link in ready:
        dependency = dependencies.get(link.dependency)
        if not link.is_met_by(dependency):  # it was retried or deleted between the two reads
            return False
        puts = link.meet(dependency)
        if not dependency or dependency.state == "completed":
            puts.append(link.delete_dependant_record())
        groups.append(puts)
    # Race: another resolver finishes this review first and clears `needs_followup`. If the job's last link were met
    # after that, nobody would release the job. So the job's version is checked.
    writes = (Change(expect_unchanged(job), puts) for puts in links.split_by_size(groups))
    return all(context.store.apply(change) is not None for change in writes)


def _first_broken(page: list[Link], dependencies: dict[str, StoredJob]) -> BrokenDependency | None:
    for link in page:
        dependency = dependencies.get(link.dependency)
        if (not dependency or dependency.state in FINISHED) and not link.is_met_by(dependency):
            return BrokenDependency(link.dependency, dependency)
    return None


# Step 4c: the patches that release, end and revive a dependant. Step 3 uses them too.


def release(context: AppContext, job: StoredJob, now: Micros) -> Patch:
    """The patch that lets a job run once all its links are met, with its inputs in place of its placeholders."""
    if read_spec(job.spec).workflow.placeholder_tag and (with_args := context.store.get([job.id]).get(job.id)):
        inputs = links.read_inputs(context.store, job.id, list(with_args.needs))
        results = [input.result if input else "null" for input in inputs]
        return release_with(context, job._replace(args=with_args.args, needs=with_args.needs), results, now)
    return release_with(context, job, [], now)


def release_with(context: AppContext, job: StoredJob, results: list[str], now: Micros) -> Patch:
    """The patch that releases a job with these results, in the order of its `needs`.

    It fails the job if a result has no value, or they are too large.
    """
    fields: Fields = {
        "state": "ready" if job.run_at <= now else "scheduled",
        "run_at": max(job.run_at, now),
        "spec": with_workflow(job.spec, unresolved=False, placeholder_tag=None, linked=None),
        "needs_followup": False,
    }
    if tag := read_spec(job.spec).workflow.placeholder_tag:
        for position, result in enumerate(results):
            reason = why_unstored(result, f"Job {job.needs[position]}")
            if reason and placeholder_text(tag, position) in job.args:
                return _fail(job, "ResultNotStored", reason, now)
        fields["args"] = fill(job.args, tag, results.__getitem__)
        if (size := len(fields["args"].encode())) > context.max_payload and size > (
            limit := _max_payload(context, job)
        ):
            message = f"With the results that it needs, its arguments exceed max_payload, {limit} bytes."
            return _fail(job, "PayloadTooLarge", message, now)
    return Patch(job.id, job.version, fields)


def _fail(job: StoredJob, error: str, message: str, now: Micros) -> Patch:
    errors = add_error(job.errors, job.attempt, now, error, message)
    return Patch(job.id, job.version, {"state": "failed", "errors": errors, "needs_followup": job.has_followup})


def _max_payload(context: AppContext, job: StoredJob) -> int:
    """The limit of the job's own app, since any process may release it, the command line too."""
    if not context.find_definition(job.task) and (
        manifest := TaskManifest.load(*context.store.lookup([(TASKS, job.task)]))
    ):
        return manifest.max_payload
    return context.max_payload


def end(job: StoredJob, broken: BrokenDependency, now: Micros) -> Patch:
    """The patch that fails a job whose dependency failed, or cancels one whose dependency was cancelled or removed."""
    dependency = broken.job
    named = f"It needs job {broken.id}" + (f" of {dependency.task}" if dependency else "")
    # A job with dependants of its own needs a follow-up in its turn, which ends them.
    fields: Fields = {"spec": with_workflow(job.spec, ended_by=broken.id), "needs_followup": job.has_followup}
    if dependency and dependency.state == "failed":
        message = f"{named}, which failed.{_first_cause(dependency)}"
        errors = add_error(job.errors, job.attempt, now, DEPENDENCY_FAILED, message)
        return Patch(job.id, job.version, fields | {"state": "failed", "errors": errors})
    what = "cancelled" if dependency and dependency.request != "remove" else "removed"
    errors = add_error(job.errors, job.attempt, now, DEPENDENCY_CANCELLED, f"{named}, which was {what}.")
    return Patch(job.id, job.version, fields | {"state": "cancelled", "errors": errors})


def _first_cause(failed: StoredJob) -> str:
    """Names the error that began a chain of failures, so that the message does not grow with each job of the chain."""
    if not (errors := read_errors(failed.errors)):
        return ""
    last = errors[-1]
    if last.type == DEPENDENCY_FAILED:
        _, label, cause = last.message.partition(" Cause: ")
        return label + cause
    return f" Cause: {last.type}: {last.message}"


def keep_waiting(job: StoredJob) -> Patch:
    """The patch that ends the review of a job with an unmet link. A gather's deadline becomes the job's due time."""
    if (deadline := read_spec(job.spec).workflow.gather_deadline) is None:
        return Patch(job.id, job.version, {"needs_followup": False})
    spec = with_workflow(job.spec, gather_deadline=None)
    return Patch(job.id, job.version, {"needs_followup": False, "state": "scheduled", "run_at": deadline, "spec": spec})


def revive(job: StoredJob) -> Patch:
    """The patch that returns an ended job to "waiting", with fresh attempts, for another review."""
    spec = with_workflow(reopened_spec(job), ended_by=None)
    return Patch(job.id, job.version, {"state": "waiting", "attempt": 0, "needs_followup": True, "spec": spec})


def ended_by(job: StoredJob) -> str | None:
    """The id of the dependency that ended this job, and whose retry therefore revives it. None if there is none."""
    workflow = read_spec(job.spec).workflow
    if job.state not in ("failed", "cancelled") or not workflow.ended_by or workflow.has_undo:
        return None
    if workflow.unresolved:
        return workflow.ended_by
    # The job has run, so it was `gather` that set `ended_by`, before it raised. The handler may have caught that
    # error and failed for a reason of its own, so the gathered job counts only if the last error is that one.
    ended_with_it = raised_by_gather(job.errors)
    if ended_with_it is None:  # an error that 0.1.0 stored has no note, and its wording is fixed
        ended_with_it = any(
            last.type in ("JobFailed", "JobCancelled") and last.message.startswith(f"Job {workflow.ended_by} of ")
            for last in read_errors(job.errors)[-1:]
        )
    return workflow.ended_by if ended_with_it else None
