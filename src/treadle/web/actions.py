"""The requests that change jobs and queues. Each sends the browser back to a page that says what it did."""

import json

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from treadle import App, InvalidOption
from treadle.jobs.bulk import describe_done
from treadle.jobs.stamps import stamp
from treadle.model.names import check_choice, check_name
from treadle.model.words import counted
from treadle.stores.types import STATES, StoredJob
from treadle.web.display import cut
from treadle.web.job_actions import check_action, on_all
from treadle.web.notices import back_with_notice
from treadle.web.rendering import render
from treadle.web.search import Search

_UNREADABLE = "The form does not say which jobs it showed, so nothing was changed. Go back, and reload the page."


async def on_chosen(request: Request) -> Response:
    """Applies an action to the jobs that the form lists, if they are as its page showed them."""
    app, form = await _read(request)
    return await run_in_threadpool(_act_on_chosen, request, app, form)


def _act_on_chosen(request: Request, app: App, form: FormData) -> Response:
    action, values = check_action(form.get("action")), [str(each) for each in form.getlist("id")]
    if not all(":" in each for each in values):
        raise InvalidOption(_UNREADABLE)
    stamps = {check_name(id, "A job's id"): shown for shown, _, id in (each.partition(":") for each in values)}
    if not stamps:
        return back_with_notice(request, form, "No job was selected.", is_warning=True)
    if action == "retry" and "erase" not in form:
        found = app.store.get(list(stamps), payloads=False).values()
        if completed := sum(job.state == "completed" and stamp(job) == stamps[job.id] for job in found):
            back = str(form.get("back", "/"))
            return render(request, "confirm_rerun", values=values, completed=completed, back=back)
    bulk = on_all(action, app.jobs.filter(state=STATES), str(form.get("to", "")))  # completed jobs too
    changed = bulk.run_on([stamps])
    if not changed and len(stamps) == 1:
        (id,) = stamps
        job = app.store.get([id], payloads=False).get(id)
        text = f"Nothing was changed: job {cut(id, 60)} {_as_it_is(job, stamps[id])}."
        return back_with_notice(request, form, text, is_warning=True)
    return _report(request, form, action, changed, bulk.stopping, len(stamps) - changed)


def _as_it_is(job: StoredJob | None, shown: str) -> str:
    if job is None:
        return "no longer exists"
    if job.state == "running" and job.request:
        return "is running, and has already been asked to stop"
    if stamp(job) == shown:
        return f"is {job.state}, and that action does not apply to it"
    return f"has changed since the page showed it, and is now {job.state}"


async def on_matching(request: Request) -> Response:
    """Applies an action to the jobs that the question counted, if they are as it counted them.

    The page's script sends a large count in parts, each with `more` and with the sums so far, and gets the new sums.
    """
    app, form = await _read(request)
    action, pages = check_action(form.get("action")), [_stamps(str(each)) for each in form.getlist("counted")]
    if not pages and "changed" not in form:
        raise InvalidOption(_UNREADABLE)
    sums = {name: _number(form, name) for name in ("changed", "stopping", "left")}
    unreached = _number(form, "unreached")
    bulk = on_all(action, Search(form).jobs(app), str(form.get("to", "")))
    changed = await run_in_threadpool(bulk.run_on, pages)
    sums["changed"] += changed
    sums["stopping"] += bulk.stopping
    sums["left"] += sum(map(len, pages)) - changed
    return JSONResponse(sums) if "more" in form else _report(request, form, action, **sums, unreached=unreached)


def _stamps(text: str) -> dict[str, str]:
    try:
        return {check_name(id, "A job's id"): shown for id, shown in json.loads(text).items()}
    except (ValueError, AttributeError, RecursionError):
        raise InvalidOption(_UNREADABLE) from None


def _number(form: FormData, name: str) -> int:
    text = str(form.get(name, "0"))
    if not (text.isdecimal() and len(text) < 13):
        raise InvalidOption(f"The field {name!r} must be a whole number, not {text!r:.80}.")
    return int(text)


def _report(
    request: Request, form: FormData, action: str, changed: int, stopping: int, left: int, unreached: int = 0
) -> Response:
    text = describe_done(action, changed, stopping) if changed else "Nothing was changed."
    if left:
        text += f" Left {counted(left)} that had changed meanwhile, or that the action does not apply to."
    if unreached:
        text += f" Stopped with {counted(unreached)} to go."
    return back_with_notice(request, form, text, is_warning=bool(left or unreached))


async def on_queue(request: Request) -> Response:
    """Pauses or resumes a queue."""
    app, form = await _read(request)
    action = check_choice(form.get("action"), "The action", ("pause", "resume"))
    await run_in_threadpool(getattr(app.queue(str(form.get("queue", ""))), action))
    return back_with_notice(request, form, f"The queue is {action}d.")


async def _read(request: Request) -> tuple[App, FormData]:
    return request.app.state.treadle, await request.form(max_files=0)
