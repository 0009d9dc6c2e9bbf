"""What the pages show and change, under a prefix."""

import html
import re

import pytest
from support.waiting import until

from treadle import App, Rate

from .conftest import fields, mounted, on_each_store, on_sqlite

PAGES = "/", "/jobs", "/failures", "/schedules", "/workers", "/topics", "/limits"


def addresses(text: str) -> set[str]:
    return {html.unescape(each) for each in re.findall(r'(?:href|src)="([^"#]+)"', text)}


def echo_task(app: App, **options):
    @app.task(name="echo", **options)
    def echo(value: str = "") -> str:
        return value

    return echo


@on_each_store
def test_the_overview_names_each_incident_and_its_links_lead_somewhere(app, incidents):
    client = mounted(app)
    with app.worker(queues=["default"]):
        until(lambda: app.stats().counts["failed"] == 4 and "A failed job blocks" in client.get("/").text)
        client.post("/change/queue", data={"action": "pause", "queue": "default"})
        text = client.get("/").text
        assert "mail: 3 jobs failed with ConnectionError" in text
        assert "No worker takes mail from queue mial" in text
        assert "Queue default is paused" in text
        assert "&lt;b&gt;refused" in text and "<b>refused" not in text
        for address in addresses(text):
            assert client.get(f"http://testserver{address}").status_code == 200, address
    redrive = {"action": "retry", "state": "failed", "error": "ConnectionError"}
    assert (
        "Retried 3 jobs." in client.post("/change/matching", data=fields(client.get("/confirm", params=redrive))).text
    )
    assert app.stats().counts["failed"] == 1


@on_sqlite
def test_empty_pages_say_so(app):
    client = mounted(app)
    for path in PAGES:
        assert 'class="card empty"' in client.get(path).text, path
    assert client.get("/metrics").headers["content-type"].startswith("text/plain")


@on_sqlite
def test_the_limits_page_shows_overrides_and_pauses(app):
    echo_task(app, limits=[Rate(5, per="value", name="api")])
    app.limit("api").set(1200, key="<b>")
    app.limit("api").pause(key="held")
    rows = re.findall(r'<th scope="row">.*?</tr>', mounted(app).get("/limits").text, re.DOTALL)
    overridden, paused, whole = sorted(rows)
    assert "5 per 1 s" in whole and "paused" not in whole
    assert "&lt;b&gt;" in overridden and "1,200" in overridden and "overridden from 5" in overridden
    assert "until it is resumed" in paused and "paused" not in overridden


@on_sqlite
def test_any_id_and_queue_name_can_be_followed_and_acted_on(app):
    ids = "a/b", "..", "50%2F", "what?#", "\"'><i>", "é ü"
    echo, client = echo_task(app, queue='a/b?"%'), mounted(app)
    for id in ids:
        echo.using(id=id).enqueue()
    pages = [client.get(f"http://testserver{each}").text for each in addresses(client.get("/jobs").text)]
    shown = {html.unescape(id) for page in pages for id in re.findall(r"</h1><p><code>(.*?)</code>", page)}
    assert shown == set(ids)
    assert not any("<i>" in page for page in pages)
    chosen = {"action": "cancel", "id": fields(client.get("/jobs"))["id"]}
    assert "Cancelled 6 jobs." in client.post("/change/jobs", data=chosen).text


@on_sqlite
def test_a_job_shows_its_graph_and_reason_and_cuts_large_values(app):
    echo, client = echo_task(app), mounted(app)
    first = echo.enqueue("x" * 500_000)
    second = echo.enqueue(first.future_result)
    text = client.get(f"/jobs/{second.id}").text
    assert f"It waits for job {first.id}" in re.sub("<.*?>", "", text)
    assert text.count("<rect") == 2
    app.worker().drain()
    text = client.get(f"/jobs/{first.id}").text
    assert text.count("Cut at 20,000 characters.") == 2
    assert len(text) < 60_000


@on_sqlite
def test_schedules_and_topics_are_listed(app):
    echo_task(app, schedule="0 6 * * *")

    @app.topic("signups", str).subscribe
    def greet(name: str) -> None: ...

    assert "0 6 * * * UTC" in mounted(app).get("/schedules").text
    assert "greet" in mounted(app).get("/topics").text


@on_sqlite
def test_a_search_says_when_it_looked_at_only_a_part(app):
    echo, client = echo_task(app), mounted(app)
    needle = echo.enqueue("needle")
    app.enqueue_many(echo.prepare("hay") for _ in range(1100))
    text = client.get("/jobs", params={"args": '{"value": "needle"}'}).text
    assert "Looked at about 1,000 of 1,101 jobs" in text
    (older,) = (each for each in addresses(text) if "after=" in each)
    assert f"/jobs/{needle.id}" in client.get(f"http://testserver{older}").text


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/jobs/gone", 404, "No such job"),
        ("/nowhere", 404, "No such page"),
        ("/jobs?state=faild", 400, "Did you mean"),
        ("/jobs?args=[1]", 400, "a JSON object"),
        ("/jobs?since=noon", 400, "a time"),
        ("/confirm?action=close", 400, "The action"),
        ("/change/jobs", 405, "That cannot be done"),
    ],
)
def test_a_mistake_gets_a_page(path, status, words):
    response = mounted(App("memory://")).get(path)
    assert response.status_code == status
    assert words in response.text


def test_a_store_that_cannot_be_opened_gets_a_page(tmp_path):
    client = mounted(App(f"sqlite:///{tmp_path}/missing/jobs.db", migrate=False))
    for path in PAGES:
        response = client.get(path)
        assert response.status_code == 503
        assert "The store is not answering" in response.text


@on_sqlite
def test_a_job_page_says_why_its_result_was_not_stored(app):
    @app.task
    def pair():
        return 1, 2

    job = pair.enqueue()
    app.worker().run_once()
    client = mounted(app)
    [address] = {each for each in addresses(client.get("/jobs").text) if job.id in each}
    assert "its result was not stored" in client.get(f"http://testserver{address}").text


@on_sqlite
def test_the_overview_reports_a_declaration_that_keeps_changing_back(app):
    for turn in range(6):
        other = App(app.store)
        other.task(lambda: None, name="<b>cleanup", attempts=1 + turn % 2)
        other.worker().run_once()
    assert "&lt;b&gt;cleanup&#39; keeps changing back" in mounted(app).get("/").text
