"""The dashboard behind Django's login and permissions, for a project's `urls.py` to include."""

from functools import cache
from importlib import import_module
from typing import Any

from django.conf import global_settings, settings
from django.contrib.auth.decorators import login_required
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.urls import NoReverseMatch, is_valid_path, path, reverse
from django.utils.functional import lazy
from django.views.decorators.csrf import csrf_exempt

from treadle.contrib.django.asgi_bridge import call_asgi
from treadle.contrib.django.project import app


def _login_url() -> Any:
    """The project's login page. A stock project has nothing at the default address, so there it is the admin's."""
    if settings.LOGIN_URL == global_settings.LOGIN_URL and not _has_own_view(settings.LOGIN_URL):
        try:
            return reverse("admin:login")
        except NoReverseMatch:
            pass
    return settings.LOGIN_URL


def _has_own_view(url: str) -> bool:
    """False too where only a catch-all takes the address, as Wagtail's pattern for its pages does."""
    match = is_valid_path(url)
    return bool(match and not (match.args or match.captured_kwargs))


@cache
def _site(*, read_only: bool) -> Any:
    # Imported at first use, since every worker process imports the project's URLs.
    return import_module("treadle.web").dashboard(app, authorize=lambda request: True, read_only=read_only)


def _dashboard(request: HttpRequest, treadle_path: str = "", **_: object) -> HttpResponse:
    may_change = request.user.has_perm("treadle.change_dashboard")
    if not (may_change or request.user.has_perm("treadle.view_dashboard")):
        raise PermissionDenied("The dashboard needs the permission treadle.view_dashboard.")
    if request.method not in ("GET", "HEAD") and not any(map(request.headers.get, ("Sec-Fetch-Site", "Origin"))):
        raise PermissionDenied("A change needs an Origin or a Sec-Fetch-Site header.")
    return call_asgi(_site(read_only=not may_change), request, treadle_path)


# The forms have no CSRF token: the dashboard checks where the browser says that a request came from.
_view = csrf_exempt(login_required(_dashboard, login_url=lazy(_login_url, str)()))
# The store writes on its own connection. On SQLite, that would wait for the request's transaction to end.
for _alias in settings.DATABASES:
    _view = transaction.non_atomic_requests(_alias)(_view)

app_name = "treadle"
urlpatterns = [path("", _view, name="dashboard"), path("<path:treadle_path>", _view)]
