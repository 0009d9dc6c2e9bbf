"""The pages and the commands for schedules and limits."""

import html
import json
import re

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from treadle import App, Concurrency, Cron, Fair, Rate
from treadle.cli import main

from .conftest import mounted, on_each_store, on_sqlite


def words(response):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", response.text)).split())


def form(response, label):
    """What the button with this label would send."""
    [text] = [each for each in re.findall("<form.*?</form>", response.text, re.S) if f">{label}</button>" in each]
    fields = re.findall('name="([^"]*)" value="([^"]*)"', re.sub(f"<button[^>]*>(?!{label}<)", "", text))
    return {name: html.unescape(value) for name, value in fields}


@pytest.fixture
def shop(app):
    """An app that a worker has declared, with no worker up. Three tenants have jobs."""
    app.queue("shared", limits=[Fair(per="tenant", name="tenants")])

    @app.task(name="report", schedule=Cron("30 8 1 1 *", tz="Asia/Tokyo"), limits=[Rate(5, 60)])
    def report() -> None: ...

    @app.task(name="send", queue="shared", limits=[Concurrency(2, per="tenant", name="sends")])
    def send(tenant: str) -> None: ...

    app.worker().run(until_empty=True)
    for tenant in "acme", "<b>", "zed":
        send.enqueue(tenant)
    return app


@pytest.fixture
def treadle(backend):
    def run(*given, code=0):
        result = CliRunner().invoke(main, ["--store", backend.url, "--namespace", backend.namespace, *given])
        assert result.exit_code == code, result.output
        return result.output

    return run


@on_sqlite
def test_a_schedule_is_run_once_paused_and_resumed_without_its_code(shop):
    client = mounted(App(shop.store))
    shown = client.get("/schedules")
    assert "-01-01 08:30 JST" in words(shown)
    first, second = (client.post("/change/schedule", data=form(shown, "Run now")) for _ in "12")
    assert ("Enqueued a job of report" in words(first), "No second job" in words(second)) == (True, True)
    [job] = shop.jobs.filter(task="report")
    assert f'/jobs/{job.id}"' in second.text
    shop.job(job.id).fail("No.")
    shop.job(job.id).remove()
    shown = client.post("/change/schedule", data=form(second, "Pause"))
    assert "failed Its job is no longer kept" in words(shown)
    assert [each.paused for each in shop.schedules] == [True]
    shown = client.post("/change/schedule", data=form(shown, "Resume"))
    client.post("/change/schedule", data=form(shown, "Run now"))
    assert [(each.paused, each.last_state) for each in shop.schedules] == [(False, "ready")]
    assert "<button name" not in mounted(shop, read_only=True).get("/schedules").text


@on_sqlite
def test_schedules_are_paged_and_found_by_name(shop):
    for number in range(50):
        shop.schedules.add(f"<i>{number:02}", shop.tasks["report"].prepare(), "@yearly")
    client = mounted(shop)
    first = client.get("/schedules")
    assert ("<i>" in first.text, words(first).count("<i>"), "JST" in first.text) == (False, 50, False)
    [address] = re.findall('href="/ops/queue([^"]*)">Next page', first.text)
    assert words(client.get(html.unescape(address))).count("Run now") == 1
    assert words(client.get("/schedules", params={"name": "<i>1"})).count("Run now") == 10


@on_each_store
def test_every_limit_is_shown_with_each_tenants_share(shop, treadle):
    shop.limit("tenants").set(3, key="acme")
    shop.limit("tenants").pause(key="zed")
    text = words(mounted(App(shop.store)).get("/limits"))
    assert "All its jobs 5 per 60 s" in text
    assert '"acme" weight 3 overridden from 1 0 75%' in text
    assert '"<b>" weight 1 0 25%' in text
    assert '"zed" paused until it is resumed weight 1 0 0%' in text
    listed = map(json.loads, treadle("limits", "list", "tenants", "--json").splitlines())
    assert {each["key"]: each["share"] for each in listed} == {None: None, '"acme"': 0.75, '"<b>"': 0.25, '"zed"': 0}


@on_sqlite
def test_a_limit_is_changed_but_not_from_a_stale_page(shop):
    client = mounted(App(shop.store))

    def show(**key):
        return client.get("/limits/change", params={"name": "sends", **key})

    def send(shown, label, **typed):
        return client.post("/change/limit", data=form(shown, label) | typed)

    def changes():
        return {each.key: (each.override, each.paused) for each in shop.limits()}

    old = show(typed="acme")
    assert [send(old, "Set", value="7").status_code for _ in "12"] == [200, 200]
    refused = send(old, "Set", value="9")
    assert (refused.status_code, "has changed since" in words(refused), "7 at once" in words(refused)) == (409, 1, 1)
    assert "whole number" in words(send(refused, "Set", value="1.5"))
    assert send(refused, "Set", value="0").status_code == 400
    assert [send(refused, "Pause", seconds="300").status_code for _ in "12"] == [200, 200]
    assert changes() == {'"acme"': (7, True)}
    key, whole = show(key='"acme"'), show()
    shop.limit("sends").pause(key="acme")
    shop.limit("sends").set(4, key="zed")
    assert [send(key, "Resume").status_code, send(whole, "Reset all keys").status_code] == [409, 409]
    send(key, "Reset")
    assert changes() == {'"acme"': (None, True), '"zed"': (4, False)}
    send(show(), "Reset all keys")
    send(show(), "Resume all keys")
    assert changes() == {}
    assert "no limit named 'send'" in words(client.get("/limits/change?name=send"))
    assert mounted(shop, read_only=True).get("/limits/change?name=sends").status_code == 403


@on_sqlite
def test_the_command_line_pauses_resumes_and_runs_a_schedule(shop, treadle):
    assert "08:30:00 JST" in treadle("schedules")
    assert "no schedule named 'reprot'" in treadle("schedules", "pause", "report", "reprot", code=1)
    assert "paused" not in treadle("schedules")
    assert "paused" in treadle("schedules", "pause", "report")
    ran = json.loads(treadle("schedules", "run", "report", "--json"))
    assert (ran["paused"], ran["last_state"], shop.job(ran["last_job"]).info().task) == (True, "ready", "report")
    assert "paused" not in treadle("schedules", "resume", "report")


@on_sqlite
def test_a_double_click_runs_once_and_a_tenants_weight_is_changed_by_keyboard(shop, root, page):
    errors = []
    page.on("console", lambda message: errors.append(message.text))  # a breach of the content policy shows here
    page.goto(f"{root}/schedules")
    page.get_by_role("button", name="Run now").dblclick()
    expect(page.locator("tbody .badge")).to_have_text("ready")
    assert len(list(shop.jobs.filter(task="report"))) == 1

    page.goto(f"{root}/limits")
    row = page.get_by_role("row").filter(has_text='"<b>"')
    row.get_by_role("link", name="Change").press("Enter")
    page.get_by_label("New weight").fill("8")
    page.keyboard.press("Enter")
    expect(row).to_contain_text("80%")
    assert errors == []
