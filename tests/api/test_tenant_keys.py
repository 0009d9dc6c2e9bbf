"""Keys from meta, costs, inherited meta and moves."""

from datetime import datetime, timedelta
from typing import Any

import pytest
from pydantic import BaseModel

from treadle import (
    App,
    Concurrency,
    Fail,
    Fair,
    InvalidArguments,
    InvalidOption,
    JobFailed,
    Meta,
    Ordered,
    Rate,
    Unique,
    current_job,
)
from treadle.stores.types import OVERRIDES, Change, Put
from treadle.testing import isolate

TENANT = Meta("tenant.id")


class Prompt(BaseModel):
    text: str = ""
    tokens: int = 3


def work(tenant: str = "a", tokens: int = 1) -> None: ...


def ask(prompt: Prompt) -> None: ...


def bare(value: Any = None) -> None: ...


def stored(app, job):
    return app.store.get([job.id])[job.id]


def keys(app, job):
    return [key for _, key in stored(app, job).keys]


def of(task, tenant):
    return task.using(meta={TENANT.name: tenant})


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda app: app.task(work, limits=[Fair(per="tenant")]), "a task cannot have it"),
        (lambda app: app.queue("q", limits=[Fair(per="a"), Fair(per="b")]), "only one Fair"),
        (lambda app: Fair(per=()), "needs a key"),
        (lambda app: Meta(""), "Meta's name"),
        (lambda app: Concurrency(1, per="@tenant"), r"per=Meta\('tenant'\)"),
        (lambda app: Rate(1, cost=5), "cost must be a string"),
        (lambda app: app.task(work, limits=[Rate(9, cost="token")]), "cost names 'token'.*tokens"),
        (lambda app: app.task(work, limits=[Rate(9, cost="tenant")]).enqueue(), "does not declare as an int"),
        (lambda app: app.task(ask, limits=[Rate(9, cost="prompt.text")]).enqueue(Prompt()), "as an int"),
        (lambda app: App("memory://", inherit="tenant"), "must be a list"),
    ],
)
def test_a_bad_declaration_is_refused(local, declare, message):
    with pytest.raises(InvalidOption, match=message):
        declare(local)


def test_jobs_with_no_key_share_one_under_fair(local):
    local.queue("default", limits=[Fair(per="tenant")])
    local.queue("by meta", limits=[Fair(per=TENANT)])
    task = local.task(bare)
    assert keys(local, task.enqueue()) == keys(local, task.using(queue="by meta").enqueue()) == ["null"]
    assert keys(local, of(task, "a").using(queue="by meta").enqueue()) == keys(local, local.task(work).enqueue("a"))


def test_a_limit_per_meta_holds_for_old_jobs_and_for_those_that_lack_the_entry(store):
    before, task = App(store).task(bare), App(store).task(bare, limits=[Concurrency(1, per=TENANT)])
    for each in before, task:
        of(each, "a").enqueue("a"), of(each, "b").enqueue("b"), each.enqueue("none")
    assert sorted(job.args["value"] for job in task.fetch(9)) == ["a", "b", "none"]


def test_dedupe_per_meta_refuses_a_call_that_lacks_the_entry(local):
    task = local.task(bare, dedupe=Unique(per=TENANT))
    assert [of(task, tenant).enqueue().created for tenant in "aba"] == [True, True, False]
    with pytest.raises(InvalidOption, match=r"meta has no 'tenant\.id'"):
        task.enqueue()


def test_keys_come_from_the_meta_that_middleware_sets(local):
    task, tenants = local.task(bare, dedupe=Unique(per=TENANT), limits=[Rate(1, per=TENANT)]), iter("aba")

    @local.enqueue_middleware
    def add_tenant(jobs):
        jobs[0].meta[TENANT.name] = next(tenants)
        yield

    first, second, third = task.enqueue(), of(task, "a").enqueue(), task.enqueue()
    assert (keys(local, first), keys(local, second), third.id) == (['"a"'], ['"b"'], first.id)


def test_a_cost_follows_paths_and_defaults_and_is_0_for_a_task_that_lacks_it(local):
    local.queue("default", limits=[Rate(9, cost="prompt.tokens"), Rate(5)])
    task = local.task(ask)
    jobs = task.enqueue(Prompt()), task.enqueue(Prompt(tokens=9)), local.task(bare).enqueue()
    assert [keys(local, job) for job in jobs] == [["3"], ["9"], ["0"]]


@pytest.mark.parametrize(
    ("options", "cost"), [({}, 10), ({}, -1), ({"name": "llm", "burst": 4}, 5), ({"name": "llm"}, 2**31)]
)
def test_a_cost_that_is_certain_never_to_fit_is_refused(local, options, cost):
    with pytest.raises(InvalidArguments, match=r"could never start: its cost, 'tokens'"):
        local.task(work, limits=[Rate(9, cost="tokens", **options)]).enqueue(tokens=cost)


def test_a_cost_fails_its_job_unless_an_override_makes_room(store):
    app = App(store)
    negative = App(store).task(work).enqueue("b", -1)
    task = app.task(work, limits=[Rate(9, 60, per="tenant", cost="tokens", name="llm")])
    small, large = task.enqueue("a", 10), App(store).task(work).enqueue("b", 10)
    store.apply(Change(puts=[Put(OVERRIDES, stored(app, small).keys[0][0] + '#"b"', "10")]))
    assert [job.id for job in task.fetch(9)] == [large.id]
    for job, reason in (small, "is 10, and the Rate limit named 'llm' never allows more than 9"), (negative, "not -1"):
        with pytest.raises(JobFailed, match=reason):
            job.result(0)


def test_a_new_ordered_limit_governs_the_jobs_that_are_queued(store):
    first, _, other = map(App(store).task(work).enqueue, "aab")
    assert [job.id for job in App(store).task(work, limits=[Ordered(per="tenant")]).fetch(9)] == [first.id, other.id]


def test_inherited_meta_follows_a_workflow():
    app, seen = App("memory://", inherit=["tenant", "plan"]), {}

    @app.task
    def note(label: str) -> None:
        seen[label] = current_job().meta

    topic = app.topic("news", str)
    topic.subscribe(note)

    @app.task(on_failure=note.using(meta={"plan": "own"}).prepare("failure"))
    def parent() -> None:
        current_job().gather("children", [note.prepare("gathered")])
        note.using(meta={"plan": "own"}).enqueue("own")
        app.enqueue("note", {"label": "by name"})
        topic.publish("published")
        raise Fail("no")

    @app.batch(2)
    def both(items: list[int]) -> None:
        note.enqueue("batch")

    meta = {"tenant": "a", "plan": "pro"}
    with isolate(app) as sandbox:
        parent.using(meta=meta | {"private": "x"}).enqueue()
        both.using(meta=meta).enqueue(1), both.using(meta=meta | {"plan": "free"}).enqueue(2)
        sandbox.drain(raises=False)
    own = dict.fromkeys(("own", "failure"), meta | {"plan": "own"})
    assert seen == dict.fromkeys(("gathered", "by name", "published"), meta) | own | {"batch": {"tenant": "a"}}


@pytest.mark.parametrize("defaults", [{}, {"priority": 2}])
def test_a_gathered_child_takes_its_parents_priority_unless_it_has_its_own(defaults):
    app = App("memory://", defaults=defaults)
    plain, urgent = app.task(bare), app.task(work, priority=0)

    @app.task(priority=7)
    def parent() -> None:
        current_job().gather("children", [plain.prepare(), urgent.prepare(), plain.using(priority=2).prepare()])

    with isolate(app) as sandbox:
        job = parent.enqueue()
        sandbox.drain()
        assert [each.priority for each in app.jobs.filter(parent=job.id)] == [2, 0, 7]


def test_a_move_keeps_state_due_time_and_attempts(app):
    task = app.task(work, attempts=2)
    retrying, running = task.enqueue(), task.enqueue()
    task.fetch(2)[0].fail(ValueError())
    later = task.using(delay=timedelta(days=1)).enqueue()
    jobs = retrying, later, task.using(after=later).enqueue()

    def facts() -> list[tuple[str, datetime, int]]:
        return [(info.state, info.run_at, info.attempt) for info in (job.info() for job in jobs)]

    before = facts()
    assert (later.move("other"), later.move("other"), running.move("other")) == (True, False, False)
    app.queue("other", max_size=1)
    assert app.jobs.move("other") == 2
    assert (facts(), app.queue("other").jobs.count()) == (before, 3)


@pytest.mark.parametrize("action", ["move", "retry"])
def test_a_moved_job_leaves_the_old_queues_limits_and_comes_under_the_new_ones(app, action):
    app.queue("old", limits=[Ordered(name="all"), Concurrency(1, per="tokens")])
    app.queue("new", limits=[Ordered(per="tenant"), Fair(per="tenant"), Rate(9, cost="tokens")])
    task = app.task(work, limits=[Concurrency(5, per="tenant")])
    first, second, other, left = [task.using(queue="old").enqueue(tenant) for tenant in "aabc"]
    for job in second, first, other:
        assert getattr(job, action)(queue="new")
    moved, native = stored(app, first), stored(app, task.using(queue="new").enqueue("a"))
    assert (set(moved.keys), moved.ordered_gates) == (set(native.keys), native.ordered_gates)
    assert {job.id for job in task.fetch(9)} == {first.id, other.id, left.id}


def test_a_moved_job_gets_its_key_once_its_placeholder_has_a_value(local):
    local.queue("new", limits=[Concurrency(1, per="tenant")])
    source, task = local.task(lambda: "a", name="source"), local.task(work)
    job = task.enqueue(source.prepare().future_result)
    assert job.move("new")
    source.fetch(1)[0].complete("a")
    task.using(queue="new").enqueue("a")
    assert len(task.fetch(9)) == 1
