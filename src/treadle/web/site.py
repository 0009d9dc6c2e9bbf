"""The dashboard's routes, and the pages for what goes wrong."""

from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from treadle import App, InvalidArguments, InvalidOption, JobNotFound, TreadleError
from treadle.app import context_of
from treadle.jobs.failures import FailedJobReader
from treadle.web import (
    actions,
    confirm,
    job_list,
    job_page,
    limit_pages,
    pages,
    problem_pages,
    schedule_pages,
    task_pages,
)
from treadle.web.guard import Authorize, Guard
from treadle.web.rendering import error_page


def dashboard(app: App, *, authorize: Authorize, read_only: bool = False) -> ASGIApp:
    """An ASGI app to mount under any prefix. `authorize`, sync or async, takes each request and returns True to
    let it in."""
    if not isinstance(app, App):
        raise InvalidOption(f"The dashboard needs a treadle App, not {app!r:.80}.")
    if not callable(authorize):
        raise InvalidOption(f"authorize must be a function that takes the request, not {authorize!r:.80}.")
    context_of(app).load_tasks()
    site = Starlette(
        routes=[
            Route("/", problem_pages.overview),
            Route("/jobs", job_list.jobs),
            Route("/jobs/", job_list.jobs),
            Route("/jobs/{id:path}", job_page.job),
            Route("/job", job_page.job),
            Route("/job", job_page.send_signal, methods=["POST"]),
            Route("/tasks", task_pages.tasks),
            Route("/tasks/{name:path}", task_pages.task),
            Route("/task", task_pages.task),
            Route("/failures", problem_pages.failures),
            Route("/schedules", schedule_pages.schedules),
            Route("/workers", problem_pages.workers),
            Route("/topics", pages.topics),
            Route("/confirm", confirm.page),
            Route("/confirm/next", confirm.next_slice),
            Route("/limits", limit_pages.limits),
            Route("/limits/change", limit_pages.limit),
            Route("/metrics", pages.metrics),
            Route("/change/jobs", actions.on_chosen, methods=["POST"]),
            Route("/change/matching", actions.on_matching, methods=["POST"]),
            Route("/change/queue", actions.on_queue, methods=["POST"]),
            Route("/change/schedule", schedule_pages.change, methods=["POST"]),
            Route("/change/limit", limit_pages.change, methods=["POST"]),
            Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
        ],
        middleware=[Middleware(Guard, authorize=authorize, read_only=read_only)],
        exception_handlers={TreadleError: _explain, HTTPException: _explain},
    )
    site.state.treadle, site.state.read_only = app, read_only
    site.state.failed_jobs = FailedJobReader()
    return site


def _explain(request: Request, error: Exception) -> Response:
    match error:
        case HTTPException(status_code=404):
            return error_page(request, 404, "No such page", "The dashboard has nothing at this address.")
        case HTTPException():
            response = error_page(request, error.status_code, "That cannot be done", error.detail)
            response.headers.update(error.headers or {})
            return response
        case JobNotFound():
            return error_page(request, 404, "No such job", str(error))
        case InvalidArguments():
            return error_page(request, 400, "That cannot be done", str(error))
    return error_page(request, 503, "The store is not answering", str(error))
