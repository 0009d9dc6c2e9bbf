"""Says once what a POST did. A cookie carries the words, so any process can show them and no address can forge them."""

from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import quote, unquote

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from treadle.web.links import Links

_COOKIE = "treadle_notice"
_MAX_CHARS = 300  # a browser drops a cookie over 4 kB, and one character can take 12 bytes


class Notice(NamedTuple):
    """What an action did. `is_warning` says that it did less than was asked."""

    text: str
    is_warning: bool


def back_with_notice(request: Request, form: Mapping[str, object], text: str, *, is_warning: bool = False) -> Response:
    """Sends the browser to the form's `back` page, which shows the text once."""
    link = Links(request)
    response = RedirectResponse(link.back(str(form.get("back", "/"))), 303)
    value = f"{is_warning:d}{quote(text[:_MAX_CHARS], safe='', errors='replace')}"
    response.set_cookie(_COOKIE, value, max_age=60, path=link("") or "/", httponly=True)
    return response


def read_notice(request: Request) -> Notice | None:
    """The notice that waits for this page. A script's request, such as another tab's refresh, is given none."""
    value = request.cookies.get(_COOKIE)
    if not value or request.headers.get("sec-fetch-dest") == "empty":
        return None
    return Notice(unquote(value[1:]), value[0] == "1")


def clear_notice(request: Request, response: Response) -> None:
    """Has the browser forget the notice that this response shows."""
    response.delete_cookie(_COOKIE, path=Links(request)("") or "/")
