"""The pages that say what is wrong: the overview, the failures and the workers."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from treadle import App
from treadle.app import context_of
from treadle.jobs.failures import read_failures
from treadle.jobs.lost import Attendance
from treadle.jobs.problems import describe_failure, read_problems
from treadle.web.charts import charts
from treadle.web.rendering import render

_FAILED_PAGE = 500
_RETRYING_PAGE = 200
_MINUTES = 5, 15, 60


def overview(request: Request) -> Response:
    """Shows the queues, recent activity, and what is wrong now."""
    app: App = request.app.state.treadle
    minutes = next((each for each in _MINUTES if str(each) == request.query_params.get("minutes")), 15)
    queues = app.queues()
    return render(
        request,
        "overview",
        queues=queues,
        report=read_problems(context_of(app), queues, app.warnings(), request.app.state.failed_jobs),
        minutes=minutes,
        spans=_MINUTES,
        charts=charts(app.activity(minutes * 60, minutes)),
    )


def failures(request: Request) -> Response:
    """Shows failed and retrying jobs, grouped by task and error."""
    app: App = request.app.state.treadle
    text = request.query_params.get("before", "")
    if text and not (text.isdecimal() and len(text) < 16):
        raise HTTPException(400, f"'before' must be a number from the link to older failures, not {text!r:.80}.")
    before = int(text) if text else None
    failed = read_failures(app.store, "failed", _FAILED_PAGE, before)
    retrying = read_failures(app.store, "retrying", _RETRYING_PAGE)
    is_partial = failed.next_before is not None or before is not None
    return render(
        request,
        "failures",
        failed=[describe_failure(group, "failed", is_partial) for group in failed.groups],
        retrying=[describe_failure(group, "retrying", retrying.next_before is not None) for group in retrying.groups],
        scanned=len(failed.scanned),
        is_partial=is_partial,
        next_before=failed.next_before,
        more_retrying=retrying.next_before is not None,
    )


def workers(request: Request) -> Response:
    """Lists the live workers, and those that were lost."""
    app: App = request.app.state.treadle
    attendance = Attendance(app.store)
    live = [worker for worker in app.workers() if worker.id not in attendance.silent]
    return render(request, "workers", workers=live, lost=attendance.lost_workers())
