from __future__ import annotations

import types
from contextlib import closing

import pytest
from pydantic import BaseModel

from treadle import App, InvalidArguments, InvalidOption, UnknownTask, task

from .handlers import add, add_later, drain

pytestmark = pytest.mark.one_backend


@pytest.mark.parametrize("fn", [add, add_later])
def test_a_task_runs_and_gives_its_result(app, fn):
    declared = app.task(fn)
    job = declared.enqueue(2, b=3)
    drain(app)
    assert (job.result(), job.created) == (5, True)
    assert (declared.name, declared.fn, app.tasks[fn.__name__]) == (fn.__name__, fn, declared)


def test_calling_a_task_names_what_to_use_instead(local):
    with pytest.raises(TypeError, match=r"(?s)(?=.*enqueue)(?=.*fn)"):
        local.task(add)(1, 2)


def test_a_name_clash_is_refused_and_another_name_mends_it(local):
    local.task(add)
    with pytest.raises(InvalidOption, match="'add'"):
        local.task(name="add")(add_later)
    local.task(name="sum")(add_later)
    assert sorted(local.tasks) == ["add", "sum"]


def test_a_missing_task_suggests_the_nearest(local):
    local.task(name="send_email")(add)
    with pytest.raises(UnknownTask, match="Did you mean 'send_email'") as caught:
        local.tasks["send_emial"]
    assert str(caught.value) == caught.value.args[0]
    assert "send_emial" not in local.tasks
    assert local.tasks.get("send_emial") is None


def test_an_unbound_task_works_once_it_is_registered(local):
    unbound = task(priority=3)(add)
    with pytest.raises(Exception, match="register"):
        unbound.enqueue(1)
    local.register(unbound)
    job = unbound.enqueue(1)
    drain(local)
    assert (job.result(), job.info().priority) == (1, 3)


def test_options_given_before_registering_survive_it(local):
    unbound = task(add)
    urgent = unbound.using(priority=-1)
    local.register(unbound, prefix="math.")
    info = urgent.enqueue(1).info()
    assert (info.task, info.priority) == ("math.add", -1)


def test_a_module_is_registered_under_a_prefix(local):
    module = types.ModuleType("sums")
    vars(module).update(add=task(add), later=task(add_later), other=3)
    local.register(module, prefix="math.")
    assert sorted(local.tasks) == ["math.add", "math.add_later"]
    assert module.add.enqueue(1).info().task == "math.add"


def test_a_plain_function_cannot_be_registered(local):
    with pytest.raises(InvalidOption, match="task"):
        local.register(add)


def test_the_call_overrides_the_task_which_overrides_the_app():
    with closing(App("memory://", defaults={"queue": "app", "priority": 1, "attempts": 2})) as app:
        declared = app.task(priority=5, attempts=6)(add)
        info = declared.using(attempts=7).enqueue(1).info()
        assert (info.queue, info.priority, info.attempts) == ("app", 5, 7)
        assert declared.enqueue(1).info().attempts == 6


def test_every_kind_of_parameter_arrives(local):
    @local.task
    def everything(first: int, /, second: int = 2, *rest: int, flag: bool = False, **named: str) -> str:
        return repr((first, second, rest, flag, named))

    jobs = [everything.enqueue(1), everything.enqueue(1, 3, 4, 5, flag=True, self="a", first="b")]
    drain(local)
    assert [job.result() for job in jobs] == [
        "(1, 2, (), False, {})",
        "(1, 3, (4, 5), True, {'self': 'a', 'first': 'b'})",
    ]


def test_a_parameter_may_share_a_name_with_an_option(local):
    @local.task
    def echo(self: int, queue: str, id: int, delay: int) -> str:
        return f"{self} {queue} {id} {delay}"

    job = echo.enqueue(self=0, queue="q", id=1, delay=60)
    drain(local)
    assert (job.result(0), job.info().queue) == ("0 q 1 60", "default")


def test_a_postponed_annotation_may_name_a_local_type(local):
    class Point(BaseModel):
        x: int

    @local.task
    def move(point: Point) -> Point:
        return Point(x=point.x + 1)

    job = move.enqueue(Point(x=1))
    drain(local)
    assert job.result() == Point(x=2)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {"subjct": "hi"}, "no parameter 'subjct'. Did you mean 'subject'"),
        ((), {}, "missing 'subject'"),
        (("hi", 1, 2), {}, "too many"),
        (("hi",), {"subject": "ho"}, "multiple values"),
        (("hi", "many"), {}, "'copies'.*integer"),
    ],
)
def test_bad_arguments_fail_at_the_call(local, args, kwargs, message):
    @local.task
    def send(subject: str, copies: int = 1) -> None: ...

    for call in send.enqueue, send.prepare:
        with pytest.raises(InvalidArguments, match=message):
            call(*args, **kwargs)
    assert local.jobs.count() == 0
