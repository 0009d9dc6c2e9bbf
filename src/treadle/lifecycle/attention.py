"""Acts on jobs that a store has marked as needing attention. Any process may, and a repeat is harmless.

A job's mark is cleared last, under the version that was read. So after a crash or a race, a sweep brings it back.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from treadle.lifecycle import controls, edges, waiting
from treadle.lifecycle.declarations import own_job, stored_rules
from treadle.lifecycle.revise import Rule, commit, revise
from treadle.lifecycle.site import Site
from treadle.model.errors import TreadleError
from treadle.model.names import new_id
from treadle.model.recipe import Recipe
from treadle.model.records import FINISHED, Change, Fields, NewJob, Patch, Put, StoredJob
from treadle.model.spec import amend_spec, read_spec, to_text


def attend(site: Site, jobs: Sequence[StoredJob]) -> set[str]:
    """Returns the jobs that it changed, some of which may need attention in their turn."""
    visit = _Visit(site)
    try:
        visit.attend(jobs)
    except TreadleError:
        raise
    except Exception as error:
        if len(jobs) > 1:
            return {id for job in jobs for id in attend(site, [job])}
        # What the store holds of this job is corrupt. Its mark would hold up all others, and all pruning.
        site.logger.error("Job %s cannot be read", jobs[0].id, exc_info=error)
        fields: Fields = {"state": "failed" if jobs[0].state == "waiting" else jobs[0].state, "attention": False}
        site.store.apply(Change([Patch(jobs[0].id, jobs[0].version, fields)]))
    return visit.changed


def control(site: Site, jobs: Sequence[StoredJob], rule: Rule) -> int:
    """Applies a person's action, and all that follows from it, with no need of a worker. Returns how many changed."""
    landed = revise(site, jobs, partial(_after_attending, site, rule))
    involved = {job.id for job in jobs if job.watched or job.attention or read_spec(job.spec).awaits}
    changed = [patch.id for patch in landed if patch.id in involved]
    while changed:
        marked = [job for job in site.store.get(changed[-edges.PAGE :], payloads=False).values() if job.attention]
        changed[-edges.PAGE :] = attend(site, marked) if marked else ()
    return len(landed)


def _after_attending(site: Site, rule: Rule, job: StoredJob) -> Patch | None:
    """What follows from a job's finish must happen before the job is changed again."""
    while job.attention and job.state in FINISHED and rule(job):
        attend(site, [job])
        if not (found := site.store.get([job.id], payloads=False)):
            return None
        job = found[job.id]
    return rule(job)


class _Visit:
    def __init__(self, site: Site) -> None:
        self.changed: set[str] = set()
        self._site = site
        self._store = site.store
        self._untied: defaultdict[str, list[Put]] = defaultdict(list)  # edges that have served, by parent

    def attend(self, jobs: Sequence[StoredJob]) -> None:
        self._now = self._store.now()
        jobs = [kept for job in jobs if (kept := self._keep_inputs(job))]
        tied = waiting.tie_together(
            self._site, [job for job in jobs if read_spec(job.spec).tied == 0 and not job.errors]
        )
        jobs = [job for job in jobs if job.id not in tied]
        self._tell_dependants([job for job in jobs if job.watched])
        for job in jobs:
            if job.state == "waiting":
                self._review(job)
            elif job.state == "cancelled" and job.watched:
                self._cancel_gathered(job)
        self._unmark([job for job in jobs if job.state != "waiting"])

    def _commit(self, change: Change) -> bool:
        if landed := commit(self._site, change):
            self.changed.update(patch.id for patch in change.patches if patch.fields)
        return landed

    def _tied(self, marked: StoredJob) -> StoredJob | None:
        """None if it has moved on meanwhile."""
        job = waiting.tie(self._site, marked) if read_spec(marked.spec).tied is not None else marked
        return job if job and job.attention and job.state == marked.state else None

    def _keep_inputs(self, marked: StoredJob) -> StoredJob | None:
        """A person may end a job before its first review, and retry it after its parents have been pruned."""
        spec = read_spec(marked.spec)
        if marked.state not in FINISHED or not spec.awaits or spec.ended_by or marked.request:
            return marked
        if job := self._tied(marked):
            list(waiting.obstacles(self._site, job))
        return job

    def _review(self, marked: StoredJob) -> None:
        if not (job := self._tied(marked)):
            return
        if found := list(waiting.obstacles(self._site, job)):
            self._commit(Change([waiting.ended(job, *found[0], self._now), *_unchanged(found[0][1])]))
        elif change := waiting.left_waiting(self._site, job):
            self._store.apply(change)
        else:
            self._commit(Change([waiting.released(self._site, job, self._now)]))

    def _tell_dependants(self, parents: list[StoredJob]) -> None:
        pairs: list[tuple[StoredJob, str, str]] = []
        for parent in parents:
            for page in edges.dependants(self._store, parent.id):
                pairs += [(parent, id, kind) for id, kind in page.items()]
                if len(pairs) >= edges.PAGE:
                    self._tell(pairs)
                    pairs = []
        if pairs:
            self._tell(pairs)

    def _tell(self, pairs: list[tuple[StoredJob, str, str]]) -> None:
        giving = [
            pair
            for pair in pairs
            if pair[0].state == "completed" or (pair[2] == "gather" and pair[0].state in FINISHED)
        ]
        self._deliver(giving)
        # Read after the delivery: a dependant that begins to wait later finds it by itself.
        found = self._store.get(list({id for _, id, _ in pairs}), payloads=False)
        for parent, id, kind in pairs:
            if parent.state == "completed" or id not in found:
                self._untied[parent.id].append(edges.untie(parent.id, id))
            if id not in found:
                continue
            if parent.state not in ("failed", "cancelled"):
                if waiting.ended_by(found[id]) == parent.id:
                    self._revive(found[id], parent)
            elif kind != "gather":
                self._end(found[id], parent)
        served = [found[id] for id in {id: None for _, id, _ in giving} if id in found]
        self.changed.update(patch.id for patch in revise(self._site, served, self._let_go))

    def _deliver(self, pairs: list[tuple[StoredJob, str, str]]) -> None:
        while pairs:
            kinds = self._store.lookup([edges.need_key(id, parent.id) for parent, id, _ in pairs])
            owed = [(parent.id, id, kind) for (parent, id, _), kind in zip(pairs, kinds, strict=True) if kind]
            whole = edges.read_whole(self._store, {parent for parent, _, _ in owed})
            # One that has moved on since it was marked is marked again.
            seen = {parent.id: parent.state for parent, _, _ in pairs}
            owed = [each for each in owed if each[0] in whole and whole[each[0]].state == seen[each[0]]]
            loads = edges.loads(edges.delivery(id, parent, kind, whole[parent]) for parent, id, kind in owed)
            if all(self._store.apply(Change(puts=puts)) is not None for puts in loads):
                return

    def _let_go(self, job: StoredJob) -> Patch | None:
        if job.state != "waiting" or waiting.has_unmet_needs(self._site, job):
            return None
        if job.attention:  # whoever is reviewing it may have counted its needs too early, and must do so again
            return Patch(job.id, job.version, {"attention": True})
        return waiting.released(self._site, job, self._now)

    def _end(self, job: StoredJob | None, parent: StoredJob) -> None:
        # With no such need, it is another job that took a removed dependant's custom id.
        while job and job.state == "waiting" and self._store.lookup([edges.need_key(job.id, parent.id)])[0]:
            # A marked one is left to its review, which first takes the other parents' results.
            again = Patch(job.id, job.version, {"attention": True})
            patch = again if job.attention else waiting.ended(job, parent.id, parent, self._now)
            if self._commit(Change([patch, *_unchanged(parent)])):
                return
            found = self._store.get([job.id, parent.id], payloads=False)
            if parent.id not in found or found[parent.id].version != parent.version:
                return
            job = found.get(job.id)

    def _revive(self, job: StoredJob, parent: StoredJob) -> None:
        """Unless another parent is in its way, which is then the one whose retry will."""
        while not job.request and waiting.ended_by(job) == parent.id:
            if job.attention:
                self.changed |= attend(self._site, [job])
            elif (obstacle := next(waiting.obstacles(self._site, job), None)) and obstacle[1]:
                patch = Patch(job.id, job.version, {"spec": amend_spec(job.spec, ended_by=obstacle[0])})
                if self._commit(Change([patch, *_unchanged(obstacle[1])])):
                    return
            else:
                self._commit(Change([_revived(job)]))
            if not (found := self._store.get([job.id], payloads=False)):
                return
            job = found[job.id]

    def _cancel_gathered(self, job: StoredJob) -> None:
        def cancel(child: StoredJob) -> Patch | None:
            if (
                child.state in FINISHED
                or read_spec(child.spec).parent != job.id
                or not (patch := controls.cancel(child))
            ):
                return None
            return patch._replace(fields=(patch.fields or {}) | {"spec": amend_spec(child.spec, ended_by=job.id)})

        for page in edges.needs(self._store, job.id):
            if ids := [id for id, kind in page.items() if kind == "gather"]:
                children = list(self._store.get(ids, payloads=False).values())
                self.changed.update(patch.id for patch in revise(self._site, children, cancel))

    def _unmark(self, jobs: list[StoredJob]) -> None:
        change = Change()
        for job in jobs:
            removed = job.request == "remove" and job.state in FINISHED
            patch = Patch(job.id, job.version, None if removed else {"attention": False})
            change.patches.append(_revived(job) if self._missed_a_retry(job) else patch)
            change.puts += self._untied[job.id]
            if job.state == "failed":
                change.jobs += self._on_failure(job)
        if jobs and not commit(self._site, change) and len(jobs) > 1:
            self._unmark(jobs[: len(jobs) // 2])
            self._unmark(jobs[len(jobs) // 2 :])

    def _missed_a_retry(self, job: StoredJob) -> bool:
        """Whether the gathered child that ended it was retried while its handler was still unwinding."""
        if not (id := waiting.ended_by(job)) or job.request or read_spec(job.spec).awaits:
            return False
        child = self._store.get([id], payloads=False).get(id)
        if not child or child.state in ("failed", "cancelled"):
            return False
        return self._store.lookup([edges.input_key(job.id, child.id)])[0] is not None

    def _on_failure(self, job: StoredJob) -> list[NewJob]:
        spec = read_spec(job.spec)
        if not (handler := spec.on_failure):
            return []
        recipe = Recipe(**handler["recipe"]).using({"parent": job.id, **spec.passed_on})
        args = handler.get("args") or to_text({handler["parameter"]: job.id})
        return [own_job(recipe, stored_rules(self._store, recipe.queue), new_id(), args)]


def _revived(job: StoredJob) -> Patch:
    fields: Fields = {"state": "waiting", "attempt": 0, "attention": True}
    return Patch(job.id, job.version, fields | {"spec": amend_spec(job.spec, ended_by=None)})


def _unchanged(job: StoredJob | None) -> list[Patch]:
    return [Patch(job.id, job.version, {})] if job else []
