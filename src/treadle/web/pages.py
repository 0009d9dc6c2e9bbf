"""The pages. Each reads a bounded amount, however many jobs are stored."""

from starlette.requests import Request
from starlette.responses import Response

from treadle import App
from treadle.web.metrics import render as render_metrics
from treadle.web.rendering import render


def _app(request: Request) -> App:
    app: App = request.app.state.treadle
    return app


def topics(request: Request) -> Response:
    """Lists the topics and their subscribers."""
    return render(request, "topics", topics=_app(request).topics())


def metrics(request: Request) -> Response:
    """Serves the figures for Prometheus."""
    body, content_type = render_metrics(_app(request))
    return Response(body, headers={"content-type": content_type})
