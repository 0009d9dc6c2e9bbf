"""Reasons are plain text, so these tests fail if a new wording loses its link."""

import html
import re
from urllib.parse import unquote

import pytest

from treadle import Ordered
from treadle.web.display import job_mentions

from .conftest import mounted, on_sqlite


@on_sqlite
@pytest.mark.parametrize("pattern", ["order-{}", "part {} of 3"])
def test_each_job_that_a_reason_or_an_error_names_is_a_link(app, pattern):
    @app.task(name="book", attempts=1, limits=[Ordered(per="account")])
    def book(account):
        raise ValueError("a bad entry")

    def linked(job, part):
        shown = re.search(part, client.get("/job", params={"id": job.id}).text, re.DOTALL)[0]
        return [unquote(html.unescape(id)) for id in re.findall(r'href="/ops/queue/jobs/(.*?)"', shown)]

    client, reason, error = mounted(app), "Why it is not running.*?</p>", "<summary>.*?</summary>"
    front, behind = (book.using(id=pattern.format(n)).enqueue("acme") for n in (1, 2))
    first, second = book.enqueue(account="a"), book.using(after=[behind]).enqueue("b")
    third = book.using(after=[front]).enqueue("c")
    assert linked(first, reason) == []
    assert linked(behind, reason) == [front.id]
    assert linked(second, reason) == [behind.id, front.id]
    assert linked(third, reason) == [front.id]
    app.worker().drain()
    assert linked(second, reason) == [behind.id, front.id]
    assert linked(third, error) == [front.id]
    behind.cancel()
    app.worker().drain()
    assert linked(second, error) == [behind.id]


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("job a of send mail, which is retrying (it is due, and no worker has asked for a job since), and others", "a"),
        ("job a of t, which is lost (its worker was lost, and no worker is running to take it back)", "a"),
        ("It needs job a, which was removed.", "a"),
        ("Job a of t failed: Job b of t was cancelled or removed.", "ab"),
        ("Job a waits for job b, but both are under the Ordered limit", "b"),
        ("Dropped the job because of load, try later", ""),
    ],
    ids=range(6),
)
def test_only_ids_are_taken_for_ids(text, ids):
    parts = job_mentions(text)
    assert [id for _, id in parts if id] == list(ids)
    assert "".join(words + id for words, id in parts) == text
