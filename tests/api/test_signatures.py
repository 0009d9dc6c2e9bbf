"""Decorators, and the ways to write a default."""

import asyncio
import dataclasses
import functools
import sqlite3
import sys
from typing import Annotated

import fastapi
import pytest
from pydantic import Field, validate_call

from treadle import App, Concurrency, Depends, Every, InvalidArguments, InvalidOption, Unique, current_job
from treadle.testing import isolate, running_job

from .handlers import drain

pytestmark = pytest.mark.one_backend


@pytest.fixture
def sandbox(local):
    with isolate(local) as sandbox:
        yield sandbox


def spied(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        fn(*args, **kwargs)
        return f"{args} {kwargs}"

    return wrapper


def only_args(fn):
    return functools.wraps(fn)(lambda *args: fn(*args))


def only_kwargs(fn):
    return functools.wraps(fn)(lambda **kwargs: fn(**kwargs))


def renamed(fn):
    return functools.wraps(fn)(lambda pk, *args, **kwargs: fn(pk, *args, **kwargs))


def with_db(fn):
    return functools.wraps(fn)(lambda *args, **kwargs: fn(*args, db="injected", **kwargs))


def pair(a: int, b: int = 2) -> str:
    return f"{a} {b}"


def test_a_wrapper_sees_the_call_as_it_was_written(app):
    declared = app.task(spied(pair))
    calls = [((1,), {}), ((1, 2), {}), ((1,), {"b": 2}), ((), {"a": 1})]
    jobs = [declared.enqueue(*args, **kwargs) for args, kwargs in calls]
    by_name = app.enqueue("pair", {"a": 1})
    drain(app)
    assert [job.result() for job in jobs] == [f"{args} {kwargs}" for args, kwargs in calls]
    assert by_name.result() == "() {'a': 1}"
    assert [job.info().args for job in jobs] == [{"a": 1, "b": 2}] * 4


def test_a_wrapper_sees_every_kind_of_parameter_as_it_was_written(local, sandbox):
    @local.task
    @spied
    def everything(a: int, /, b: int = 2, *rest: int, c: int = 3, **named: int) -> str: ...

    calls = [((1,), {}), ((1,), {"b": 5}), ((1, 2, 3, 4), {"c": 5, "a": 6})]
    jobs = [everything.enqueue(*args, **kwargs) for args, kwargs in calls]
    sandbox.drain()
    assert [job.result(0) for job in jobs] == [f"{args} {kwargs}" for args, kwargs in calls]


def test_a_call_that_makes_its_job_later_keeps_how_it_was_written(local, sandbox):
    declared, first = local.task(spied(pair)), local.task(name="first")(lambda: 1)
    gathers = local.task(name="gathers")(lambda: current_job().gather("all", [declared.prepare(1)]))
    local.task(name="fails", attempts=1, on_failure=declared.prepare(1))(lambda: 1 / 0).enqueue()
    local.schedules.add("often", declared.prepare(1), Every(60))
    declared.enqueue(first.prepare().future_result)
    gathers.enqueue()
    sandbox.advance(60)
    sandbox.drain(raises=False)
    assert [info.result for info in declared.jobs] == ["(1,) {}"] * 4
    with running_job():
        assert gathers.fn() == ["(1,) {}"]


def test_how_a_call_was_written_changes_no_key(local):
    declared = local.task(dedupe=Unique())(spied(pair))
    assert declared.enqueue(1).id == declared.enqueue(a=1).id == declared.enqueue(1, 2).id


def test_a_deploy_may_reorder_a_wrapped_functions_parameters(tmp_path):
    def reordered(new: int = 0, b: int = 0, a: int = 0) -> str:
        return f"{a} {b} {new}"

    old, new = (App(f"sqlite:///{tmp_path}/jobs.db") for _ in range(2))
    job = old.task(spied(pair)).enqueue(1, 5)
    new.task(name="pair")(functools.cache(reordered))
    drain(new)
    assert job.result() == "1 5 0"
    old.close()
    new.close()


@pytest.mark.parametrize("decorator", [only_args, only_kwargs, renamed, functools.cache, validate_call])
def test_a_wrapper_gets_a_call_that_it_can_take(local, sandbox, decorator):
    declared = local.task(decorator(pair))
    jobs = [declared.enqueue(1), declared.enqueue(a=1), local.enqueue("pair", {"a": 1})]
    sandbox.drain()
    assert [job.result(0) for job in jobs] == ["1 2"] * 3


def test_a_wrapper_is_found_behind_any_callable(local, sandbox):
    class Shop:
        @spied
        def method(self, a: int, b: int = 2) -> str: ...

        __call__ = method

        def __repr__(self):
            return "shop"

    callables = [Shop().method, Shop(), functools.partial(Shop().method)]
    jobs = [local.task(name=f"t{index}")(each).enqueue(1) for index, each in enumerate(callables)]
    sandbox.drain()
    assert [job.result(0) for job in jobs] == ["(shop, 1) {}"] * 3


def test_a_decorator_may_supply_a_parameter_that_has_a_default(local, sandbox):
    @local.task
    @with_db
    def query(n: int, db: sqlite3.Connection = None) -> str:  # noqa: RUF013
        return f"{n} {db} {current_job().args}"

    job = query.enqueue(5)
    sandbox.drain()
    assert job.result(0) == "5 injected {'n': 5, 'db': None}"


@pytest.mark.parametrize("kind", [str, sqlite3.Connection])
def test_a_supplied_parameter_with_no_default_is_refused_with_the_remedy(local, kind):
    def query(n: int, db: kind) -> None: ...

    with pytest.raises((InvalidArguments, InvalidOption), match=r"decorator.*give the parameter a default"):
        local.task(with_db(query)).enqueue(5)


class Unset:
    pass


UNSET = Unset()


@pytest.mark.parametrize(
    ("hint", "default", "expected"),
    [
        (int, None, None),
        (int, UNSET, UNSET),
        (int | Unset, UNSET, UNSET),
        (int, ..., ...),
        (int, Field(default=3), 3),
        (int, Field(default_factory=lambda: 3), 3),
        (int, fastapi.Query(3), 3),
        (int, dataclasses.field(default=3), 3),
        (int, dataclasses.field(default_factory=lambda: 3), 3),
        (Annotated[int, Field(default=3)], None, None),
    ],
)
def test_a_default_works_however_it_is_written(local, sandbox, hint, default, expected):
    seen = []

    @local.task
    def note(x: hint = default) -> None:
        seen.append((x, current_job().args["x"]))

    note.enqueue()
    note.enqueue(7)
    note.enqueue(expected)
    with pytest.raises(InvalidArguments, match="'x"):
        note.enqueue("seven")
    sandbox.drain()
    assert seen == [(expected, expected), (7, 7), (expected, expected)]


@pytest.mark.parametrize("decorator", [lambda fn: fn, validate_call])
def test_a_field_gives_its_default_and_its_constraints(local, sandbox, decorator):
    @local.task(dedupe=Unique(), limits=[Concurrency(1, per="size")])
    @decorator
    def page(
        size: "Annotated[int, Field(default=3, gt=0)]",
        tags: Annotated[list[int], Field(default_factory=list)],
        *,
        start: int = Field(ge=0),
    ) -> list[int]:
        tags.append(size + start)
        return tags

    jobs = [page.enqueue(start=0), page.enqueue(start=1), page.enqueue(3, start=1)]
    for wrong, message in [({}, "missing 'start'"), ({"start": -1}, "'start'"), ({"start": 0, "size": 0}, "'size'")]:
        with pytest.raises(InvalidArguments, match=message):
            page.enqueue(**wrong)
    assert sandbox.drain() == 2
    assert [job.result(0) for job in jobs] == [[3], [4], [4]]


def test_a_parameter_whose_type_cannot_be_stored_is_left_to_its_default(local, sandbox):
    @local.task
    def use(n: int, client: Unset = UNSET, numbers=iter([1, 2])) -> bool:  # noqa: B008
        return client is UNSET and next(numbers) == 1

    job = use.enqueue(1)
    with pytest.raises(InvalidArguments, match=r"'client'.*leave it to its default"):
        use.enqueue(1, Unset())
    sandbox.drain()
    assert job.result(0) is True


def test_a_default_that_nothing_would_fill_in_is_refused_at_declaration(local):
    def fastapis(*, db: int = fastapi.Depends(int)): ...
    def annotated(db: "Annotated[NotYet, fastapi.Depends(int)]"): ...  # noqa: F821
    def nested(*, db: int = Depends(fastapis)): ...
    def ours(*, db: Annotated[int, Depends(int)]): ...
    def positional(db: int = Depends(int)): ...

    for fn in fastapis, annotated, nested:
        with pytest.raises(InvalidOption, match=r"'db'.*treadle.Depends"):
            local.task(fn)
    with pytest.raises(InvalidOption, match="Make it the default"):
        local.task(ours)
    with pytest.raises(InvalidOption, match="keyword-only"):
        local.task(positional)


LATER = """
@app.task(limits=[Concurrency(1, per="order.id")])
@functools.cache
def ship(order: Order, *, db: OnlyForCheckers = Depends(connect)) -> Order:
    return current_job().step("copy", copy, order)

@app.batch(5)
def ship_all(orders: list[Order]) -> list[Order]:
    return orders

@app.topic("orders", dict).subscribe
def hear(order: Order) -> Order:
    return order

def copy(order: OnlyForCheckers) -> Order:
    return order

@dataclasses.dataclass(frozen=True)
class Order:
    id: int
"""


def test_an_annotation_may_name_a_class_that_is_defined_later(local, sandbox):
    future = "" if sys.version_info >= (3, 14) else "from __future__ import annotations\n"
    module = {**globals(), "app": local}
    exec(future + "def connect() -> OnlyForCheckers: ...\n" + LATER, module)
    order = module["Order"](1)
    jobs = [module[name].enqueue(order) for name in ("ship", "ship_all", "hear")]
    sandbox.drain()
    assert [job.result(0) for job in jobs] == [order] * 3


def test_sync_and_async_wrappers_may_surround_either_kind(local):
    async def later(a: int, b: int = 2) -> str:
        return pair(a, b)

    @functools.wraps(pair)
    async def in_thread(*args):
        return await asyncio.to_thread(pair, *args)

    jobs = [local.task(each).enqueue(1) for each in (only_args(later), in_thread)]
    drain(local)
    assert [job.result() for job in jobs] == ["1 2"] * 2


def test_a_parameter_whose_annotation_has_an_injectors_marker_needs_no_argument(local):
    marker = type("_Marker", (), {"__module__": "dependency_injector.wiring"})()

    def query(n: int, db: Annotated[sqlite3.Connection, marker]) -> str:
        return f"{n} {db}"

    with pytest.raises(InvalidOption, match="only @inject"):
        local.task(query)
    job = local.task(with_db(query)).enqueue(5)
    drain(local)
    assert job.result(0) == "5 injected"
