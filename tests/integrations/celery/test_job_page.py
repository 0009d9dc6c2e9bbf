"""An adopted task's log and arguments, as an operator sees them."""

from celery.utils.log import get_task_logger
from starlette.testclient import TestClient

from treadle.web import dashboard


def test_a_task_keeps_its_log_and_its_page_shows_the_call_as_the_sender_described_it(celery, memory_app, sandbox):
    @celery.task(name="charge", logs=True)
    def charge(order, card):
        get_task_logger("shop").info("charging %d", order)

    charge.apply_async((4711,), {"card": "4242-4242"}, kwargsrepr="{card: hidden}")
    sandbox.drain()
    [info] = memory_app.jobs.filter(task="charge")
    assert "charging 4711" in [line.message for line in memory_app.job(info.id).logs()]
    page = TestClient(dashboard(memory_app, authorize=lambda request: True)).get("/job", params={"id": info.id}).text
    assert "charge(4711, **{card: hidden})" in page
    assert "envelope" not in page
    assert "4242-4242" not in page
