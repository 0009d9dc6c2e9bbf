"""The page of schedules, and its buttons."""

from itertools import chain, islice

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData
from starlette.requests import Request
from starlette.responses import Response

from treadle.app import context_of
from treadle.model.names import check_choice
from treadle.schedules import controls
from treadle.schedules.last_run import last_manual_runs
from treadle.schedules.report import overdue_schedules, read_schedules
from treadle.web.display import cut
from treadle.web.notices import back_with_notice
from treadle.web.rendering import render

_PAGE = 50


def schedules(request: Request) -> Response:
    """Shows one page of the schedules by name, or those that are longest overdue."""
    context, query = context_of(request.app.state.treadle), request.query_params
    prefix, after = query.get("name", "").strip(), query.get("after", "")
    if only_overdue := query.get("show") == "overdue":
        found = overdue_schedules(context, _PAGE + 1)
    elif (prefix + after).isprintable():
        found = list(islice(chain.from_iterable(read_schedules(context, _PAGE + 1, prefix, after)), _PAGE + 1))
    else:
        found = []
    shown = found[:_PAGE]
    jobs = [each.last_job for each in shown if each.last_job]
    return render(
        request,
        "schedules",
        schedules=shown,
        has_more=len(found) > _PAGE,
        prefix=prefix,
        after=after,
        only_overdue=only_overdue,
        stored_jobs=context.store.get(jobs, payloads=False) if jobs else {},
        manual_runs=last_manual_runs(context.store, [each.name for each in shown]),
    )


async def change(request: Request) -> Response:
    """Pauses, resumes or runs a schedule."""
    form = await request.form(max_files=0)
    return await run_in_threadpool(_carry_out, request, form)


def _carry_out(request: Request, form: FormData) -> Response:
    context, name = context_of(request.app.state.treadle), str(form.get("name", ""))
    action = check_choice(form.get("action"), "The action", ("pause", "resume", "run"))
    if action == "pause":
        controls.pause(context, name)
        return back_with_notice(request, form, f"Paused {cut(name, 80)}. Jobs that it has made still run.")
    if action == "resume":
        controls.resume(context, name)
        return back_with_notice(request, form, f"Resumed {cut(name, 80)}. It goes on from its next tick.")
    if controls.run_now(context, name, after=str(form.get("last_manual", "")) or None).created:
        return back_with_notice(request, form, f"Enqueued a job of {cut(name, 80)}.")
    text = f"No second job was made: {cut(name, 80)} has just been run, or an earlier job stands for this run."
    return back_with_notice(request, form, text, is_warning=True)
