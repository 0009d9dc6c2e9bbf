"""The requests that change something. Each sends the browser back to a page that says what it did."""

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from treadle import App, InvalidOption
from treadle.model.names import check_choice
from treadle.model.times import to_moment
from treadle.web.job_actions import carry_out, check_action, on_all
from treadle.web.links import Links
from treadle.web.search import Search


async def on_chosen(request: Request) -> Response:
    """Applies an action to the jobs whose ids the form lists."""
    app, form = await _read(request)
    action = check_action(form.get("action"))
    # Lists show the newest first, and jobs that are revived together should keep their order.
    jobs = [app.job(str(id)) for id in form.getlist("id")][:: -1 if action in ("retry", "move") else 1]
    changed = await run_in_threadpool(lambda: sum(carry_out(action, job, str(form.get("to", ""))) for job in jobs))
    return _back(request, form, did=action, n=changed)


async def on_matching(request: Request) -> Response:
    """Applies an action to every job that matches the form's filters."""
    app, form = await _read(request)
    action = check_action(form.get("action"))
    return _back(request, form, did=action, n=await run_in_threadpool(_run_as_counted, app, action, form))


def _run_as_counted(app: App, action: str, form: FormData) -> int:
    """Runs the action on the jobs that the question counted. Another process may have asked it, so it counts again."""
    bulk = on_all(action, Search(form).jobs(app), str(form.get("to", "")))
    if counted_at := Search({"until": form.get("counted_at", "")}).filters().get("until"):
        total = bulk.count(unchanged_since=to_moment(counted_at, "The time of the count")).total()
        if (shown := str(form.get("counted", ""))).isdecimal() and total > float(shown):
            raise InvalidOption("More jobs match than were counted, so nothing was changed. Go back, and reload.")
    return bulk.run()


async def on_queue(request: Request) -> Response:
    """Pauses or resumes a queue."""
    app, form = await _read(request)
    action = check_choice(form.get("action"), "The action", ("pause", "resume"))
    await run_in_threadpool(getattr(app.queue(str(form.get("queue", ""))), action))
    return _back(request, form, did=action)


async def _read(request: Request) -> tuple[App, FormData]:
    return request.app.state.treadle, await request.form(max_files=0)


def _back(request: Request, form: FormData, **outcome: object) -> Response:
    return RedirectResponse(Links(request).back(str(form.get("back", "/")), **outcome), 303)
