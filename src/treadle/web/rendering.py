"""Turns a template into a response."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from treadle.model.words import counted
from treadle.stores.types import STATES
from treadle.web import display
from treadle.web.job_actions import JOB_ACTIONS, stamped_id
from treadle.web.links import Links
from treadle.web.notices import clear_notice, read_notice

_templates = Environment(
    loader=PackageLoader("treadle.web"),
    autoescape=True,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(STATES=STATES, JOB_ACTIONS=JOB_ACTIONS)
_templates.filters.update(
    span=display.span,
    relative=display.relative,
    number=display.number,
    counted=counted,
    cut=display.cut,
    payload=display.payload,
    stamped_id=stamped_id,
    exact=display.exact,
    job_mentions=display.job_mentions,
)


def render(request: Request, template: str, status: int = 200, /, **values: object) -> Response:
    """Renders a template, with the values that every page has."""
    notice = read_notice(request)
    common = {
        "link": Links(request),
        "read_only": request.app.state.read_only,
        "notice": notice,
        "closed": False,
    }
    text = _templates.get_template(f"{template}.html").render(common | values)
    response = HTMLResponse(text.encode(errors="backslashreplace"), status)  # a job's text may hold lone surrogates
    if notice:
        clear_notice(request, response)
    return response


def error_page(request: Request, status: int, title: str, detail: str, *, closed: bool = False) -> Response:
    """Renders the page for an error. With `closed`, the visitor is not authorized."""
    return render(request, "error", status, title=title, detail=detail, code=status, closed=closed)
