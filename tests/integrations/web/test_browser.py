"""`treadle dashboard`, used through a real browser."""

import signal
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from .conftest import on_sqlite


@pytest.fixture
def address(backend, incidents):
    where = "--store", backend.url, "--namespace", backend.namespace
    command = [sys.executable, "-m", "treadle", "dashboard", "--port", "0", *where]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.send_signal(signal.SIGINT)
        assert process.stdout.read() == ""  # no access log, and no traceback
    assert process.returncode == 0


@on_sqlite
def test_three_incidents_are_found_and_mended_from_the_overview(app, incidents, address, page):
    errors, questions = [], []
    page.on("console", lambda message: errors.append(message.text))  # a breach of the content policy shows here
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: (questions.append(dialog.message), dialog.accept()))

    def problem(words):
        return page.get_by_role("listitem").filter(has_text=words)

    assert address.startswith("http://127.0.0.1:")
    page.goto(address)
    assert "token" not in page.url
    pause = page.get_by_role("row").filter(has_text="mial").get_by_role("button", name="Pause")
    pause.focus()
    with app.worker(queues=["default"]):
        expect(problem("mail: 3 jobs failed with ConnectionError")).to_be_visible()  # with no reload
        expect(pause).to_be_focused()
        page.set_viewport_size({"width": 360, "height": 740})
        assert page.locator("html").bounding_box()["width"] == page.evaluate("document.body.scrollWidth") == 360
        incidents.is_broken = False

        problem("ConnectionError").get_by_role("link", name="Redrive").click()
        page.get_by_role("button", name="Retry 3 jobs").click()
        problem("A failed job blocks").get_by_role("button", name="Cancel it").click()
        expect(page.get_by_role("status")).to_have_text("Cancelled 1 job.")
        problem("No worker takes mail from queue mial").get_by_role("link", name="Move jobs").click()
        page.get_by_role("button", name="Move 2 jobs").press("Enter")

        for job in *incidents.failing, *incidents.ordered[1:], *incidents.stranded:
            job.result(timeout=30)
        page.get_by_role("link", name="Overview").click()
        expect(page.get_by_text("Nothing needs attention")).to_be_visible()

    page.set_viewport_size({"width": 1200, "height": 800})
    page.get_by_role("link", name="Jobs", exact=True).click()
    page.wait_for_load_state()
    page.get_by_label("Select all on this page").check()
    page.get_by_role("button", name="Remove", exact=True).click()
    expect(page.get_by_role("status")).to_have_text("Removed 8 jobs.")
    assert questions[-1] == "Remove 8 jobs?"
    assert errors == []
