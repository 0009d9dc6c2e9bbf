"""Who is let in, and what may change things."""

import pytest
from starlette.exceptions import HTTPException
from starlette.testclient import TestClient

from treadle import App, InvalidOption
from treadle.web import dashboard
from treadle.web.token import TokenDashboard

from .conftest import mounted

PAUSE = {"action": "pause", "queue": "default"}


@pytest.fixture
def app():
    return App("memory://")


async def is_admin(request):
    return request.headers.get("x-user") == "admin"


@pytest.mark.parametrize("authorize", [is_admin, lambda request: request.headers.get("x-user") == "admin"])
def test_authorize_decides(app, authorize):
    client = mounted(app, authorize=authorize)
    assert {client.get(path).status_code for path in ("/", "/metrics", "/jobs/1")} == {403}
    assert client.post("/change/queue", data=PAUSE).status_code == 403
    assert not app.queue("default").is_paused()
    response = client.get("/", headers={"x-user": "admin"})
    assert response.status_code == 200
    assert "default-src 'none'" in response.headers["content-security-policy"]


@pytest.mark.parametrize(("status", "header", "value"), [(401, "www-authenticate", "Basic"), (303, "location", "/in")])
def test_authorize_may_raise_its_own_refusal(app, status, header, value):
    async def challenge(request):
        raise HTTPException(status, headers={header: value})

    response = mounted(app, authorize=challenge).post("/change/queue", data=PAUSE, follow_redirects=False)
    assert (response.status_code, response.headers[header]) == (status, value)
    assert not app.queue("default").is_paused()


def test_authorize_is_required_and_only_true_admits(app):
    with pytest.raises(InvalidOption, match="authorize must be a function"):
        dashboard(app, authorize=True)
    assert mounted(app, authorize=lambda request: "no").get("/").status_code == 403


@pytest.mark.parametrize(
    ("headers", "allowed"),
    [
        ({"sec-fetch-site": "cross-site"}, False),
        ({"sec-fetch-site": "same-site"}, False),
        ({"origin": "http://testserver:81"}, False),
        ({"origin": "null"}, False),
        ({"origin": "http://testserver"}, True),
        ({"sec-fetch-site": "same-origin"}, True),
    ],
)
def test_a_change_must_come_from_the_dashboard(app, headers, allowed):
    mounted(app).post("/change/queue", data=PAUSE, headers=headers)
    assert app.queue("default").is_paused() is allowed


def test_a_change_leads_back_only_to_the_dashboard(app):
    client = TestClient(dashboard(app, authorize=lambda request: True), follow_redirects=False)
    response = client.post("/change/queue", data={**PAUSE, "back": "//elsewhere.invalid"})
    assert response.headers["location"] == "/"


def test_read_only_offers_and_allows_no_change(app, incidents):
    client = mounted(app, read_only=True)
    for path in "/", f"/jobs/{incidents.failing[0].id}", "/jobs":
        assert 'name="action"' not in client.get(path).text
    assert client.post("/change/queue", data=PAUSE).status_code == 403
    assert not app.queue("default").is_paused()


def test_the_token_is_a_bearer_or_is_traded_for_a_cookie(app):
    client = TestClient(TokenDashboard(app, "sesame"), follow_redirects=False)
    assert {client.get(path).status_code for path in ("/", "/?token=", "/?token=sésame")} == {403}
    assert client.get("/metrics", headers={"authorization": "Bearer wrong"}).status_code == 403
    assert client.get("/metrics", headers={"authorization": "Bearer sesame"}).status_code == 200
    response = client.get("/jobs?state=failed&token=sesame")
    assert response.headers["location"] == "/jobs?state=failed"
    assert "HttpOnly" in response.headers["set-cookie"] and "SameSite=lax" in response.headers["set-cookie"]
    assert client.get("/").status_code == 200
