"""The dependency resolver: it holds a job until the jobs that it needs have completed, and passes their results on.

A *dependant* waits for its *dependencies*. A *link* joins one such pair. It is *met* when the dependency completes,
which leaves the dependant an *input*: a copy of the result. `links.py` has the records for these.

A store knows nothing of links. It only sets a job's `needs_followup` flag: when the job is stored with `needs`, when
its handler suspends in `gather`, and when it finishes with `has_followup`, as a job with dependants does. Maintenance
sweeps up the flagged jobs and passes them to `run_followups`. One round of *follow-up* goes like this:

1. Save inputs. A dependant that a person ended early still takes its inputs, since the person may retry it later.
2. Take the shortcut. New dependants whose dependencies have all completed are released in one write, and those whose
   dependencies are all unfinished are linked in another. These jobs skip the other steps.
3. Notify dependants. For each link from a flagged job to a dependant, the flagged job's state decides:
   - completed: meet the link, and *release* the dependant (make it ready) if that was its last unmet link.
     `sole_dependants.py` does both at once for a dependant that has no other link;
   - failed or cancelled: *end* the dependant in the same state, and note the cause in its `ended_by`;
   - neither failed nor cancelled, though `ended_by` names it, so it was retried: *revive* the dependant (make it wait).
4. Review each flagged job that is waiting:
   a. write its links;
   b. read its dependencies: meet the links of those that completed, and set `has_followup` on the others;
   c. end it if a dependency failed, was cancelled or is gone; otherwise release it if no link is unmet; otherwise
      leave it waiting, or scheduled for the deadline of its `gather`. That same write clears its flag.
   A job that waits for a signal has no links to check. `inbox.py` reviews it.
5. Cancel the jobs that a cancelled job enqueued with `gather`. If a failed or cancelled job has undo calls, do the
   same, and then begin its undo. `undo_calls.py` has the writes. Step 3 goes on with it as each undo job finishes.
6. Clear the flags of the jobs that are not waiting. The same write enqueues a failed job's `on_failure` handler, notes
   the outcome of a schedule's last job, and deletes a job that a person asked to remove.

Ending or reviving a job that has dependants flags it, so the change travels down a chain one round at a time.
`gather` writes its own links, of a kind that any finish meets: the handler then runs again, and sees the failure.

Any number of processes may do this at once, for the same jobs, and may crash at any point. These rules make it safe:

- Every write is atomic, and checks the version of each job that it patches. A stale write changes nothing.
- A flag is cleared last, under the version that was read. After a crash or a race it stays, and the round is repeated.
- Repeating is harmless. Meeting a link deletes its `need:` record and expects that record, so it happens once.
- Each side writes before it reads the other. The dependant writes its link and `has_followup`, then reads the
  dependency's state. The dependency finishes, then its links are read. So at least one side sees the other.
- A flagged dependant is released or ended only by its own review, since its links may be only partly written.
- A store prunes no job whose retention ended after the oldest flag was set, so a result lasts until it is copied.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from treadle.context import AppContext
from treadle.jobs import controls
from treadle.jobs.outcomes import add_error
from treadle.jobs.spec import read_spec, with_workflow
from treadle.jobs.updates import UpdateRule, apply_and_announce, expect_unchanged, reread, update_with_retry
from treadle.limits.missing_keys import add_missing_keys
from treadle.model.errors import TreadleError
from treadle.model.names import new_id
from treadle.model.stored import to_text
from treadle.schedules.last_run import noting_outcomes
from treadle.stores.types import FINISHED, NEEDS_KEYS, Change, Fields, Micros, NewJob, Patch, Put, StoredJob
from treadle.tasks.manifest import TaskManifest
from treadle.workflows import dependant, inbox, links, sole_dependants, undo_calls
from treadle.workflows.dependant import BrokenDependency
from treadle.workflows.interruptions import interruption_jobs
from treadle.workflows.links import Link
from treadle.workflows.own_jobs import child_of


def run_followups(context: AppContext, jobs: Sequence[StoredJob], now: Micros | None = None) -> set[str]:
    """Runs one round of follow-up. Returns the ids of the jobs that it changed, which may now be flagged.

    `now` is the store's time, if the caller has just read it.
    """
    resolver = DependencyResolver(context, context.store.now() if now is None else now)
    try:
        add_missing_keys(context, [job for job in jobs if job.parked_on == NEEDS_KEYS])
        resolver.run([job for job in jobs if job.parked_on != NEEDS_KEYS])
    except TreadleError:
        raise
    except Exception as error:
        # Some job's stored data is corrupt. Left flagged, that job would hold up all follow-up and all pruning.
        if len(jobs) > 1:
            return {id for job in jobs for id in run_followups(context, [job])}
        [corrupt] = jobs
        context.logger.error("Job %s cannot be read", corrupt.id, exc_info=error)
        fields: Fields = {"needs_followup": False}
        if corrupt.state == "waiting":  # it fails, and the follow-up of that failure ends its dependants
            errors = add_error(corrupt.errors, corrupt.attempt, context.local_now(), type(error).__name__, str(error))
            fields = {"state": "failed", "errors": errors, "needs_followup": corrupt.has_followup}
        context.store.apply(Change([Patch(corrupt.id, corrupt.version, fields)]))
    return resolver.changed


class DependencyResolver:
    """One round of follow-up. `run` lists the steps, which the module's docstring explains."""

    def __init__(self, context: AppContext, now: Micros) -> None:
        self.changed: set[str] = set()  # ids of jobs that may need a follow-up in their turn
        self._context = context
        self._store = context.store
        self._now = now
        # By dependency, the deletions of `dependant:` records that step 3 has finished with. Step 6 writes them.
        self._spent_records: defaultdict[str, list[Put]] = defaultdict(list)
        self._releases: defaultdict[str, list[sole_dependants.Release]] = defaultdict(list)  # step 6 writes these too

    def run(self, flagged: Sequence[StoredJob]) -> None:
        """Does the follow-up of these jobs. A job that changes meanwhile stays flagged for the next round."""
        jobs = [current for job in flagged if (current := self._save_inputs(job))]  # step 1
        resolved = dependant.resolve_new_in_bulk(self._context, jobs)  # step 2
        jobs = [job for job in jobs if job.id not in resolved]
        self._notify_dependants([job for job in jobs if job.has_followup])  # step 3
        undone = [job for job in jobs if undo_calls.is_to_be_undone(job)]
        jobs = [job for job in jobs if not undo_calls.is_to_be_undone(job)]
        for job in jobs:
            if job.state == "waiting":
                self._review(job)  # step 4
            elif job.state == "cancelled" and job.has_followup:
                self._cancel_gathered(job)  # step 5
        undone = [job for job in undone if not self._follow_up_undo(job)]  # step 5
        self._clear_flags([*undone, *(job for job in jobs if job.state != "waiting")])  # step 6

    # Step 1

    def _save_inputs(self, flagged: StoredJob) -> StoredJob | None:
        """Copies the inputs of a job that a person ended, since its dependencies may be pruned before a retry.

        Returns the job as it now is, or None if another process has changed it.
        """
        workflow = read_spec(flagged.spec).workflow
        ended_by_a_person = flagged.state in FINISHED and workflow.unresolved and not workflow.ended_by
        if not ended_by_a_person or flagged.request == "remove":  # a job that is being removed needs no inputs
            return flagged
        if job := self._with_links(flagged):
            list(dependant.check_dependencies(self._context, job))
        return job

    # Step 3

    def _notify_dependants(self, jobs: list[StoredJob]) -> None:
        """Takes the links of many jobs together, about a page at a time, so that a fan-in needs few writes."""
        dependencies = {job.id: job for job in jobs}
        batch: list[Link] = []
        for id in links.with_dependants(self._store, dependencies):
            for page in links.to_dependants(self._store, id):
                batch += page
                if len(batch) >= links.PAGE:
                    self._notify(batch, dependencies)
                    batch = []
        if batch:
            self._notify(batch, dependencies)

    def _notify(self, batch: list[Link], dependencies: dict[str, StoredJob]) -> None:
        released = self._release_sole_dependants(batch, dependencies)
        if not (batch := [link for link in batch if link not in released]):
            return
        met = [link for link in batch if link.is_met_by(dependencies[link.dependency])]
        self._meet(met, dependencies)
        # Race: a dependant begins to wait just now. Read after the links were met, it is either seen waiting here,
        # or its own review is still to come, and finds them met.
        dependants = self._store.get(list({link.dependant for link in batch}), payloads=False)
        for link in batch:
            dependency, job = dependencies[link.dependency], dependants.get(link.dependant)
            # A failed or cancelled dependency keeps its record, by which its retry finds the dependant to revive.
            if dependency.state == "completed" or not job:
                self._spent_records[dependency.id].append(link.delete_dependant_record())
            if not job:
                continue
            if dependency.state in ("failed", "cancelled"):
                if not link.is_met_by(dependency):
                    self._end(job, link, dependency)
            elif dependant.ended_by(job) == dependency.id:
                self._revive(job, dependency)
        candidates = [dependants[id] for id in dict.fromkeys(link.dependant for link in met) if id in dependants]
        gatherers = {link.dependant for link in met if link.kind == "gather"}
        self._update([job for job in candidates if job.id not in gatherers], self._release_if_all_met)
        self._update([job for job in candidates if job.id in gatherers], self._wake_if_all_met)
        for job in filter(undo_calls.is_undoing, candidates):
            self._continue_undo(job)

    def _release_sole_dependants(self, batch: list[Link], dependencies: dict[str, StoredJob]) -> set[Link]:
        """Returns the links that it has dealt with. A few releases are left to step 6, which saves a write."""
        is_few, released = len(batch) <= sole_dependants.PAGE, set()
        for releases in sole_dependants.sole_releases(self._context, batch, dependencies, self._now):
            if is_few or self._apply(sole_dependants.as_change(releases)):
                for each in releases:
                    released.add(link := each.link)
                    self.changed.add(link.dependant)
                    self._spent_records[link.dependency].append(link.delete_dependant_record())
                    if is_few:
                        self._releases[link.dependency].append(each)
        return released

    def _meet(self, batch: list[Link], dependencies: dict[str, StoredJob]) -> None:
        """Meets links from the dependency's side. If another resolver meets one first, it tries again with the rest."""
        while unmet := links.still_unmet(self._store, batch):
            current = links.read_with_payloads(self._store, {link.dependency for link in unmet})
            # Race: a person retried the dependency after it was swept. That flagged it again, for a later round.
            groups = (
                link.meet(dependency)
                for link in unmet
                if (dependency := current.get(link.dependency))
                and dependency.state == dependencies[dependency.id].state
            )
            if all(self._store.apply(Change(puts=puts)) is not None for puts in links.split_by_size(groups)):
                return

    def _release_if_all_met(self, job: StoredJob) -> Patch | None:
        if job.state != "waiting" or undo_calls.is_undoing(job) or links.first_unmet(self._store, job.id):
            return None
        return _restart_review(job) if job.needs_followup else dependant.release(self._context, job, self._now)

    def _wake_if_all_met(self, job: StoredJob) -> Patch | None:
        """Releases a gatherer, which may be scheduled for its deadline instead of waiting."""
        if job.state != "scheduled":
            return self._release_if_all_met(job)
        if job.started_at is None or links.first_unmet(self._store, job.id):
            return None
        return Patch(job.id, job.version, {"state": "ready", "run_at": self._now})

    def _end(self, job: StoredJob | None, link: Link, dependency: StoredJob) -> None:
        """Ends a waiting job because its dependency failed or was cancelled."""
        broken = BrokenDependency(dependency.id, dependency)
        # Race: the dependant was removed, and an unrelated job took its custom id. That job has no `need:` record.
        while job and job.state == "waiting" and links.still_unmet(self._store, [link]):
            patch = _restart_review(job) if job.needs_followup else dependant.end(job, broken, self._now)
            # Race: a person retries the dependency just now. Its follow-up would find nothing to revive yet.
            if self._apply(Change([patch, *expect_unchanged(dependency)])):
                return
            current = self._store.get([job.id, dependency.id], payloads=False)
            if dependency.id not in current or current[dependency.id].version != dependency.version:
                return
            job = current.get(job.id)

    def _revive(self, job: StoredJob | None, retried: StoredJob) -> None:
        """Returns a job to "waiting", now that the dependency that ended it has been retried.

        If another of its dependencies is failed or cancelled, the job stays ended, and `ended_by` passes to that one.
        """
        while job and not job.request and dependant.ended_by(job) == retried.id:
            if job.needs_followup:  # what follows from its end, such as `on_failure`, comes first
                self.changed |= run_followups(self._context, [job])
            elif (other := next(dependant.check_dependencies(self._context, job), None)) and other.job:
                patch = Patch(job.id, job.version, {"spec": with_workflow(job.spec, ended_by=other.id)})
                # Race: a person retries the other dependency just now, while `ended_by` does not name it yet.
                if self._apply(Change([patch, *expect_unchanged(other.job)])):
                    return
            else:
                self._apply(Change([dependant.revive(job)]))
            job = reread(self._context, job.id)

    # Step 4

    def _review(self, flagged: StoredJob) -> None:
        """Decides whether a waiting job ends, goes on waiting, or is released."""
        if wait := inbox.signal_wait(flagged):
            self._apply(Change([inbox.review(self._store, flagged, wait, self._now)]))
            return
        if not (job := self._with_links(flagged)):
            return
        # The list makes it check every page, so that a job which ends has first taken all the inputs that it can.
        if all_broken := list(dependant.check_dependencies(self._context, job)):
            broken = all_broken[0]
            # Race: a person retries the dependency just now. Its follow-up would find nothing to revive yet.
            self._apply(Change([dependant.end(job, broken, self._now), *expect_unchanged(broken.job)]))
        elif link := links.first_unmet(self._store, job.id):
            # Race: another resolver meets this link just now. The flag must then stay, as the link may be the last.
            self._store.apply(Change([dependant.keep_waiting(job)], [link.expect_unmet()]))
        else:
            self._apply(Change([dependant.release(self._context, job, self._now)]))

    def _with_links(self, flagged: StoredJob) -> StoredJob | None:
        """Writes the job's links, and returns the job as it then is. None if another process has changed it."""
        job = dependant.write_links(self._context, flagged)
        return job if job and job.needs_followup and job.state == flagged.state else None

    # Step 5

    def _cancel_gathered(self, job: StoredJob) -> None:
        """Cancels the unfinished jobs that this job's `gather` enqueued. A job that existed already is left alone."""
        for page in links.unmet(self._store, job.id):
            if ids := [link.dependency for link in page if link.kind == "gather"]:
                # Race: the job was retried after it was read, so these may be the children of its new run.
                if (fresh := reread(self._context, job.id)) and fresh.version != job.version:
                    return
                spared = self._store.lookup([links.spared_key(job.id, id) for id in ids])
                retried = str(read_spec(job.spec).workflow.retried)
                ids = [id for id, since in zip(ids, spared, strict=True) if since != retried]
                self._update(list(self._store.get(ids, payloads=False).values()), partial(cancel_child, job.id))

    def _follow_up_undo(self, job: StoredJob) -> bool:
        """Takes a flagged job's undo further. Returns whether it tried a write, after which the flag must stay."""
        self._cancel_gathered(job)  # also for a failed job, whose next run will not use their results
        list(dependant.check_dependencies(self._context, job))
        if change := undo_calls.next_change(self._store, job):
            self._apply(change)
        return change is not None

    def _continue_undo(self, job: StoredJob | None) -> None:
        """Takes a job's undo further, now that a job which it waited for has finished."""
        while job and (change := undo_calls.next_change(self._store, job)) and not self._apply(change):
            job = reread(self._context, job.id)

    # Step 6

    def _clear_flags(self, jobs: list[StoredJob]) -> None:
        """Ends the jobs' follow-up in one write. The version check makes `on_failure` run once for each failure."""
        change = sole_dependants.as_change([each for job in jobs for each in self._releases[job.id]])
        change.puts += noting_outcomes(self._store, jobs)
        for job in jobs:
            if self._missed_a_retry(job):
                change.patches.append(dependant.revive(job))
            elif job.request == "remove" and job.state in FINISHED:
                change.patches.append(Patch(job.id, job.version, None))
            elif job.request == "cancel" and job.state == "failed":  # SQL's cancel came before this follow-up
                fields = controls.carry_out_stop(job, "cancel") | {"needs_followup": job.has_followup}
                change.patches.append(Patch(job.id, job.version, fields))
            else:
                change.patches.append(Patch(job.id, job.version, {"needs_followup": False}))
            change.puts += self._spent_records[job.id]
            if job.state in ("failed", "cancelled"):
                change.jobs += self._on_failure_jobs(job)
        if jobs and not apply_and_announce(self._context, change) and len(jobs) > 1:
            # In halves, or one job that keeps changing would leave all the others flagged.
            self._clear_flags(jobs[: len(jobs) // 2])
            self._clear_flags(jobs[len(jobs) // 2 :])

    def _missed_a_retry(self, job: StoredJob) -> bool:
        """Whether the gathered job whose failure ended this job has been retried already.

        Race: the retry came after `gather` raised but while this job still ran, so step 3 found nothing to revive.
        """
        if not (id := dependant.ended_by(job)) or job.request or read_spec(job.spec).workflow.unresolved:
            return False
        gathered = reread(self._context, id)
        if not gathered or gathered.state in ("failed", "cancelled"):
            return False
        [input] = self._store.lookup([links.input_key(job.id, id)])
        return input is not None

    def _on_failure_jobs(self, job: StoredJob) -> list[NewJob]:
        if not (handler := read_spec(job.spec).on_failure):
            return []
        if "interruption" in handler:
            return interruption_jobs(self._store, job, handler)
        if job.state != "failed":
            return []
        args = handler.get("args") or to_text({handler["parameter"]: job.id})
        return [child_of(self._store, job, TaskManifest(**handler["recipe"]), new_id(), args)]

    # Writes that add to `changed`

    def _apply(self, change: Change) -> bool:
        if landed := apply_and_announce(self._context, change):
            self.changed.update(patch.id for patch in change.patches if patch.fields)
        return landed

    def _update(self, jobs: list[StoredJob], rule: UpdateRule) -> None:
        self.changed.update(patch.id for patch in update_with_retry(self._context, jobs, rule))


def cancel_child(gatherer: str, child: StoredJob) -> Patch | None:
    """The patch that cancels a gathered job, if it is unfinished and the gatherer enqueued it."""
    is_own = child.state not in FINISHED and read_spec(child.spec).parent == gatherer
    if not is_own or not (patch := controls.cancel(child)):
        return None
    # By `ended_by`, the next `gather` of the retried job knows which children to retry with it.
    return patch._replace(fields=(patch.fields or {}) | {"spec": with_workflow(child.spec, ended_by=gatherer)})


def _restart_review(job: StoredJob) -> Patch:
    """The patch that leaves a flagged dependant to its own review.

    Race: a review is under way, and read the links too early. This raises the version, so that review's write is stale.
    """
    return Patch(job.id, job.version, {"needs_followup": True})
