import enum
import itertools
import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, SecretStr
from pydantic.alias_generators import to_camel
from pydantic.dataclasses import dataclass as checked_dataclass

from treadle import App, InvalidArguments, JobFailed, PayloadTooLarge

from .handlers import AT_ONCE, drain, state

PARIS = ZoneInfo("Europe/Paris")
REPEATED_HOUR = datetime(2025, 10, 26, 2, 30, fold=1, tzinfo=PARIS)
AWKWARD = {"at": REPEATED_HOUR, "ratio": math.nan, "blob": b"\xff\0"}


class Colour(enum.Enum):
    RED = "red"


class Point(BaseModel):
    x: int


class Point3(Point):
    z: int


class Reading(BaseModel):
    at: datetime
    ratio: float
    blob: bytes


@dataclass
class PlainReading:
    at: datetime
    ratio: float
    blob: bytes


@checked_dataclass
class CheckedReading:
    at: datetime
    ratio: float
    blob: bytes
    user_id: int = Field(0, alias="userId")


class Aliased(BaseModel):
    user_id: int = Field(0, alias="userId")
    name: str = Field("", validation_alias="in", serialization_alias="out")


class Swapped(BaseModel):
    a: int = Field(alias="b")
    b: int = Field(alias="a")


@checked_dataclass
class Shifted:
    name: str = Field("", validation_alias="title")
    title: str = Field("", validation_alias=AliasChoices("subtitle", "byline"))


class Camel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, strict=True, extra="forbid")
    sent_at: datetime


@dataclass
class Envelope:
    reading: Reading
    who: Aliased


class Tree(BaseModel):
    reading: PlainReading | None = None
    children: list["Tree"] = []


class Hidden(BaseModel):
    note: str = Field("", exclude=True)


class Login(BaseModel):
    password: SecretStr


def echo_task(app, annotation):
    def echo(value):
        return value

    echo.__annotations__ = {"value": annotation, "return": annotation}
    return app.task(attempts=1)(echo)


def nested(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


UNCHANGED = [
    (int, -(10**400)),
    (float, math.nan),
    (list[float], [-math.inf, -0.0, 0.1 + 0.2, 5e-324]),
    (str, "NUL \0, \u2028, 🧵 and '\"\\"),
    (bytes, bytes(range(256))),
    (Decimal, Decimal("1.10")),
    (UUID, UUID(int=7)),
    (Colour, Colour.RED),
    (Path, Path("a/b")),
    (datetime, REPEATED_HOUR),
    (datetime, datetime(2025, 3, 30, 2, 30, tzinfo=PARIS)),
    (datetime, datetime(2025, 1, 1, 0, 0, 0, 1)),
    (tuple[date, time, timedelta], (date(2025, 1, 1), time(1, 2), timedelta(-1, 0, 1))),
    (dict[int, set[str]], {2: {"a"}, 1: set()}),
    (dict[str, datetime | None], {"a": REPEATED_HOUR, "b": None}),
    (Literal["a", 1] | None, 1),
    (int | str, "1"),
    (Reading, Reading(**AWKWARD)),
    (PlainReading, PlainReading(**AWKWARD)),
    (CheckedReading, CheckedReading(**AWKWARD, userId=7)),
    (Aliased, Aliased(**{"userId": 7, "in": "ann"})),
    (Swapped, Swapped(a=1, b=2)),
    (Shifted, Shifted(title="a", byline="b")),
    (Camel, Camel(sentAt=REPEATED_HOUR)),
    (Envelope, Envelope(Reading(**AWKWARD), Aliased(userId=7))),
    (Tree, Tree(children=[Tree(reading=PlainReading(**AWKWARD))])),
    (Any, {"z": [1, 1.0, True, None, math.nan, 2**70], "a": {}, "": []}),
    (Any, nested(100)),
]


def test_ordinary_values_arrive_unchanged_on_every_store(app):
    shapes = tuple[tuple(annotation for annotation, _ in UNCHANGED[:-1])]
    values = tuple(value for _, value in UNCHANGED[:-1])
    job = echo_task(app, shapes).enqueue(values)
    drain(app)
    assert repr(job.result(0)) == repr(job.info().args["value"]) == repr(values)


@pytest.mark.parametrize(
    ("annotation", "sent", "arrives"),
    [
        *((annotation, value, value) for annotation, value in UNCHANGED),
        (float, 1, 1.0),
        (Point, {"x": 1}, Point(x=1)),
        (Aliased, {"userId": 7}, Aliased(userId=7)),
        (UUID, str(UUID(int=7)), UUID(int=7)),
        (Colour, "red", Colour.RED),
        (Iterable[int], range(3), [0, 1, 2]),
        (Sequence[int], (1, 2), [1, 2]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_ordinary_value_passes(local, annotation, sent, arrives):
    job = echo_task(local, annotation).enqueue(sent)
    drain(local)
    assert repr(job.result(0)) == repr(arrives)


@pytest.mark.parametrize(
    ("annotation", "value", "remedy"),
    [
        (SecretStr, SecretStr("hunter2"), "stars"),
        (Login, Login(password="hunter2"), "stars"),
        (Point, Point3(x=1, z=2), "Annotate it as Point3"),
        (list[Point], [Point3(x=1, z=2)], "Annotate it as Point3"),
        (Hidden, Hidden(note="hunter2"), "excluded"),
        (Any, datetime.now(UTC), "Annotate it as datetime"),
        (Any, {"pair": (1, 2)}, "Annotate it as tuple"),
        (Any, {1: "a"}, "int"),
        (Any, b"hunter2", "Annotate it as bytes"),
        (Any, object(), "no JSON form"),
        (Annotated[int, AfterValidator(lambda n: n + 1)], 1, "validator"),
        (int, "hunter2", "integer"),
        (str, "\ud800", "."),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_would_arrive_changed_is_refused(local, annotation, value, remedy):
    with pytest.raises(InvalidArguments, match=f"'value.*{remedy}") as caught:
        echo_task(local, annotation).enqueue(value)
    assert "hunter2" not in str(caught.value)
    assert local.jobs.count() == 0


def test_a_generator_arrives_as_a_list(local):
    job = echo_task(local, Iterable[int]).enqueue(n * n for n in range(3))
    drain(local)
    assert job.result(0) == [0, 1, 4]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
ZONES = st.sampled_from([None, PARIS, ZoneInfo("Australia/Lord_Howe"), ZoneInfo("UTC")])
MOMENTS = st.datetimes(datetime(1850, 1, 1), datetime(2400, 1, 1), timezones=ZONES)
FIELDS = {"at": MOMENTS, "ratio": st.floats(), "blob": st.binary()}


def test_any_value_of_the_declared_type_comes_back_the_same(local):
    echo = echo_task(local, tuple[Any, Reading, PlainReading, Decimal])

    def essence(value):
        plain, *readings, amount = value
        return repr([plain, amount, [(r.at.isoformat(), r.at.tzinfo, r.ratio, r.blob) for r in readings]])

    @settings(max_examples=100, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(
        st.tuples(
            JSON,
            st.builds(Reading, **FIELDS),
            st.builds(PlainReading, **FIELDS),
            st.decimals(allow_nan=False, allow_infinity=False),
        )
    )
    def round_trip(value):
        assert essence(echo.enqueue(value).result(30)) == essence(value)

    with local.worker():
        round_trip()


def test_nesting_has_a_stated_limit(local):
    echo = echo_task(local, Any)
    loop = []
    loop.append(loop)
    for value in nested(101), nested(5000), loop:
        with pytest.raises(PayloadTooLarge, match="100 levels"):
            echo.enqueue(value)


def doubled(times):
    value = ["x"]
    for _ in range(times):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("annotation", "make"),
    [
        (str, lambda: "x" * 1000),
        (str, lambda: "é" * 600),
        (Any, lambda: doubled(60)),
        (Iterable[int], itertools.count),
        (list[int], lambda: range(10**12)),
    ],
)
def test_max_payload_refuses_without_expanding_the_value(annotation, make):
    with closing(App("memory://", max_payload=1000)) as app:
        with pytest.raises(PayloadTooLarge, match="1000 bytes"):
            echo_task(app, annotation).enqueue(make())
        assert app.jobs.count() == 0


@pytest.mark.parametrize(
    ("result", "error"), [(3, "InvalidArguments"), ("x" * 2000, "PayloadTooLarge")], ids=["type", "size"]
)
def test_a_bad_result_fails_the_job_for_good(store, result, error):
    app = App(store, max_payload=1000)

    @app.task(backoff=AT_ONCE)
    def produce() -> str:
        return result

    job = produce.enqueue()
    drain(app)
    with pytest.raises(JobFailed) as caught:
        job.result(0)
    assert [(each.attempt, each.type) for each in caught.value.info.errors] == [(1, error)]


def test_arguments_that_a_worker_rejects_wait_for_a_newer_one(store, clock):
    old, new = App(store), App(store)

    @old.task(name="greet", retry_on=(OSError,))
    def before(name: int) -> None: ...

    @new.task
    def greet(name: str) -> str:
        return name

    job = greet.enqueue("ann")
    old.worker().run_once()
    assert state(job) == "retrying"
    assert old.job(job.id).info().args == before.job(job.id).info().args == {"name": "ann"}
    clock.advance(10)
    drain(new)
    assert job.result(0) == "ann"


def test_values_are_typed_through_a_task_and_json_otherwise(local):
    echo = echo_task(local, Point)
    job = echo.enqueue(Point(x=1))
    drain(local)
    for typed in echo.job(job.id).info(), *echo.jobs:
        assert (typed.args, typed.result) == ({"value": Point(x=1)}, Point(x=1))
    for plain in local.job(job.id).info(), *local.jobs:
        assert (plain.args, plain.result) == ({"value": {"x": 1}}, {"x": 1})
