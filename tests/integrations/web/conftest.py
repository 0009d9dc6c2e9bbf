"""Three incidents, and a dashboard and a browser to look at them through."""

import html
import re
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import pytest
import uvicorn
from playwright.sync_api import Browser, Page, expect, sync_playwright
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient
from support.servers.programs import program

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


@pytest.fixture
def root(app: App) -> Iterator[str]:
    """The address of a dashboard that a thread serves."""
    site = dashboard(app, authorize=lambda request: True)
    server = uvicorn.Server(uvicorn.Config(site, log_config=None, lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = server.force_exit = True
        thread.join()


_browsing = ExitStack()


@cache
def _browser() -> Browser:
    _browsing.callback(_browser.cache_clear)
    expect.set_options(timeout=30_000)
    chromium = _browsing.enter_context(sync_playwright()).chromium
    return _browsing.enter_context(chromium.launch(executable_path=program("chromium"), args=["--disable-quic"]))


@pytest.fixture
def page() -> Iterator[Page]:
    """A tab with its own cookies and clock, in a Chromium that consecutive tests share."""
    with _browser().new_context() as context:
        yield context.new_page()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem: pytest.Item | None):
    """Closes Chromium unless the next test needs it: Playwright keeps an event loop running in the main thread."""
    try:
        return (yield)
    finally:
        if "page" not in getattr(nextitem, "fixturenames", ()):
            _browsing.close()
