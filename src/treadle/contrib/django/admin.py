"""The link from the admin's index to the dashboard."""

from typing import Any

from django.contrib import admin
from django.http import Http404, HttpRequest, HttpResponseRedirect
from django.urls import NoReverseMatch, path, reverse

from treadle.contrib.django.models import Dashboard


@admin.register(Dashboard)
class DashboardAdmin(admin.ModelAdmin):
    """Lists the dashboard for those who may see it, if the project has mounted it."""

    def get_model_perms(self, request: HttpRequest) -> dict[str, bool]:
        """Offers only the link to view it."""
        return {"view": bool(_address()) and self.has_view_permission(request)}

    def get_urls(self) -> list[Any]:
        """The one address that the admin's index links to."""
        return [path("", self.admin_site.admin_view(_redirect), name="treadle_dashboard_changelist")]


def _redirect(request: HttpRequest) -> HttpResponseRedirect:
    if address := _address():
        return HttpResponseRedirect(address)
    raise Http404("The project's urls.py does not include treadle.contrib.django.urls.")


def _address() -> str | None:
    try:
        return str(reverse("treadle:dashboard"))
    except NoReverseMatch:
        return None
