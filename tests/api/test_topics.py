"""Publish and subscribe."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime

import pytest
from support.waiting import until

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


def test_a_subscription_outlasts_its_task_until_unsubscribed(local):
    local.topic("signups", Signup).subscribe(greet)
    local.worker().run_once()
    deployed = App(local.store)
    deployed.task(greet, name="other")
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


def subscribed(store, *topics, name=None, fn=greet, **options):
    app = App(store, name=name)
    task = app.task(fn, name="greet")
    for topic in topics:
        app.topic(topic, Signup).subscribe(task.using(**options))
    return app


def test_an_id_is_for_one_topic(app):
    for task in "t", "b:t":
        handle = app.task(greet, name=task)
        for topic in "a", "a:b", "b":
            app.topic(topic, Signup).subscribe(handle)

    def publish_all():
        pairs = [(topic, id) for topic in ("a", "a:b", "b") for id in ("x", "x:a", "x:b", "y" * 200, "y" * 199 + "z")]
        return [job.created for topic, id in pairs for job in app.topic(topic, Signup).publish(Signup(1), id=id)]

    assert (publish_all(), publish_all()) == ([True] * 30, [False] * 30)


@pytest.mark.parametrize(("topics", "is_repeat"), [(["placed"], True), (["placed", "shipped"], False)])
def test_a_job_with_no_topic_in_its_id_absorbs_a_message_only_if_its_topic_is_certain(store, topics, is_repeat):
    app = subscribed(store, *topics)
    app.worker().run_once()
    app.enqueue("greet", {"event": Signup(1)}, id="order-42:greet")  # as 0.1.0 published it
    [job] = App(store).topic("placed", Signup).publish(Signup(1), id="order-42")
    assert (job.id == "order-42:greet", job.created) == (is_repeat, not is_repeat)


def test_dedupe_is_for_one_topic_unless_the_task_declares_it(store):
    app = subscribed(store, "a", "b", dedupe=Unique())
    shared = app.task(greet, name="shared", dedupe=Unique())
    for topic in "ab":
        app.topic(topic, Signup).subscribe(shared)
    app.worker().run_once()
    published = [each.topic(topic, Signup).publish(Signup(1)) for each in (app, App(store)) for topic in "ab"]
    assert [[job.created for job in jobs] for jobs in published] == [[True, True], [True, False], *[[False] * 2] * 2]


def test_a_subscription_keeps_its_options(store):
    app = subscribed(store, "signups", queue="crm", attempts=2, priority=1, meta={"a": "1"})
    app.worker().run_once()
    for publisher in app, App(store):
        [job] = publisher.topic("signups", Signup).publish(Signup(1), priority=5, meta={"b": "2"})
        info = job.info()
        assert (info.queue, info.attempts, info.priority, info.meta) == ("crm", 2, 5, {"a": "1", "b": "2"})
    with pytest.raises(InvalidOption, match="already, with other options"):
        app.topic("signups", Signup).subscribe(app.tasks["greet"])


@pytest.mark.parametrize(
    "option", [{"id": "a"}, {"at": datetime.now(UTC)}, {"after": []}, {"tx": object()}, {"on_commit": object()}]
)
def test_a_subscription_refuses_options_for_one_message(local, option):
    with pytest.raises(InvalidOption, match=f"cannot have {next(iter(option))}"):
        subscribed(local.store, "signups", **option)


@pytest.mark.parametrize("name", [None, "shop"])
def test_a_worker_that_lacks_a_subscription_warns_and_does_not_end_it(store, caplog, name):
    subscribed(store, "placed", name=name).worker().run_once()
    other = subscribed(store, "shipped", name=name)
    other.worker().run_once()
    until(lambda: "greet gets the messages of topic 'placed'" in caplog.text)
    assert "'shipped'" not in caplog.text
    [job] = App(store).topic("placed", Signup).publish(Signup(1))
    other.worker().run(until_empty=True)
    assert job.result(0) == 1


def test_a_subscriber_may_rename_its_parameter(store):
    def renamed(signup: Signup) -> int:
        return signup.user

    old = subscribed(store, "signups")
    [stored] = old.topic("signups", Signup).publish(Signup(1))
    new = subscribed(store, "signups", fn=renamed)
    new.worker().run(until_empty=True)
    [later] = App(store).topic("signups", Signup).publish(Signup(2))
    assert (stored.result(0), later.info().args) == (1, {"signup": {"user": 2}})
