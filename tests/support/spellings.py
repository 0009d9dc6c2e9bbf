"""Spellings of equal values, by the one that keys use. None is for text that is no such value."""

from decimal import Decimal

from pydantic import BaseModel

from treadle.app import context_of
from treadle.tasks.declarations import declare

TIMES = {
    "2030-01-02T12:00:00Z": [
        *("2030-01-02T12:00:00+00:00[UTC]", "2030-01-02T13:00:00+01:00[Europe/Paris]", "2030-01-02 06:30-0530"),
        *("2030-01-02t12:00:00.0000009z", "2030-01-03T00:00:01+12:00:01", "1893585600", "1893585600000"),
    ],
    "2030-01-02T00:00:00": ["2030-01-02", "2030-01-02T00:00:00.000"],
    "1969-12-31T23:59:59.500000Z": ["-0.5", "1970-01-01T00:59:59,5+01"],
    "9999-12-31T23:59:59.999999": [],
    None: [
        "",
        "noon",
        "2030-02-30",
        "0000-01-01",
        "2030-13-01",
        "0001-01-01T00:00+01:00",
        "1e30",
        "1e999",
        "2030-01-02\n",
    ],
}
NUMBERS = {
    "100": ["100.00", "1E+2", "+0100.", " 10000e-2 "],
    "-0.015": ["-.0150", "-15E-3"],
    "0": ["-0.00", "0E+999"],
    "15E999998": ["1.50e999999"],
    "1234567890123456789012345678901234567890.1": [],
    None: ["", ".", "NaN", "1e", "1\n"],
}


class Line(BaseModel):
    price: Decimal
    parts: list["Line"] = []


def cases(table):
    return [(text, key) for key, texts in table.items() for text in [*texts, *([key] if key else [])]]


def declare_all(app):
    declare(app.store, context_of(app).declarations(app.tasks))
