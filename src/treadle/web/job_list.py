"""The page that lists and searches jobs."""

from starlette.requests import Request
from starlette.responses import Response

from treadle import App, InvalidArguments, JobNotFound
from treadle.web.rendering import render
from treadle.web.search import Search

_PAGE = 50  # jobs in a list
_MAX_SCANNED = 1000  # jobs that one request reads; the page's script asks for the next part


def jobs(request: Request) -> Response:
    """Shows one page of the jobs that match the filters."""
    app: App = request.app.state.treadle
    search, after = Search(request.query_params), request.query_params.get("after") or None
    values = {"given": search.given, "stats": app.stats(), "is_indexed": search.is_indexed}
    try:
        query = search.jobs(app)
    except InvalidArguments as error:
        return render(request, "jobs", 400, mistake=str(error), **values)
    try:
        found, next_after = query.search(_PAGE, after=after, within=_MAX_SCANNED)
    except JobNotFound:  # an address that names a deleted job starts again from the newest
        after = None
        found, next_after = query.search(_PAGE, within=_MAX_SCANNED)
    earlier = request.query_params.get("looked", "")
    is_partial = next_after is not None and len(found) < _PAGE
    return render(
        request,
        "jobs",
        mistake=None,
        jobs=found,
        after=after,
        next_after=next_after,
        total=query.count() if search.is_indexed else None,
        is_partial=is_partial,
        looked=(int(earlier[:12]) if earlier.isdecimal() else 0) + (_MAX_SCANNED if is_partial else 0),
        candidates=search.candidates(app).count() if is_partial else None,
        page_size=_PAGE,
        **values,
    )
