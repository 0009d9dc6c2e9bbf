"""A project in one file, with the tests of the mounted dashboard. `test_dashboard.py` runs it."""
# ruff: noqa: E402

from io import StringIO

import django
from django.conf import settings

settings.configure(
    SECRET_KEY="test",
    ROOT_URLCONF=__name__,
    STATIC_URL="/static/",
    ALLOWED_HOSTS=["testserver"],
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": "db.sqlite3",
            "ATOMIC_REQUESTS": True,
            "OPTIONS": {"transaction_mode": "IMMEDIATE", "init_command": "PRAGMA synchronous=OFF"},
        }
    },
    INSTALLED_APPS=[
        *(f"django.contrib.{name}" for name in ("admin", "auth", "contenttypes", "sessions", "messages")),
        "treadle.contrib.django",
    ],
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.common.CommonMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        "django.contrib.messages.middleware.MessageMiddleware",
    ],
    TEMPLATES=[
        {
            "BACKEND": "django.template.backends.django.DjangoTemplates",
            "APP_DIRS": True,
            "OPTIONS": {
                "context_processors": [
                    "django.template.context_processors.request",
                    "django.contrib.auth.context_processors.auth",
                    "django.contrib.messages.context_processors.messages",
                ]
            },
        }
    ],
)
django.setup()

from asgiref.sync import async_to_sync
from django.contrib import admin
from django.contrib.auth.models import Group, Permission, User
from django.core.management import call_command
from django.test import AsyncClient, Client, modify_settings, override_settings
from django.urls import get_resolver, include, path, set_script_prefix

from treadle.contrib.django import app

urlpatterns = [path("admin/", admin.site.urls), path("ops/jobs/", include("treadle.contrib.django.urls"))]
FORM = "application/x-www-form-urlencoded"


class Unmounted:
    urlpatterns = urlpatterns[:1]


@app.task
def greet(name: str) -> None: ...


def client_of(name, *permissions):
    user, group = User.objects.create(username=name, is_staff=True), Group.objects.create(name=name)
    group.permissions.set([Permission.objects.get(codename=each) for each in permissions])
    user.groups.add(group)
    (client := Client(enforce_csrf_checks=True)).force_login(user)
    return client


def pause(client, **headers):
    return client.post("/ops/jobs/change/queue", "action=pause&queue=default", FORM, headers=headers)


def is_paused():
    return app.queues()[0].paused


def check_visitors_are_sent_to_log_in():
    assert Client().get("/ops/jobs/workers").url == "/admin/login/?next=/ops/jobs/workers"
    for route, login in ("<path:page>", "/admin/login/"), ("accounts/login/", "/accounts/login/"):
        with override_settings(ROOT_URLCONF=(*get_resolver().url_patterns, path(route, print))):
            assert Client().get("/ops/jobs/").url == f"{login}?next=/ops/jobs/"
    with override_settings(LOGIN_URL="/enter/"):
        assert pause(Client(), origin="http://testserver").url.startswith("/enter/?next=")
    with modify_settings(MIDDLEWARE={"append": "django.contrib.auth.middleware.LoginRequiredMiddleware"}):
        assert Client().get("/ops/jobs/").url == "/admin/login/?next=/ops/jobs/"
        assert client_of("required", "view_dashboard").get("/ops/jobs/").status_code == 200


def check_permissions(staff, viewer, operator):
    assert [each.get("/ops/jobs/").status_code for each in (staff, viewer, operator)] == [403, 200, 200]
    assert [b"<button" in each.get("/ops/jobs/").content for each in (viewer, operator)] == [False, True]
    assert [pause(each, origin="http://testserver").status_code for each in (staff, viewer)] == [403, 403]
    for headers in {}, {"origin": "http://other.test"}, {"sec_fetch_site": "same-site"}:
        assert pause(operator, **headers).status_code == 403
    assert not is_paused()
    assert pause(operator, origin="http://testserver")["location"] == "/ops/jobs/"
    assert is_paused()


def check_the_admins_link(staff, viewer, operator):
    link = "/admin/treadle/dashboard/"
    assert [link in each.get("/admin/").text for each in (staff, viewer, operator)] == [False, True, True]
    assert viewer.get(link).url == "/ops/jobs/"
    with override_settings(ROOT_URLCONF=Unmounted):
        assert link not in viewer.get("/admin/").text


def check_addresses(viewer):
    assert "Ada" in viewer.get("/ops/jobs/jobs/é 1").text
    assert "Ada" in viewer.get("/ops/jobs/job", {"id": "é 1"}).text
    assert viewer.get("/ops/jobs/nothing").status_code == 404
    assert viewer.get("/ops/jobs/static/dashboard.css")["content-type"].startswith("text/css")
    (over_asgi := AsyncClient()).cookies = viewer.cookies
    assert 'href="/ops/jobs/workers"' in async_to_sync(over_asgi.get)("/ops/jobs/").text
    set_script_prefix("/site")  # as the real handlers do, and the test client does not
    assert 'href="/site/ops/jobs/workers"' in viewer.get("/ops/jobs/", SCRIPT_NAME="/site").text


def check_the_model_needs_no_table():
    call_command("check", fail_level="WARNING")
    call_command("makemigrations", check=True)
    call_command("dumpdata", stdout=StringIO())
    call_command("dumpdata", all=True, stdout=StringIO())


call_command("migrate", verbosity=0)
greet.using(id="é 1").enqueue("Ada")
clients = client_of("staff"), client_of("viewer", "view_dashboard"), client_of("operator", "change_dashboard")
check_visitors_are_sent_to_log_in()
check_permissions(*clients)
check_the_admins_link(*clients)
check_addresses(clients[1])
check_the_model_needs_no_table()
print("All checked")
