"""Follows the advice in errors about values, until the value is taken."""

import dataclasses
import enum
import re
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from pathlib import Path, PosixPath
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, Field, SecretStr

from treadle import InvalidArguments, InvalidOption

from .handlers import drain

SEOUL, PARIS = ZoneInfo("Asia/Seoul"), ZoneInfo("Europe/Paris")


class SafeString(str):
    def __str__(self):
        return self


class Id(int): ...


class Row(dict): ...


class Rows(list): ...


class Level(enum.IntEnum):
    LOW = 1


class Colour(enum.StrEnum):
    RED = "red"


class Pair(NamedTuple):
    a: int
    b: str


class Point(BaseModel):
    x: int


@dataclasses.dataclass
class Box:
    size: int


class Array:
    def tolist(self):
        return [1.5]


class NamedZone(tzinfo):
    """A zone as pytz makes them: it has a name, and keeps one offset whatever the date."""

    def __init__(self, zone, hours):
        self.zone, self.hours = zone, hours

    def utcoffset(self, moment):
        return moment and timedelta(hours=self.hours)

    def dst(self, moment):
        return None


class Moment(datetime):
    """As pendulum's DateTime is."""


NAMES = {each.__name__: each for each in (Counter, OrderedDict, defaultdict, deque, date, Decimal, PosixPath, UUID)}


def send(app, annotation, value):
    """Returns what the handler gets."""
    got = []

    def take(value):
        got.append(value)

    take.__annotations__ = {"value": annotation}
    app.task(name=f"take{len(app.tasks)}")(take).enqueue(value)
    drain(app)
    return got[0]


def follow(app, annotation, value, names):
    """Tries each remedy that the value's refusal names, and returns how many there were."""
    with pytest.raises(InvalidArguments) as caught:
        send(app, annotation, value)
    hints = re.findall(r"Annotate it as (.+?)(?:, or convert|\.$)", str(caught.value))
    conversions = re.findall(r"onvert it with `(.+?)`", str(caught.value))
    for hint in hints:
        arrived = send(app, eval(hint, names), value)
        assert (type(arrived), arrived) == (type(value), value)
    for code in conversions:
        converted = eval(code, {**names, "x": value})
        assert send(app, annotation, converted) == converted
    return len(hints) + len(conversions)


@pytest.mark.parametrize(
    "value",
    [
        *(SafeString("<b>"), Id(1), Row(a=1), Rows([1]), Level.LOW, Colour.RED, Pair(1, "b"), Point(x=1), Box(1)),
        *(defaultdict(list, a=[1]), OrderedDict(a=1), Counter("aab"), deque([1]), {1, 2}, (1, "a"), range(2)),
        *({1: "a"}, {1: "a", "b": "c"}, {SafeString("a"): 1}, {(1, 2): 3}, b"\xff", bytearray(b"a"), "\ud800"),
        *(Path("a"), UUID(int=1), Decimal("1.5"), date(2030, 1, 1), timedelta(1), Moment(2030, 1, 1), Array()),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_remedy_for_an_unannotated_value_works(local, value):
    assert follow(local, Any, value, {**globals(), **NAMES})


def test_a_zone_with_no_name_has_a_remedy(local):
    assert follow(local, datetime, datetime(2030, 1, 1, tzinfo=NamedZone(None, 1)), {"UTC": UTC})


def test_a_class_that_pydantic_lacks_is_sent_as_the_type_that_it_extends(local):
    assert type(send(local, str, SafeString("a"))) is str
    with pytest.raises(InvalidOption, match="standard type that it extends"):
        send(local, SafeString, SafeString("a"))


def test_what_no_annotation_would_mend_is_not_told_to_get_one(local):
    class Hidden(BaseModel):
        note: str | None = Field(None, exclude=True)

    for annotation, value, remedy in [
        (Any, {"user": object()}, r"'value.user' has no JSON form. Its type is object. Replace it with its id"),
        (Hidden, Hidden(note="a"), "Make it an ordinary field"),
        (time, time(9, tzinfo=SEOUL), r"x.replace\(tzinfo=None\)"),
        (SecretStr, "a", "Annotate it with a plain type"),
    ]:
        with pytest.raises(InvalidArguments, match=remedy):
            send(local, annotation, value)


@pytest.mark.parametrize(
    ("sent", "arrives"),
    [
        (datetime(2030, 7, 1, 9, tzinfo=NamedZone("Asia/Seoul", 9)), datetime(2030, 7, 1, 9, tzinfo=SEOUL)),
        (datetime(2030, 7, 1, 9, tzinfo=NamedZone("Europe/Paris", 1)), datetime(2030, 7, 1, 10, tzinfo=PARIS)),
        (Moment(2030, 7, 1, 9, tzinfo=SEOUL), datetime(2030, 7, 1, 9, tzinfo=SEOUL)),
    ],
    ids=["named", "not normalized", "subclass"],
)
def test_a_datetime_of_another_library_keeps_its_zone(local, sent, arrives):
    assert repr(send(local, datetime, sent)) == repr(arrives)
