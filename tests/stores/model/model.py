"""The store contract in the plainest Python: no indexes, no parking, and a scan for every question."""

from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction

from treadle.model.constants import DEFAULT_ATTEMPTS
from treadle.stores.types import (
    COST_PREFIX,
    EXEMPT,
    FINISHED,
    MIN_KEEP,
    RESERVATION_GRACE,
    STARTED_PLACES,
    ClaimRequest,
    Enqueued,
    Fields,
    JobTemplate,
    LimitRule,
    Micros,
    NewJob,
    OrderedGate,
    Outcome,
    State,
    StopRequest,
)

LACKS_A_KEY = "lacks a key"  # the obstacle of a job that has no other, and has yet to be parked for it
MAY_BE_RESERVED = "may be reserved"  # the obstacle of a job that a store may either start or hold


@dataclass
class ModelJob:
    """A job as the model keeps it.

    Each field but the last three is compared with the store's field of the same name.
    """

    id: str
    task: str
    queue: str
    state: State
    args: str
    keys: tuple[tuple[str, str], ...]
    enqueued_at: Micros
    run_at: Micros
    expires_at: Micros | None
    attempt: int = 0
    started_at: Micros | None = None
    finished_at: Micros | None = None
    holder: str | None = None
    token: str | None = None
    request: StopRequest | None = None
    needs_followup: bool = False

    template: JobTemplate = JobTemplate("")  # noqa: RUF009
    seq: int = 0
    permits: tuple[str, ...] = ()

    def cost(self, rule: LimitRule) -> int:
        return int(dict(self.keys).get(COST_PREFIX + rule["name"], 1)) if "cost" in rule else 1


class Model:
    """What a store must hold after the same calls."""

    def __init__(self, now: Micros) -> None:
        self.now = now
        self.seq = 0
        self.jobs: dict[str, ModelJob] = {}
        self.keys: dict[str, ModelJob] = {}
        self.ordered_gates: dict[str, dict[str, int]] = defaultdict(dict)  # each job's place
        self.paused: set[str] = set()
        self.limits: dict[str, list[LimitRule]] = {}
        self.overrides: dict[str, int] = {}
        self.gate_pauses: dict[str, Micros] = {}
        self.starts: dict[str, list[tuple[Micros, int]]] = defaultdict(list)  # of each rate's gate, with their costs
        self.refused: dict[str, dict[str, Micros]] = defaultdict(dict)  # until when each job may have a gate reserved
        self.turns: dict[str, dict[str, int]] = defaultdict(dict)  # how often a reservation may yet pass to each job
        self.ranks: dict[str, Fraction] = {}  # of each fair rule's gates; its front is under its own name
        self.leases: dict[str, Micros] = {}
        self.followups: dict[str, Micros] = {}
        self.parked_for_keys: set[str] = set()  # the one kind of parking that the contract defines

    def enqueue(self, new: NewJob) -> Enqueued:
        template = new.template
        if new.id in self.jobs:
            return Enqueued(new.id, False)
        run_at = self.now + template.delay
        expires_at = None if template.expires is None else run_at + template.expires
        if template.dedupe and (holder := self.key_holder(template.dedupe.key)) and self._absorbs(holder, template):
            if holder.expires_at is not None:
                holder.expires_at = expires_at and max(expires_at, holder.expires_at)
            self._absorb(holder, new, run_at)
            return Enqueued(holder.id, False)
        self.seq += 1
        job = ModelJob(
            new.id,
            template.task,
            template.queue,
            self._due(run_at),
            new.args,
            template.keys,
            self.now,
            run_at,
            expires_at,
        )
        job.template, job.seq = template, self.seq
        self.jobs[job.id] = job
        if template.dedupe:
            self.keys[template.dedupe.key] = job
        for ordered in template.ordered_gates:
            self.ordered_gates[ordered.gate][job.id] = job.seq
        return Enqueued(job.id, True)

    def front(self, gate: str) -> str | None:
        places = self.ordered_gates[gate]
        return min(places, key=places.__getitem__, default=None)

    def _join_at_the_back(self, job: ModelJob, gate: str) -> None:
        self.seq += 1
        self.ordered_gates[gate][job.id] = self.seq

    def _put_ahead(self, id: str) -> None:
        """Puts a job ahead of all that have not started, in each of its ordered gates."""
        self.seq += 1
        for places in self.ordered_gates.values():
            if id in places:
                places[id] = STARTED_PLACES + self.seq

    def _started_in_its_place(self, job: ModelJob, gate: str) -> bool:
        """A ready job that rejoined at the back started in an earlier place, if at all."""
        place = self.ordered_gates[gate][job.id]
        return job.started_at is not None and place > 0 and (job.state != "ready" or place == job.seq)

    def _replace_ordered_gates(self, job: ModelJob, gates: tuple[OrderedGate, ...]) -> None:
        had = {gate: places.pop(job.id) for gate, places in self.ordered_gates.items() if job.id in places}
        wanted = [gate for gate, skip in gates if job.state not in FINISHED or (job.state == "failed" and not skip)]
        place, joined = max(had.values(), default=job.seq), [gate for gate in wanted if gate not in had]
        for gate in joined:
            if (front := self.front(gate)) and self._started_in_its_place(self.jobs[front], gate):
                self._put_ahead(front)
        if joined and place < 0:
            had, place = {}, job.seq
        for gate in wanted:
            self.ordered_gates[gate][job.id] = had.get(gate, place)
        if joined and job.state == "running":
            self._put_ahead(job.id)
        job.template = job.template._replace(ordered_gates=gates)

    def key_holder(self, key: str) -> ModelJob | None:
        job = self.keys.get(key)
        frees = job and job.template.dedupe and job.template.dedupe.frees
        return None if job and isinstance(frees, int) and job.enqueued_at + frees <= self.now else job

    def _absorbs(self, job: ModelJob, new: JobTemplate) -> bool:
        is_apart = (job.queue, job.task) != (new.queue, new.task) and job.template.ordered_gates != new.ordered_gates
        return not (self._is_ending(job) or (new.dedupe.replace and is_apart))

    def _is_ending(self, job: ModelJob) -> bool:
        """Whether the job is bound to end in a way that frees its key."""
        if job.request == "fail":
            return isinstance(job.template.dedupe.frees, str)
        return bool(job.request) or (job.expires_at is not None and job.expires_at <= self.now)

    def _due(self, run_at: Micros) -> State:
        return "ready" if run_at <= self.now else "scheduled"

    def _absorb(self, job: ModelJob, new: NewJob, run_at: Micros) -> None:
        dedupe = new.template.dedupe
        assert dedupe
        if job.started_at is not None or isinstance(dedupe.frees, int):
            return
        before = job.keys, job.state
        if dedupe.replace:
            job.args, job.keys = new.args, new.template.keys
            gates = new.template.ordered_gates
            if gates != job.template.ordered_gates:
                for ordered in job.template.ordered_gates:
                    del self.ordered_gates[ordered.gate][job.id]
                for ordered in gates:
                    self._join_at_the_back(job, ordered.gate)
                job.template = job.template._replace(ordered_gates=gates)
                self.parked_for_keys.discard(job.id)
            if dedupe.max_wait is not None:
                run_at = min(run_at, job.enqueued_at + dedupe.max_wait)
        else:
            run_at = min(run_at, job.run_at)
        job.run_at, job.state = run_at, self._due(run_at)
        if (job.keys, job.state) != before:
            self.parked_for_keys.discard(job.id)

    def _free_key(self, job: ModelJob, *kinds: str) -> None:
        """Frees the job's key if it is of one of these kinds, or of any if none is given."""
        dedupe = job.template.dedupe
        if dedupe and self.keys.get(dedupe.key) is job and (not kinds or dedupe.frees in kinds):
            del self.keys[dedupe.key]

    def _set_followup(self, job: ModelJob, needs_followup: bool = True) -> None:
        job.needs_followup = needs_followup
        if needs_followup:
            self.followups.setdefault(job.id, self.now)
        else:
            self.followups.pop(job.id, None)

    def _move(self, job: ModelJob, state: State) -> None:
        job.state, job.holder, job.permits = state, None, ()
        job.finished_at = self.now if state in FINISHED else None
        if state in FINISHED:
            job.expires_at = None
            self._free_key(job, *(() if state == "cancelled" else ("started", "finished")))
            if job.template.has_followup:
                self._set_followup(job)
        for gate, skip_failed in job.template.ordered_gates:
            ordered = self.ordered_gates[gate]
            if state not in FINISHED and job.id not in ordered:
                self._join_at_the_back(job, gate)
            elif state in FINISHED and (state != "failed" or skip_failed) and job.id in ordered:
                del ordered[job.id]

    def lands(self, outcome: Outcome) -> bool:
        job = self.jobs.get(outcome.id)
        return job is not None and (job.state, job.token) == ("running", outcome.token)

    def settle(self, outcome: Outcome) -> dict[tuple[str, str], State | None]:
        """Lands an outcome, and returns what the store must report as overruled."""
        job = self.jobs[outcome.id]
        if job.request:
            self._move(job, "failed" if job.request == "fail" else "cancelled")
            if job.request == "remove":
                self._set_followup(job)
            else:
                job.request = None
            return {(job.id, outcome.token): job.state}
        self._move(job, outcome.state)
        job.attempt -= outcome.refund
        if outcome.state in ("scheduled", "retrying"):
            job.run_at = self.now + outcome.delay
        elif outcome.state == "waiting":
            self._set_followup(job)
        return {}

    def patch(self, job: ModelJob, fields: Fields | None) -> None:
        if fields is None or fields.keys() & {"keys", "ordered_gates", "queue", "state"}:
            self.parked_for_keys.discard(job.id)
        if fields is None:
            self._move(job, "cancelled")
            self._set_followup(job, False)
            del self.jobs[job.id]
            return
        for name in fields.keys() - {"state", "needs_followup", "ordered_gates"}:
            setattr(job, name, dict(fields)[name])
        if "ordered_gates" in fields:
            self._replace_ordered_gates(job, fields["ordered_gates"])
        if "state" in fields:
            if job.state == "running":
                job.token = None
            self._move(job, fields["state"])
        if "needs_followup" in fields:
            self._set_followup(job, fields["needs_followup"])

    def promote(self) -> None:
        for job in self.jobs.values():
            if job.state in ("scheduled", "retrying") and job.run_at <= self.now:
                job.state = "ready"

    def rules(self, job: ModelJob) -> list[LimitRule]:
        return self.limits.get(f"task:{job.task}", []) + self.limits.get(f"queue:{job.queue}", [])

    def lacks_a_key(self, job: ModelJob) -> bool:
        keys, ordered_gates = dict(job.keys), dict(job.template.ordered_gates)
        for rule in self.rules(job):
            name = rule["name"]
            if rule.get("kind") == "ordered":
                if name not in ordered_gates and keys.get(name) != EXEMPT:
                    return True
            elif rule["keyed"] and name not in keys:
                return True
        return any(self._lacks_a_cost(job, gate, rule) for gate, rule in self.gates(job).items())

    def _lacks_a_cost(self, job: ModelJob, gate: str, rule: LimitRule) -> bool:
        """Whether the rule has costs, and the job has none that could ever fit."""
        return "cost" in rule and (
            COST_PREFIX + rule["name"] not in dict(job.keys)
            or job.cost(rule) > (rule["burst"] or self._max(gate, rule))
        )

    def park_for_keys(self, job: ModelJob) -> None:
        self.parked_for_keys.add(job.id)
        self._set_followup(job)

    def gates(self, job: ModelJob) -> dict[str, LimitRule]:
        keys = dict(job.keys)
        return {
            f"{rule['name']}#{keys[rule['name']]}" if rule["keyed"] else rule["name"]: rule
            for rule in self.rules(job)
            if keys.get(rule["name"], EXEMPT if rule["keyed"] else None) != EXEMPT
        }

    def held(self, gate: str) -> int:
        return sum(gate in job.permits for job in self.jobs.values())

    def _max(self, gate: str, rule: LimitRule) -> int:
        return self.overrides.get(gate, self.overrides.get(rule["name"], rule["max"]))

    def _room(self, gate: str, rule: LimitRule, at: Micros) -> Fraction | int:
        most, period, burst = self._max(gate, rule), rule["period"], rule["burst"]
        if period is None:
            return most - self.held(gate)
        if burst is None:
            return most - sum(cost for start, cost in self.starts[gate] if start > at - period)
        tokens, last = Fraction(burst), 0
        for time, cost in [*self.starts[gate], (at, 0)]:
            tokens, last = min(Fraction(burst), tokens + Fraction((time - last) * most, period)) - cost, time
        return tokens

    def _is_shut(self, gate: str, rule: LimitRule, job: ModelJob, at: Micros) -> bool:
        if any(self.gate_pauses.get(name, 0) > at for name in (gate, rule["name"])):
            return True
        if "kind" in rule or self._lacks_a_cost(job, gate, rule):
            return False
        return self._room(gate, rule, at) < job.cost(rule)

    def note_refusals(self, request: ClaimRequest) -> None:
        """Notes each job that a gate with costs would refuse now. Which of them reserves it is the store's choice."""
        for job in self.jobs.values():
            for gate, rule in self.gates(job).items():
                if "cost" in rule and job.state == "ready" and self._is_shut(gate, rule, job, self.now):
                    to_empty = rule["period"] * (rule["burst"] or rule["max"]) // rule["max"]
                    self.refused[gate][job.id] = self.now + to_empty + RESERVATION_GRACE
        for job in self.jobs.values():
            if job.state == "ready" and self.is_asked_for(job, request) and self.may_be_reserved(job, self.now):
                for gate in self.gates(job):
                    self.turns[gate][job.id] = 2  # one for each queue

    def may_have_passed_on(self, job: ModelJob) -> bool:
        """Whether a reservation that shuts this job out may have just passed to a job that waited for it.

        A store passes it on only when it next tries the gate, however late. A true answer uses up one such turn.
        """
        for gate in self.gates(job):
            turns = self.turns[gate]
            if others := [id for id in turns if turns[id] and id != job.id and self._is_ready(id)]:
                for id in others:
                    turns[id] -= 1
                    self.refused[gate][id] = max(self.refused[gate].get(id, 0), self.now + RESERVATION_GRACE)
                return True
        return False

    def _is_ready(self, id: str) -> bool:
        return id in self.jobs and self.jobs[id].state == "ready"

    def may_be_reserved(self, job: ModelJob, at: Micros) -> bool:
        """Whether another job may have one of this job's gates reserved."""
        return any(
            id != job.id and until >= at and self._is_ready(id)
            for gate in self.gates(job)
            for id, until in self.refused[gate].items()
        )

    def _fair_gate(self, job: ModelJob) -> tuple[str, LimitRule] | tuple[None, None]:
        for rule in self.rules(job):
            if rule.get("kind") == "fair":
                return f"{rule['name']}#{dict(job.keys).get(rule['name'])}", rule
        return None, None

    def may_be_in_fair_line(self, job: ModelJob, request: ClaimRequest) -> bool:
        """Whether a gate holds an earlier job of its lane and fair key, behind which a store need not read it."""
        gate, _ = self._fair_gate(job)
        return gate is not None and any(
            (other.task, other.queue, self._fair_gate(other)[0]) == (job.task, job.queue, gate)
            and self.order(other) < self.order(job)
            and str(self.obstacle(other, request)).startswith(("behind", MAY_BE_RESERVED))
            for other in self.jobs.values()
        )

    def order(self, job: ModelJob) -> tuple[int, Fraction | int, int]:
        """Where the job now stands in its queue."""
        return job.template.priority, self.ranks.get(self._fair_gate(job)[0], 0), job.seq

    def is_asked_for(self, job: ModelJob, request: ClaimRequest) -> bool:
        return job.task in request.tasks and (request.queues is None or job.queue in request.queues)

    def obstacle(self, job: ModelJob, request: ClaimRequest, at: Micros | None = None) -> str | None:
        """Why the job cannot start for this request, now or at a later time. None if it can."""
        at = at or self.now
        if job.state != "ready" and not (job.state in ("scheduled", "retrying") and job.run_at <= at):
            return job.state
        if not self.is_asked_for(job, request):
            return "not asked for"
        if job.queue in self.paused:
            return "paused"
        if job.expires_at is not None and job.expires_at <= at:
            return "expired"
        if job.id in self.parked_for_keys:
            return "parked for keys"
        shut = [ordered.gate for ordered in job.template.ordered_gates if self.front(ordered.gate) != job.id]
        shut += [gate for gate, rule in self.gates(job).items() if self._is_shut(gate, rule, job, at)]
        if shut:
            return f"behind {shut}"
        if self.may_be_reserved(job, at):
            return MAY_BE_RESERVED
        return LACKS_A_KEY if self.lacks_a_key(job) else None

    def startable(self, request: ClaimRequest, at: Micros | None = None) -> list[ModelJob]:
        return [job for job in self.jobs.values() if self.obstacle(job, request, at) is None]

    def is_fit_to_wait(self, job: ModelJob, request: ClaimRequest) -> bool:
        """Whether a request that is `ahead` may take the job."""
        dedupe = job.template.dedupe
        frees_key = dedupe and dedupe.frees == "started" and self.key_holder(dedupe.key) is job
        is_limited = job.keys or job.template.ordered_gates or self.rules(job)
        is_last = job.attempt + 1 >= DEFAULT_ATTEMPTS
        return not (job.task in request.unfit_tasks or is_limited or frees_key or job.expires_at or is_last)

    def may_stop_ahead(self, request: ClaimRequest) -> bool:
        """Whether a request that is `ahead` may have met a job that is unfit to wait."""
        return any(
            job.state == "ready" and not self.is_fit_to_wait(job, request) and self.is_asked_for(job, request)
            for job in self.jobs.values()
        )

    def start(self, job: ModelJob, holder: str, token: str) -> None:
        for gate, rule in self.gates(job).items():
            if rule["period"] is not None:
                self.starts[gate].append((self.now, job.cost(rule)))
            elif "kind" not in rule:
                job.permits += (gate,)
        gate, fair = self._fair_gate(job)
        if fair:
            front = self.ranks[fair["name"]] = max(self.ranks.get(fair["name"], 0), self.ranks.get(gate, 0))
            self.ranks[gate] = front + Fraction(1, self._max(gate, fair))
        job.state, job.holder, job.token, job.started_at, job.expires_at = "running", holder, token, self.now, None
        job.attempt += 1
        self._free_key(job, "started")

    def prunable(self, job: ModelJob, slack: Micros) -> bool:
        """Whether the job is over, if its retention is taken to end `slack` later than it does."""
        if job.finished_at is None or (keep := getattr(job.template.keep, job.state)) is None or job.needs_followup:
            return False
        if job.template.dedupe and self.key_holder(job.template.dedupe.key) is job:
            return False
        return bool(job.finished_at + max(keep, MIN_KEEP) + slack <= min([self.now, *self.followups.values()]))
