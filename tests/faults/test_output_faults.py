"""Output lands once and in order, though the store goes away or a reply is lost."""

import time

from .harness import on_servers

pytestmark = on_servers


def test_a_lost_reply_and_an_outage_neither_lose_nor_repeat_a_value(proxy, proxied):
    task = proxied.app.task(lambda: None, name="fetched")
    job = task.enqueue()
    [running] = task.fetch()

    dropped = proxy.drop_reply(request="needle")
    running.emit("needle")
    running.step("stores the output", int)
    assert dropped.is_set()
    with proxy.down():
        running.emit("in the outage")
        time.sleep(0.05)  # for the writer to meet it
        running.emit("later")
    running.complete()

    assert [each.value for each in job.output()] == ["needle", "in the outage", "later"]
