"""Three incidents, and a dashboard to look at them through."""

import html
import re
from dataclasses import dataclass, field
from typing import Any

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from treadle import App, Job, Ordered
from treadle.web import dashboard

on_sqlite = pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
on_each_store = pytest.mark.parametrize("backend", ["sqlite", "postgres", "redis"], indirect=True)


def mounted(app: App, **options: Any) -> TestClient:
    site = dashboard(app, **{"authorize": lambda request: True, **options})
    return TestClient(Starlette(routes=[Mount("/ops/queue", site)]), base_url="http://testserver/ops/queue")


def fields(response) -> dict[str, list[str]]:
    """The values of a page's hidden fields and checkboxes, by name."""
    found = {}
    for name, value in re.findall(r'type="(?:hidden|checkbox)" name="(\w+)" value="(.*?)"', response.text):
        found.setdefault(name, []).append(html.unescape(value))
    return found


@dataclass
class Incidents:
    is_broken: bool = True
    failing: list[Job[None]] = field(default_factory=list)
    ordered: list[Job[None]] = field(default_factory=list)
    stranded: list[Job[None]] = field(default_factory=list)


@pytest.fixture
def incidents(app: App) -> Incidents:
    """For a worker on the default queue alone."""
    staged = Incidents()

    @app.task(name="mail", attempts=1)
    def mail(to: str) -> None:
        if staged.is_broken:
            raise ConnectionError("<b>refused</b>")

    @app.task(name="book", attempts=1, limits=[Ordered(per="account")])
    def book(account: str, entry: int) -> None:
        if entry == 0:
            raise ValueError("a bad entry")

    staged.failing = [mail.enqueue(to) for to in "abc"]
    staged.ordered = [book.enqueue("acme", entry) for entry in range(3)]
    staged.stranded = [mail.using(queue="mial").enqueue(to) for to in "de"]
    return staged
