"""The page of limits, and the page on which a named limit is changed."""

from collections.abc import Mapping
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from treadle import InvalidOption, JobInfo, LimitInfo
from treadle.app import context_of
from treadle.limits.given_keys import StoredKey, TypedText
from treadle.limits.limit import LimitChanged, ShownLimit, find_rules
from treadle.limits.report import describe_gates, read_limits
from treadle.limits.shares import SAMPLE
from treadle.model.names import check_choice, check_name
from treadle.model.stored import parsed
from treadle.stores.types import GATE_PAUSES, OVERRIDES
from treadle.web.notices import back_with_notice
from treadle.web.rendering import render

_MOST = 200
_PAUSES = {"": "Until it is resumed", "300": "5 minutes", "3600": "1 hour", "21600": "6 hours", "86400": "1 day"}
_NOTICES = {
    "set": "The value is set.",
    "reset": "The override is removed.",
    "pause": "The pause is set. Running jobs go on.",
    "resume": "The pause is removed.",
}


def limits(request: Request) -> Response:
    """Lists every limit, each with those of its keys that have something to show."""
    context, name = context_of(request.app.state.treadle), request.query_params.get("name") or None
    found = read_limits(context, _MOST, name, idle=True, must_exist=False)
    ids = [each.first for each in found if each.first]
    fronts = {id: JobInfo[Any](job) for id, job in context.store.get(ids, payloads=False).items()} if ids else {}
    groups: dict[str, list[LimitInfo]] = {}
    for each in found:
        groups.setdefault(each.name.removesuffix(f" for key {each.key}"), []).append(each)
    return render(
        request,
        "limits",
        groups=groups,
        fronts=fronts,
        name=name,
        most=_MOST,
        is_cut=len(found) == _MOST,
        sample=SAMPLE,
    )


def limit(request: Request) -> Response:
    """Shows a named limit, or one of its keys, with the forms that change it."""
    if request.app.state.read_only:
        raise HTTPException(403, "This dashboard is read-only.")
    try:
        return _form(request, request.query_params)
    except InvalidOption as error:  # of the key, since one of the name is raised again
        return _form(request, {"name": request.query_params.get("name", "")}, 400, str(error))


async def change(request: Request) -> Response:
    """Sets, resets, pauses or resumes a limit, unless that part of it has changed since the form was shown."""
    form = {name: str(value) for name, value in (await request.form(max_files=0)).items()}
    try:
        action = await run_in_threadpool(_carry_out, request, form)
    except InvalidOption as error:
        status = 409 if isinstance(error, LimitChanged) else 400
        return await run_in_threadpool(_form, request, form, status, str(error))
    return back_with_notice(request, {"back": "/limits"}, _NOTICES[action])


def _carry_out(request: Request, form: Mapping[str, str]) -> str:
    action = check_choice(form.get("action"), "The action", ("set", "reset", "pause", "resume"))
    shown, key = _limit(request, form), _key(form)
    if action == "set":
        text = form.get("value", "").strip()
        if not text.isdecimal() or len(text) > 18:
            raise InvalidOption(f"The value must be a whole number, 1 or more, not {text!r:.40}.")
        shown.set(int(text), key=key)
    elif action == "pause":
        seconds = check_choice(form.get("seconds", ""), "The length of the pause", tuple(_PAUSES))
        shown.pause(int(seconds) if seconds else None, key=key)
    else:
        (shown.reset if action == "reset" else shown.resume)(key=key, all_keys="all_keys" in form)
    return action


def _limit(request: Request, given: Mapping[str, str]) -> ShownLimit:
    name = check_name(given.get("name", ""), "A limit's name")
    return ShownLimit(context_of(request.app.state.treadle), name, given.get("seen", ""))


def _key(given: Mapping[str, str]) -> object:
    """The key that a row's link names, or that a person typed: as JSON if it is quoted or a list, and else as text."""
    if "key" in given:
        return StoredKey(check_name(given["key"], "A key"))
    if not (text := given.get("typed", "").strip()):
        return ...
    return (text[0] in '"[' and parsed(text, lambda value: value)) or TypedText(text)


def _form(request: Request, given: Mapping[str, str], status: int = 200, mistake: str | None = None) -> Response:
    context, shown, key = context_of(request.app.state.treadle), _limit(request, given), _key(given)
    rules = find_rules(context, shown.name)
    scopes = {"value": OVERRIDES, "pause": GATE_PAUSES}
    # These are read before what is shown, so that a change in between makes the forms stale.
    own = {part: shown.read(scope, key) for part, scope in scopes.items()}
    everywhere = {part: shown.read(scope, all_keys=True) for part, scope in scopes.items()} if key is ... else None
    return render(
        request,
        "limit",
        status,
        mistake=mistake,
        gates=describe_gates(context, shown.gates(key)),
        fields={name: given[name] for name in ("name", "key", "typed") if given.get(name)},
        per=next(iter(rules.values()))["per"],
        own=own,
        everywhere=everywhere,
        pauses=_PAUSES,
    )
