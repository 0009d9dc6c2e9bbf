"""Encodes the scripts' requests, and decodes their replies.

A request is JSON, whose numbers Lua reads exactly. It has the Python field names, and states as numbers.
"""

import json
import os
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain, groupby, repeat
from operator import attrgetter, countOf
from typing import Any

from treadle.model.errors import InvalidArguments, JobIdTaken, JobNotFound, QueueFull
from treadle.stores.encoding import to_json
from treadle.stores.redis.constants import GROUP_WIDTH, SEP, STATE_NUMBERS, keep_json
from treadle.stores.types import (
    FINISHED,
    STATES,
    Change,
    Claim,
    ClaimRequest,
    Contents,
    Enqueued,
    Expect,
    HeldKey,
    JobTemplate,
    NewJob,
    OrderedGate,
    Outcome,
    Patch,
    Put,
    RateState,
    Retention,
    State,
    StoredJob,
    Totals,
    WholeJob,
    to_claim,
    to_enqueued,
)

_STATE_OF = {number: state for state, number in STATE_NUMBERS.items()}
_id_of, _template_of = attrgetter("id"), attrgetter("template")
_token_of, _result_of, _is_plain = attrgetter("token"), attrgetter("result"), attrgetter("is_plain")


def new_origin() -> int:
    """Returns a random number that tells one call from every other. It has 53 bits, which Lua holds exactly."""
    return int.from_bytes(os.urandom(7)) >> 3


def name_set(names: Iterable[str]) -> str:
    """Encodes names as text that Lua can search without parsing it."""
    return SEP + SEP.join(names) + SEP


def plain_jobs(jobs: Sequence[NewJob], origin: int) -> tuple[str, str] | None:
    """Returns the arguments of the script `append`, or None if that script cannot store these jobs."""
    template, total = jobs[0].template, len(jobs)
    if template.priority or not template.is_plain:
        return None
    if total > 1 and not countOf(map(_template_of, jobs), template) == len(set(map(_id_of, jobs))) == total:
        return None
    return f'{{"origin":{origin},"total":{total},"template":{_cached_template_json(template)}}}', _ids_and_args(jobs)


def new_jobs(jobs: Sequence[NewJob], origin: int, **more: object) -> tuple[str, str]:
    """Returns the arguments of the script `enqueue`: the request with `more` in it, and the jobs' ids and arguments."""
    groups, has_dedupe = [], False
    for template, group in groupby(jobs, _template_of):
        # A template with dependencies is seldom used twice, and would push the others out of the cache.
        encoded = _template_json(template) if template.needs else _cached_template_json(template)
        is_plain = "true" if _is_plain_when_due(template) else "false"
        groups.append(f'{{"template":{encoded},"count":{len(list(group))},"is_plain_when_due":{is_plain}}}')
        has_dedupe = has_dedupe or template.dedupe is not None
    others = to_json({"origin": origin, "total": len(jobs), "has_dedupe": has_dedupe, **more})
    return f'{{"groups":[{",".join(groups)}],{others.removeprefix("{")}', _ids_and_args(jobs)


def change(change: Change, origin: int) -> tuple[str, str]:
    """Returns the arguments of the script `apply`."""
    patches, puts = list(map(_patch, change.patches)), list(map(_put, change.puts))
    return new_jobs(change.jobs, origin, patches=patches, puts=puts, held=change.held)


def outcome_columns(outcomes: Sequence[Outcome]) -> dict[str, object]:
    """Encodes outcomes as a list for each field of a plain one, which costs less than an object for each outcome.

    If some are not plain, `others` has the rest of their fields, and false for each plain outcome.
    """
    if not outcomes:
        return {}
    ids = list(map(_id_of, outcomes))
    columns: dict[str, object] = {
        "id": ids,
        "token": list(map(_token_of, outcomes)),
        "result": list(map(_result_of, outcomes)),
        "has_repeats": len(set(ids)) < len(ids),
    }
    if not all(map(_is_plain, outcomes)):
        columns["others"] = [not outcome.is_plain and _other_fields(outcome) for outcome in outcomes]
    return columns


def claim_request(request: ClaimRequest) -> dict[str, object]:
    """Encodes a claim request but for its tasks, which go outside the JSON."""
    queues = None if request.queues is None else name_set(request.queues)
    ahead = {"unfit_tasks": name_set(request.unfit_tasks)} if request.ahead else {}
    return {"queues": queues, "limit": request.limit, "turn": request.turn, "task_count": len(request.tasks), **ahead}


def contents(contents: Contents) -> str:
    """Returns the request of the script `restore`."""
    return to_json(
        {
            "jobs": list(map(_job_table, contents.jobs)),
            "records": contents.records,
            "rates": contents.rates,
            "totals": {lane.queue + SEP + lane.task: lane.totals for lane in contents.lanes},
        }
    )


def enqueued(jobs: Sequence[NewJob], reply: list[Any]) -> list[Enqueued]:
    """Decodes the reply of a script that stores jobs, or raises its refusal."""
    verdict, *details = reply
    if verdict == "taken":
        raise JobIdTaken.of(*details)
    if verdict == "missing":
        raise JobNotFound.of(*details)
    if verdict == "full":
        raise QueueFull.of(*details)
    results = list(map(to_enqueued, zip(map(_id_of, jobs), repeat(True))))
    if details:
        for position, absorbed_by in _pairs(details):
            results[position] = Enqueued(absorbed_by, False)
    return results


def claims(ids: list[str], args: list[str | None], groups: list[Any], token: str) -> list[Claim]:
    """Decodes an exchange's claims, which claimed.lua describes. Their `args` are None if the script left them out."""
    columns: list[Any] = [groups[at::GROUP_WIDTH] for at in range(GROUP_WIDTH)]
    sizes = columns.pop(0)
    if len(sizes) == 1:
        columns = list(map(repeat, groups[1:]))
    elif len(sizes) < len(ids):
        columns = [chain.from_iterable(map(repeat, column, sizes)) for column in columns]
    tasks, queues, *others = columns
    return list(map(to_claim, zip(ids, repeat(token), tasks, queues, args, *others)))


def overruled(values: list[Any]) -> dict[tuple[str, str], State | None]:
    """Decodes the flat list of an exchange's overruled outcomes."""
    if not values:
        return {}
    triples = zip(values[::3], values[1::3], values[2::3], strict=True)
    return {(id, token): _STATE_OF.get(number) for id, token, number in triples}


def stored_job(row: list[Any]) -> StoredJob:
    """Decodes a row of rows.lua, which has the fields of `StoredJob` in order."""
    id, seq, version, task, queue, state, *as_they_are = row
    *as_they_are, has_followup, needs_followup, parked_on, keys, ordered_gates, args, result, needs = as_they_are
    fields = [id, seq, version, task, queue, _STATE_OF[state], *as_they_are]
    fields += bool(has_followup), bool(needs_followup), parked_on
    fields.append(tuple(map(tuple, json.loads(keys))) if keys else ())
    fields.append(_read_ordered_gates(ordered_gates) if ordered_gates else ())
    fields += args, result, tuple(needs.split(SEP)) if needs else ()
    return StoredJob._make(fields)


def whole_job(fields: list[Any]) -> WholeJob:
    """Decodes one job of the script `dump_jobs`."""
    row, keep, held_key, places, records = fields
    return WholeJob(
        stored_job(row), _retention(keep), held_key and HeldKey(*held_key), dict(places), dict(_pairs(records))
    )


def rate_state(fields: list[Any]) -> RateState:
    """Decodes one gate of the script `dump_rates`."""
    gate, starts, drawn, drawn_at, idle_at = fields
    entries = [entry.split() for entry in reversed(starts)]
    costs = tuple(int(entry[1]) if len(entry) > 1 else 1 for entry in entries)
    times = [int(entry[0]) for entry in entries]
    return RateState(gate, times, float(drawn), drawn_at, idle_at, costs if sum(costs) > len(costs) else ())


def totals(text: str) -> Totals:
    """Decodes totals, which a reply has as text."""
    return Totals._make(map(int, text.split()))


def _other_fields(outcome: Outcome) -> dict[str, object]:
    state = STATE_NUMBERS[outcome.state]
    return {"state": state, "refund": outcome.refund, "delay": outcome.delay, "errors": outcome.errors}


def _pairs(values: list[Any]) -> Iterable[tuple[Any, Any]]:
    return zip(values[::2], values[1::2], strict=True)


def _ids_and_args(jobs: Sequence[NewJob]) -> str:
    texts = "".join([f"{job.id}\0{job.args}\0" for job in jobs])
    if texts.count("\0") != 2 * len(jobs):
        raise InvalidArguments("A job's id and its encoded arguments must have no NUL. Nothing was stored.")
    return texts


def _is_plain_when_due(template: JobTemplate) -> bool:
    """Whether `enqueue` may use its fast path for a job that is due. The script checks the time and `max_size`."""
    if template.at is not None or template.max_size is not None:
        template = template._replace(at=None, max_size=None)
    return template.priority == 0 and template.is_plain


def _template_json(template: JobTemplate) -> str:
    """Encodes a template, with its task and queue as a `lane`. Lua reads a field that is left out as nil."""
    return to_json(
        _without_none(
            lane=template.queue + SEP + template.task,
            priority=template.priority,
            spec=template.spec,
            delay=template.delay,
            at=template.at,
            expires=template.expires,
            keep=_keep(template.keep),
            max_size=template.max_size,
            has_followup=template.has_followup or None,
            dedupe=_without_none(**template.dedupe._asdict()) if template.dedupe else None,
            parent=template.parent,
            keys=to_json(template.keys) if template.keys else None,
            ordered_gates=_ordered_gates_text(template.ordered_gates) or None,
            needs=template.needs or None,
        )
    )


_cached_template_json = lru_cache(maxsize=1024)(_template_json)


def _without_none(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


def _ordered_gates_text(gates: Iterable[OrderedGate]) -> str:
    """Encodes each gate as a digit for `skip_failed` and its name. Lua reads that in half the time of JSON."""
    return SEP.join([f"{skip_failed:d}{name}" for name, skip_failed in gates])


def _read_ordered_gates(text: str) -> tuple[OrderedGate, ...]:
    return tuple(OrderedGate(each[1:], each[0] == "1") for each in text.split(SEP))


def _keep(keep: Retention) -> str:
    return "" if keep == Retention() else keep_json(keep)


@lru_cache(maxsize=1024)
def _retention(keep: str) -> Retention:
    """Undoes `_keep`."""
    states = [state for state in STATES if state in FINISHED]
    return Retention(**dict(zip(states, json.loads(keep), strict=True))) if keep else Retention()


def _job_table(whole: WholeJob) -> dict[str, object]:
    """Encodes a job with the fields of a job's table in jobs.lua, and with what Redis keeps apart from that."""
    job = whole.job
    dedupe_key, key_frees = whole.held_key or (None, None)
    changed = {
        "lane": job.queue + SEP + job.task,
        "state": STATE_NUMBERS[job.state],
        "token": job.token or "",
        "keep": _keep(whole.keep),
        "followup_since": job.enqueued_at if job.needs_followup else None,
        "parked_on": None,
        "keys": to_json(job.keys) if job.keys else None,
        "ordered_gates": _ordered_gates_text(job.ordered_gates) or None,
        "needs": SEP.join(job.needs) or None,
        "dedupe_key": dedupe_key,
        "key_frees": key_frees,
        "places": whole.places or None,
        "records": whole.records or None,
    }
    return _without_none(**job._asdict() | changed)


def _patch(patch: Patch) -> dict[str, object]:
    fields: dict[str, object] | None = None
    if patch.fields is not None:
        fields = dict(patch.fields)
        if "state" in patch.fields:
            fields["state"] = STATE_NUMBERS[patch.fields["state"]]
        if "keep" in patch.fields:
            fields["keep"] = _keep(patch.fields["keep"])
        if "keys" in patch.fields:
            fields["keys"] = to_json(patch.fields["keys"]) if patch.fields["keys"] else None
        if "ordered_gates" in patch.fields:
            fields["ordered_gates"] = _ordered_gates_text(patch.fields["ordered_gates"])
    return {"id": patch.id, "version": patch.version, "fields": fields}


def _put(put: Put) -> dict[str, object]:
    fields: dict[str, object] = {"scope": put.scope, "name": put.name, "value": put.value}
    return fields if put.expect is Expect.ANYTHING else {**fields, "expect": put.expect}
