"""The list of tasks and a task's page, and `treadle tasks`, which shows the same."""

import json
import re
from html import unescape

import pytest
from click.testing import CliRunner

from treadle import App
from treadle.cli import main
from treadle.stores.types import SECOND

from .conftest import mounted, on_sqlite

ODD = "a/../<b>&%20"
DAY = 86_400


@pytest.fixture
def slower(app):
    """ODD took 2 s ten days ago and takes 8 s now, and `mail` has failed once."""
    odd, mail = app.task(name=ODD)(lambda: None), app.task(name="mail", attempts=1)(lambda: None)
    today = now = app.store.now()
    app.store.clock = lambda: now
    for age, seconds in (10 * DAY, 2), (60, 8):
        now = today - age * SECOND
        odd.enqueue()
        [job] = odd.fetch()
        now += seconds * SECOND
        job.complete(None)
    mail.enqueue()
    mail.fetch()[0].fail(ValueError())
    app.store.clock = None


@on_sqlite
def test_the_list_sorts_and_leads_to_each_page_with_no_code(app, slower):
    client = mounted(App(app.store), read_only=True)

    def rows(sort):
        text = client.get("/tasks", params={"span": "7d", "sort": sort}).text
        assert "<b>&" not in text
        return [tuple(map(unescape, each)) for each in re.findall(r'scope="row"><a href="(.*?)">(.*?)<', text)]

    assert [name for _, name in rows("failed")] == ["mail", ODD]
    [(address, first), _] = rows("change")
    page = client.get(f"http://testserver{address}").text
    assert (first, page.count("4.0x slower"), page.count("<rect")) == (ODD, 3, 4)
    assert "p95 7.5 s" in page
    assert "<b>&" not in page
    assert "See failed jobs" in client.get("/tasks/mail").text
    refused = [client.get(path) for path in ("/task?name=mial", "/task?name=%00", "/tasks?span=1y", "/tasks?sort=x")]
    assert [each.status_code for each in refused] == [404, 404, 400, 400]


@on_sqlite
def test_the_command_gives_what_the_api_does(app, backend, slower):
    def treadle(*arguments):
        return CliRunner().invoke(main, ["tasks", *arguments, "--store", backend.url, "--namespace", backend.namespace])

    mail, odd = map(json.loads, treadle("--span", "7d", "--sort", "failed", "--json").output.splitlines())
    assert (mail["task"], mail["failed"], odd["completed"], odd["before"]["completed"]) == ("mail", 1, 1, 1)
    assert odd["run_time"]["p95"] == app.tasks[ODD].history(7 * DAY).run_time["p95"].total_seconds()
    assert treadle(ODD, "--span", "7d").output.splitlines()[-1].endswith("run p95 is 4.0x slower")
    assert "no task 'mial'" in treadle("mial").output
    assert "at most 30 days" in treadle("--span", "31d").output


@on_sqlite
def test_a_task_that_only_fails_is_listed_before_idle_ones(app, slower):
    app.task(name="idle")(lambda: None)
    assert re.findall(r'scope="row"><a href=".*?">(\w+)<', mounted(app).get("/tasks").text) == ["mail", "idle"]
