"""The store did the work, and its reply never came."""

import pytest

from treadle.app import context_of
from treadle.jobs.history import read_totals

from .harness import PATIENCE, errors, on_servers

pytestmark = on_servers


@pytest.mark.parametrize("options", [{}, {"id": "chosen"}], ids=["plain", "custom id"])
def test_an_enqueue_stores_one_job_and_knows_it_as_its_own(proxy, proxied, options):
    heard = []
    proxied.app.on("enqueued", heard.append)
    dropped = proxy.drop_reply(request="needle")
    job = proxied.enqueue("shout", "needle", **options)
    assert dropped.is_set()
    assert [info.id for info in proxied.app.jobs] == [info.id for info in heard] == [job.id]


@pytest.mark.parametrize("lost", [{"reply": "needle"}, {"request": "NEEDLE"}], ids=["claim", "settle"])
def test_a_job_runs_once_and_is_not_stranded(proxy, proxied, lost):
    job = proxied.enqueue("shout", "needle")
    dropped = proxy.drop_reply(**lost)
    # With so long a lease, recovery cannot be what finds the job.
    assert proxied.worker("--until-empty", lease=3600).wait() == 0
    assert dropped.is_set()
    assert (job.result(0), job.info().attempt, errors(job)) == ("NEEDLE", 1, [])
    assert (len(proxied.pids("start")), proxied.app.stats().total_completed) == (1, 1)
    totals = read_totals(context_of(proxied.app))["shout"]
    assert (totals.completed, totals.wait.size) == (1, 1)


def test_a_control_takes_effect_once_and_says_that_it_did(proxy, proxied):
    job = proxied.enqueue("shout", "a")
    version = proxied.app.store.get([job.id])[job.id].version
    dropped = proxy.drop_reply(request="patches")
    assert job.cancel()
    assert dropped.is_set()
    stored = proxied.app.store.get([job.id])[job.id]
    assert (stored.state, stored.version) == ("cancelled", version + 1)


def test_nothing_is_lost_or_repeated_while_connections_keep_breaking(proxy, proxied, app):
    names = [f"needle-{n}." for n in range(20)]
    proxied.worker(lease=3600)
    for name in names:
        dropped = proxy.drop_reply(request=name.upper())
        job = proxied.enqueue("shout", name)
        proxy.cut()
        assert job.result(PATIENCE) == name.upper()
        assert dropped.wait(PATIENCE)
    assert [name for event, name, _ in proxied.log() if event == "start"] == names
    assert app.stats().total_completed == app.jobs.count() == len(names)
