"""A job's page, and the request that sends a waiting job its signal."""

import json

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from treadle import App, InboxFull, InvalidArguments
from treadle.jobs.celery_call import celery_call
from treadle.jobs.controls import is_dismissed
from treadle.jobs.info import stored_job_of
from treadle.jobs.job import send_json, snapshot_of
from treadle.web.graph_layout import lay_out
from treadle.web.links import Links
from treadle.web.notices import back_with_notice
from treadle.web.rendering import render
from treadle.workflows.awaited import read_awaited
from treadle.workflows.output_records import read_stretch
from treadle.workflows.timeline import read_timeline

_ROWS = 50  # steps, or values of output, on one page
_LOG_ROWS = 200
_HIDDEN_META = "django.layout", "django.enqueued_at", "django.priority"  # only for rebuilding Django's result


def job(request: Request) -> Response:
    """Shows one job, with its steps, output, log and graph."""
    return _page(request, request.path_params.get("id") or request.query_params.get("id", ""))


async def send_signal(request: Request) -> Response:
    """Sends a value, if the job is still in the wait that the page showed."""
    form = await request.form(max_files=0)
    signal, value, wait = (str(form.get(name, "")) for name in ("signal", "value", "wait"))
    return await run_in_threadpool(_send, request, request.query_params.get("id", ""), signal, value, wait)


def _send(request: Request, id: str, signal: str, value: str, wait: str) -> Response:
    app: App = request.app.state.treadle
    try:
        json.loads(value)
    except (ValueError, RecursionError):
        mistake = """The value is not JSON. Write text in double quotes, as "yes", and true or false in lower case."""
    else:
        try:
            is_sent = send_json(app.job(id), signal, value, None, wait=wait)
        except (InvalidArguments, InboxFull) as error:
            mistake = str(error)
        else:
            link = Links(request)
            said = "The signal was sent." if is_sent else "That wait had already ended, so nothing more was sent."
            return back_with_notice(request, {"back": link.here}, said, is_warning=not is_sent)
    return _page(request, id, mistake, value)


def _page(request: Request, id: str, mistake: str | None = None, typed: str = "") -> Response:
    app: App = request.app.state.treadle
    handle = app.job(id)
    info, graph = snapshot_of(handle), handle.graph()
    stored, lines = stored_job_of(info), handle.logs()
    last_line = min(max(_place(request, "log") or len(lines), _LOG_ROWS), len(lines))
    values, value_count = read_stretch(app.store, id, _ROWS, _place(request, "output"))
    return render(
        request,
        "job",
        400 if mistake else 200,
        job=info,
        is_dismissed=is_dismissed(stored),
        layout=lay_out(graph, info.id) if graph.edges else None,
        is_celery=celery_call(info) is not None,  # so its result is in Celery's backend, and not in the job
        meta={name: text for name, text in info.meta.items() if name not in _HIDDEN_META},
        timeline=read_timeline(app.store, stored, _ROWS, _place(request, "steps")),
        values=values,
        value_count=value_count,
        lines=lines[max(last_line - _LOG_ROWS, 0) : last_line],
        last_line=last_line,
        line_count=len(lines),
        rows={"steps": _ROWS, "output": _ROWS, "log": _LOG_ROWS},
        awaited=read_awaited(app.store, stored),
        wait=stored.token,
        mistake=mistake,
        typed=typed,
    )


def _place(request: Request, name: str) -> int | None:
    """The number of the last row to show of a list. With none, the page follows the list's end."""
    text = request.query_params.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 16 else None
