"""Searching, graphs, and how an open page keeps up."""

import re

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect
from support.waiting import until

from treadle.cli.jobs import jobs as jobs_command

from .conftest import mounted, on_sqlite

pytestmark = on_sqlite


@pytest.fixture
def bill(app):
    @app.task(name="bill", attempts=1)
    def bill(customer=None):
        if customer == "bad":
            raise ValueError(customer)

    return bill


def refresh(tab):
    """Runs the page's clock until it shows the store as of now. A refresh under way may have read it earlier."""
    for _ in range(2):
        tab.evaluate("window.done = false; addEventListener('refreshed', () => (window.done = true), {once: true})")
        until(lambda: tab.clock.run_for(500) or tab.evaluate("window.done"))


def test_an_open_page_keeps_up_and_says_when_it_cannot(app, bill, root, page):
    first = bill.enqueue(1)
    page.clock.install()
    page.goto(f"{root}/jobs")
    rows, paused, stale = page.locator("tbody tr"), page.locator("#paused"), page.locator("#stale")

    page.get_by_label("Task").fill("half typ")
    page.locator("tbody code").first.select_text()
    bill.enqueue(2)
    refresh(page)
    assert rows.count() == 2
    assert page.evaluate("getSelection().toString()") == first.id
    assert page.get_by_label("Task").input_value() == "half typ"

    rows.last.hover()
    place = rows.last.bounding_box()
    bill.enqueue(3)
    refresh(page)
    assert rows.count() == 2 and rows.last.bounding_box() == place
    expect(paused).to_contain_text("paused while")

    rows.last.get_by_role("checkbox").check()
    page.mouse.move(0, 0)
    refresh(page)
    assert rows.count() == 2 and rows.last.get_by_role("checkbox").is_checked()
    rows.last.get_by_role("checkbox").press("Space")
    page.evaluate("getSelection().removeAllRanges()")
    refresh(page)
    assert rows.count() == 3
    expect(paused).to_be_hidden()

    hung = []
    for answer, words in [
        (lambda route: route.fulfill(status=503), "The store is not answering"),
        (lambda route: route.abort(), "The dashboard is not answering"),
        (lambda route: hung.append(route), "slow to answer"),
    ]:
        page.route("**/jobs", answer)
        until(lambda words=words: page.clock.run_for(1000) or (stale.is_visible() and words in stale.inner_text()))
        assert re.search(r"is \d+ s old", stale.inner_text())
        while hung:
            hung.pop().continue_()
        page.unroute("**/jobs")
        refresh(page)
        expect(stale).to_be_hidden()


def test_a_search_goes_on_by_itself_and_a_graph_opens_on_its_failure(app, bill, root, page):
    needle = bill.enqueue(4711)
    app.enqueue_many(bill.using(queue="other").prepare(n) for n in range(2100))
    waiting = []
    page.route("**/jobs?after=*", lambda route: waiting.append(route))
    page.goto(f"{root}/jobs?args=customer%3D4711")
    expect(page.get_by_text("Looked at about 1,000 of 2,101 jobs")).to_be_visible()
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_text("Stopped.")).to_be_visible()
    page.unroute("**/jobs?after=*")
    page.get_by_role("button", name="Go on").click()
    expect(page.locator("#searching")).to_have_count(0)
    expect(page.locator("tbody tr")).to_contain_text([needle.id])

    parts = [bill.enqueue("bad" if n == 18 else n) for n in range(20)]
    last = bill.using(after=parts).enqueue()
    app.worker(queues=["default"]).drain()
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(f"{root}/jobs/{last.id}")
    page.locator(".graph").scroll_into_view_if_needed()
    expect(page.locator(".graph a", has_text="customer: bad")).to_be_in_viewport(ratio=0.9)
    time = page.locator("time").last
    time.focus()
    assert "UTC" in time.evaluate("time => getComputedStyle(time, '::after').content")

    parts[18].remove()
    expect(page.locator(".graph a.failed", has_text="customer: bad")).to_have_count(0)


def test_placeholders_read_as_words_and_link_to_their_jobs(app, backend, bill):
    first = bill.enqueue(4711)
    second = bill.enqueue(first.future_result)
    client = mounted(app)
    assert f'(the result of job <a href="/ops/queue/jobs/{first.id}">' in client.get("/jobs/").text
    text = client.get(f"/jobs/{second.id}").text
    assert "future_result" not in text
    assert f'job <a href="/ops/queue/jobs/{first.id}">{first.id}</a> of bill' in text
    assert first.id in client.get("/jobs?after=gone").text

    def run(*words):
        where = "--store", backend.url, "--namespace", backend.namespace
        return CliRunner().invoke(jobs_command, [*words, *where], catch_exceptions=False).output

    assert f"(the result of job {first.id})" in run("show", second.id)
    third = bill.enqueue("4711")
    fourth = bill.enqueue([1, 4711])
    for typed, ids in ("customer=4711", {first.id, third.id, fourth.id}), ('{"customer": 4711}', {first.id}):
        assert set(re.findall(r'"id": "(.*?)"', run("list", "--json", "--arg", typed))) == ids
