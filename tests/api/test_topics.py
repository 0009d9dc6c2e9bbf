"""Publish and subscribe."""

import asyncio
from dataclasses import dataclass

import pytest

from treadle import App, Backoff, InvalidArguments, InvalidOption, NoSubscribers, QueueFull, Unique


@dataclass
class Signup:
    user: int


def greet(event: Signup) -> int:
    return event.user


def test_each_subscriber_has_its_own_job_and_the_publisher_needs_no_code(app):
    topic = app.topic("signups", Signup)
    topic.subscribe(greet)

    @topic.subscribe(attempts=2, backoff=Backoff.fixed(0))
    async def bill(message):
        raise OSError(message.user)

    app.worker().run_once()
    publisher = App(app.store)
    billed, greeted = publisher.topic("signups", Signup).publish(Signup(7), priority=2)
    app.worker().run(until_empty=True)
    assert (greeted.result(0), greeted.info().attempt, greeted.info().priority) == (7, 1, 2)
    assert (billed.info().state, [error.message for error in billed.info().errors]) == ("failed", ["7", "7"])
    assert list(publisher.stats().topics) == ["signups"]


def test_a_subscription_outlasts_its_code_until_unsubscribed(local):
    local.topic("signups", Signup).subscribe(greet)
    local.worker().run_once()
    deployed = App(local.store)
    deployed.task(greet)
    deployed.worker().run_once()
    topic = deployed.topic("signups", Signup)
    assert len(topic.publish(Signup(1))) == 1
    with pytest.raises(NoSubscribers, match="Did you mean 'signups'"):
        deployed.topic("signup", Signup).publish(Signup(1))
    assert [topic.unsubscribe("greet"), topic.unsubscribe("greet")] == [True, False]
    with pytest.raises(NoSubscribers):
        topic.publish(Signup(1))


def test_a_message_reaches_all_or_none(local):
    topic = local.topic("signups", Signup)
    topic.subscribe(greet)
    local.queue("small", max_size=1)
    topic.subscribe(greet, name="later", queue="small").enqueue(Signup(0))
    with pytest.raises(QueueFull):
        topic.publish(Signup(1))
    with pytest.raises(InvalidArguments, match="signups"):
        topic.publish("nobody")
    assert local.jobs.count() == 1


def test_ids_and_dedupe_apply_to_each_subscriber(local):
    topic = local.topic("signups", Signup)
    topic.subscribe(local.task(greet, name="every"))
    topic.subscribe(greet, name="once", dedupe=Unique(per="event.user"))
    published = [topic.publish(Signup(1), id="a"), topic.publish(Signup(2), id="a")]
    published.append(asyncio.run(topic.apublish(Signup(1))))
    assert [[job.created for job in jobs] for jobs in published] == [[True, True], [False, False], [True, False]]


@pytest.mark.parametrize("handler", [lambda: None, lambda message, more: None])
def test_a_subscriber_must_take_just_the_message(local, handler):
    with pytest.raises(InvalidOption, match="must take the message"):
        local.topic("signups", Signup).subscribe(handler, name="odd")
    assert "odd" not in local.tasks
