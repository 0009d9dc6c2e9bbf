"""The pages. Each reads a bounded amount, however many jobs are stored."""

from starlette.requests import Request
from starlette.responses import Response

from treadle import App
from treadle.web import problems
from treadle.web.charts import charts
from treadle.web.metrics import render as render_metrics
from treadle.web.rendering import render

_FAILURES_PAGE = 500  # failed jobs that the failures page groups
_SAMPLE_SIZE = 100  # jobs that any other summary of failures groups
_MAX_LIMITS = 50
_MINUTES = 5, 15, 60


def _app(request: Request) -> App:
    app: App = request.app.state.treadle
    return app


def overview(request: Request) -> Response:
    """Shows the queues, recent activity, and what is wrong now."""
    app = _app(request)
    minutes = next((each for each in _MINUTES if str(each) == request.query_params.get("minutes")), 15)
    queues, workers = app.queues(), app.workers()
    return render(
        request,
        "overview",
        queues=queues,
        workers=workers,
        minutes=minutes,
        spans=_MINUTES,
        charts=charts(app.activity(minutes * 60, minutes)),
        failed=problems.failures(app, "failed", _SAMPLE_SIZE),
        retrying=problems.failures(app, "retrying", _SAMPLE_SIZE),
        blocked=[each for each in problems.limit_backlogs(app, _MAX_LIMITS) if each.is_blocked],
        warnings=app.warnings(),
        unserved_tasks=problems.unserved_tasks(queues, workers),
    )


def failures(request: Request) -> Response:
    """Shows failed and retrying jobs, grouped by task and error."""
    app, after = _app(request), request.query_params.get("after") or None
    failed, retrying = (
        problems.failures(app, "failed", _FAILURES_PAGE, after),
        problems.failures(app, "retrying", _SAMPLE_SIZE),
    )
    return render(request, "failures", failed=failed, retrying=retrying, after=after)


def workers(request: Request) -> Response:
    """Lists the live workers."""
    return render(request, "workers", workers=_app(request).workers())


def topics(request: Request) -> Response:
    """Lists the topics and their subscribers."""
    return render(request, "topics", topics=_app(request).topics())


def metrics(request: Request) -> Response:
    """Serves the figures for Prometheus."""
    body, content_type = render_metrics(_app(request))
    return Response(body, headers={"content-type": content_type})
