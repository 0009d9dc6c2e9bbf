"""Values in the forms that the stored functions take."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import groupby
from operator import attrgetter
from typing import Any

from treadle.stores import formats
from treadle.stores.types import (
    PLAIN_TEMPLATE_FIELDS,
    Change,
    ClaimRequest,
    Contents,
    Expect,
    JobTemplate,
    LeaseOwner,
    NewJob,
    Outcome,
    Put,
    WholeJob,
    job_scope,
)

GROUP_SIZE = 2000  # bounds the arrays of one statement, and how many jobs one absorbed job sends down the slow path
LARGE_ARGS_BYTES = 1024  # longer arguments are kept apart from their job

# The keys that `store_set` handles. A group with any other key is stored one job at a time.
_SET_INSERT_EXTRAS = {"ids", "args", "custom_id", "delay", "at", "expires", "max_size", "has_followup", "keys"}
SET_INSERT_KEYS = sorted(PLAIN_TEMPLATE_FIELDS | _SET_INSERT_EXTRAS)

# With none of these keys, a resend can tell what its first try did, so its reply need not be stored.
_NEEDS_RECEIPT = {"custom_id", "dedupe", "max_size"}


def release_numbers() -> str:
    """Returns this code's release as a PostgreSQL array, for comparing."""
    return _as_array(formats.RELEASE)


@cache
def _as_array(release: str) -> str:
    return "{" + ",".join(map(str, formats.release_key(release))) + "}"


def job_groups(jobs: Sequence[NewJob]) -> list[dict[str, Any]]:
    """Groups consecutive jobs that share a template in the form that `add_jobs` takes."""
    found = []
    for (template, custom_id), group in groupby(jobs, attrgetter("template", "custom_id")):
        shared = _shared_fields(template, custom_id)
        for ids, args in _split(list(group)):
            found.append({**shared, "ids": ids, "args": args})
    return found


def _split(jobs: list[NewJob]) -> Iterator[tuple[list[str], list[str]]]:
    """Yields the ids and arguments of the jobs in bounded parts, none of which has an id twice."""
    for start in range(0, len(jobs), GROUP_SIZE):
        part = jobs[start : start + GROUP_SIZE]
        ids = [job.id for job in part]
        if len(set(ids)) == len(ids):
            yield ids, [job.args for job in part]
        else:
            yield from (([job.id], [job.args]) for job in part)


def _shared_fields(template: JobTemplate, custom_id: bool) -> dict[str, Any]:
    fields = {name: value for name, value in template._asdict().items() if value is not None and value != ()}
    if template.dedupe:
        fields["dedupe"] = template.dedupe._asdict()
    if custom_id:
        fields["custom_id"] = True
    return fields


def add_plain_args(job: NewJob) -> tuple[str | None, ...] | None:
    """Returns the arguments of `add_plain_job` but `now`, or None if the job must take the general path.

    The job must be plain but for a delay, which `add_plain_job` also handles, and have a random id and small arguments.
    """
    template = job.template
    if job.custom_id or not (template._replace(delay=0) if template.delay else template).is_plain:
        return None
    if len(job.args) > LARGE_ARGS_BYTES or len(job.args.encode()) > LARGE_ARGS_BYTES:
        return None
    return job.id, job.args, *_template_args(template)


@lru_cache(maxsize=1024)
def _template_args(template: JobTemplate) -> tuple[str | None, ...]:
    hashed = hashlib.sha256(f"{template.queue}\n{template.task}".encode()).digest()
    lane = int.from_bytes(hashed[:8], signed=True)  # as `lane_of` gives it, which would hash again for every job
    values = lane, template.task, template.queue, template.priority, template.spec, template.delay, *template.keep
    return tuple(None if value is None else str(value) for value in values)


def change(change: Change) -> dict[str, Any]:
    """Returns the request that `entry_change` takes."""
    request: dict[str, Any] = {"call": os.urandom(16).hex(), "job_groups": job_groups(change.jobs)}
    if change.held:
        request["held"] = change.held
    if change.patches:
        request["patches"] = change.patches
    if change.puts:
        request["puts"] = list(map(_put, change.puts))
    if change.patches or change.puts or any(group.keys() & _NEEDS_RECEIPT for group in request["job_groups"]):
        request["receipt"] = True
    return request


def _put(put: Put) -> Sequence[object]:
    return (put.scope, put.name, put.value) if put.expect is Expect.ANYTHING else put


def exchange(
    owner: LeaseOwner, number: int, outcomes: Sequence[Outcome], claim_requests: Sequence[ClaimRequest]
) -> dict[str, Any]:
    """Returns the request that `entry_exchange` takes."""
    wanted = [  # the tasks are an object's keys, which the server searches by halves; it would scan a list
        (
            dict.fromkeys(each.tasks),
            None if each.queues is None else list(each.queues),
            each.limit,
            each.turn,
            dict.fromkeys(each.unfit_tasks) if each.ahead else None,
        )
        for each in claim_requests
    ]
    return {
        "owner": (owner.id, owner.lease),
        "number": number,
        "release": release_numbers(),
        "expected_oldest": formats.OLDEST_RELEASE,
        **({} if owner.about is None else {"worker": True}),
        **({"declared": owner.declared} if owner.declared else {}),
        "claim_requests": wanted,
        **_outcomes(outcomes),
    }


def _outcomes(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Separates the plain completions, which are recorded as one set, from the other outcomes."""
    tokens: dict[str, str] = {}
    results: dict[str, str] = {}
    others: list[Outcome] = []
    for outcome in outcomes:
        if outcome.is_plain:
            tokens[outcome.id] = outcome.token
            if outcome.result is not None:
                results[outcome.id] = outcome.result
        else:
            others.append(outcome)
    if len(tokens) + len({outcome.id for outcome in others} - tokens.keys()) < len(outcomes):
        return {"tokens": {}, "results": {}, "outcomes": list(outcomes)}  # two outcomes of one job keep their order
    return {"tokens": tokens, "results": results, "outcomes": others}


def contents(contents: Contents) -> dict[str, Any]:
    """Returns the request that `entry_restore` takes."""
    return {
        "jobs": list(map(_whole_job, contents.jobs)),
        "records": contents.records,
        "rates": [rate._asdict() for rate in contents.rates],
        "totals": [
            {"queue": queue, "task": task, "state": state, "entered": entered, "elapsed": elapsed}
            for queue, task, _, totals, _ in contents.lanes
            for state, entered, elapsed in (
                ("running", totals.started, totals.wait_time),
                ("completed", totals.completed, totals.run_time),
                ("failed", totals.failed, 0),
            )
        ],
    }


def _whole_job(whole: WholeJob) -> dict[str, Any]:
    """Returns a job as `restore_job` takes it. A key that names a column of `live` goes into that column."""
    job = whole.job
    fields = job._asdict() | {f"keep_{state}": keep for state, keep in whole.keep._asdict().items()}
    fields |= {"places": whole.places or None, "parked_on": None}
    fields["records"] = [(job_scope(job.id), name, value) for name, value in whole.records.items()] or None
    if whole.held_key:
        fields["dedupe"], frees = whole.held_key
        fields["dedupe_frees" if isinstance(frees, str) else "dedupe_until"] = frees
    return {name: value for name, value in fields.items() if value is not None and value != ()}
