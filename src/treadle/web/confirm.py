"""The question before an action on many jobs.

The page holds the id and the stamp of each job that it counted, and its form sends them back. So any process can
serve the POST, nothing is stored, and a second POST finds every job changed. One request counts one slice, and
static/actions.js asks for the next.
"""

import json
from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from treadle import App, InvalidOption
from treadle.jobs.bulk import Slice
from treadle.web.job_actions import check_action, on_all
from treadle.web.rendering import render
from treadle.web.search import Search

_SLICE = 2000  # jobs that one request reads


def page(request: Request) -> Response:
    """Asks before an action on all matching jobs, with the first slice of them counted."""
    app, query = request.app.state.treadle, request.query_params
    given, to = Search(query).given, query.get("to", "")
    action = _action(request)
    # A job that is already in the new queue must not be counted, so with no filter on queues that name comes first.
    needs_queue = action == "move" and not to and "queue" not in given
    counted = Slice([], 0, 0, None) if needs_queue else _count(request)
    return render(
        request,
        "confirm",
        action=action,
        given=given,
        to=to,
        needs_queue=needs_queue,
        counted=counted,
        pages=_fields(counted),
        served=_served(app, given) if action == "move" else [],
        back=query.get("back", "/jobs"),
    )


def next_slice(request: Request) -> Response:
    """Counts one more slice, for the page's script."""
    counted = _count(request)
    return JSONResponse(counted._asdict() | {"pages": _fields(counted)})


def _action(request: Request) -> str:
    if request.app.state.read_only:
        raise HTTPException(403, "This dashboard is read-only.")
    return check_action(request.query_params.get("action"))


def _count(request: Request) -> Slice:
    query = request.query_params
    before = query.get("before", "")
    if before and not (before.isdecimal() and len(before) < 17):
        raise InvalidOption(f"The place to count from must be a whole number, not {before!r:.80}.")
    bulk = on_all(_action(request), Search(query).jobs(request.app.state.treadle), query.get("to") or None)
    return bulk.count_slice(int(before) if before else None, _SLICE)


def _fields(counted: Slice) -> list[str]:
    return [json.dumps(stamps, separators=(",", ":")) for stamps in counted.pages]


def _served(app: App, given: Mapping[str, str]) -> list[str]:
    """The other queues in which a live worker would run the jobs."""
    able = [worker for worker in app.workers() if "task" not in given or given["task"] in worker.tasks]
    names = {name for worker in able for name in worker.queues or app.stats().queues}
    return sorted(name for name in names if name != given.get("queue"))
