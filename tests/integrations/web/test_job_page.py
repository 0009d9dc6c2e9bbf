"""A job's page: its steps, output and log, and sending it a signal."""

import html
import logging
import re
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum
from typing import Annotated, Literal, NotRequired

import pytest
from pydantic import BaseModel, BeforeValidator, Field
from typing_extensions import TypedDict

from treadle import InvalidArguments, Signal, current_job
from treadle.stores.types import Change
from treadle.tasks.values.outline import check_against
from treadle.workflows.signals import codec_of
from treadle.workflows.step_records import StepRecord, put_step

from .conftest import mounted, on_sqlite


class Approval(BaseModel):
    by: str
    amount: int = 0


def text_of(response, section=None):
    page = re.search(rf'id="{section}".*?</section>', response.text, re.DOTALL)[0] if section else response.text
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def form_of(response):
    return dict(re.findall(r'name="(signal|wait)" value="([^"]*)"', response.text))


@pytest.fixture
def refund(app):
    @app.task(logs=True)
    def refund() -> list[str]:
        job = current_job()
        logging.getLogger("shop").warning("<i>checking</i>")
        job.emit({"note": "<i>begun</i>"})
        job.step("<i>load</i>", lambda: {"total": 12})
        return [job.wait(name, Signal("approved", Approval)).by for name in ("first", "second")]

    job = refund.using(id="a/b").enqueue()
    app.worker().drain(30)
    return job


@on_sqlite
def test_steps_output_and_log_are_shown_as_text(app, refund):
    page = mounted(app).get("/job?id=a/b&steps=x&output=99999999999999999999&log=0")
    assert "<i>" not in page.text
    assert re.search(
        r'load</i> completed .* took .* {"total": 12} first waiting .* signal “approved”', text_of(page, "steps")
    )
    assert '{"note": "<i>begun</i>"}' in text_of(page, "output")
    assert "WARNING shop <i>checking</i>" in text_of(page, "log")


@on_sqlite
def test_a_signal_is_checked_and_sent_once_and_only_to_the_wait_that_was_shown(app, refund):
    client, read_only = mounted(app), mounted(app, read_only=True)
    form = form_of(client.get("/job?id=a/b"))

    def send(value, through=client):
        return through.post("/job?id=a/b", data=form | {"value": value})

    assert not form_of(read_only.get("/job?id=a/b"))
    assert send('{"by": "eve"}', read_only).status_code == 403
    for value, words in ("yes", "not JSON"), ("5", "takes Approval"), ('{"amount": 1}', "by: Field required"):
        assert (refused := send(value)).status_code == 400
        assert words in text_of(refused)
    assert "was sent." in text_of(send('{"by": "ana"}'))
    assert "nothing more was sent" in text_of(send('{"by": "ana"}'))
    app.worker().drain(30)
    assert "nothing more was sent" in text_of(send('{"by": "ana"}'))
    form = form_of(client.get("/job?id=a/b"))
    send('{"by": "bo"}')
    app.worker().drain(30)
    assert (refund.result(0), refund.info().errors) == (["ana", "bo"], [])


@on_sqlite
def test_long_lists_show_their_ends_and_lead_to_the_rest(app):
    @app.task(logs=True)
    def long():
        for number in range(1, 301):
            current_job().emit(f"value-{number}")
            logging.getLogger("shop").info("line-%d.", number)

    job = long.enqueue()
    app.worker().drain(30)
    steps = {at: StepRecord("step", "", "running" if at == 7 else "completed", at) for at in range(1, 301)}
    app.store.apply(Change(puts=[put_step(job.id, 0, f"step-{at}", step) for at, step in steps.items()]))

    def shown(query, word):
        return list(map(int, re.findall(rf"{word}-(\d+)", text_of(mounted(app).get(f"/jobs/{job.id}?{query}")))))

    assert shown("", "step") == [7, *range(251, 301)]
    assert shown("steps=1", "step") == shown("output=1", "value") == [*range(1, 51)]
    assert shown("", "value") == [*range(251, 301)]
    assert (shown("", "line"), shown("log=100", "line")) == ([*range(101, 301)], [*range(1, 201)])


@dataclass
class Note:
    text: str
    tags: list[str] = field(default_factory=list)


class Tree(BaseModel):
    name: str = Field(alias="Name")
    children: list["Tree"] = []


class Part(TypedDict):
    size: int
    at: NotRequired[datetime]


@pytest.mark.parametrize(
    ("kind", "fits", "refused"),
    [
        (bool, '"yes"', '"maybe"'),
        (int | None, "null", "1.5"),
        (Literal["a.b", "c"], '"a.b"', '"b"'),
        (Note, '{"text": "", "more": 1}', '{"text": "", "tags": [1]}'),
        (Tree, '{"Name": "a", "children": [{"name": "b"}]}', '{"Name": "a", "children": [1]}'),
        (Part, '{"size": 1}', "{}"),
        (list[Annotated[int, BeforeValidator(len)]], '["four"]', '"four"'),
        (set[Enum("Colour", {"RED": "red"})], '["red"]', "{}"),
    ],
)
def test_an_outline_refuses_only_what_its_type_refuses(kind, fits, refused):
    codec = codec_of(Signal("any", kind))
    codec.decode(fits)
    check_against(codec.outline, fits, "It")
    with pytest.raises(InvalidArguments):
        codec.decode(refused)
    with pytest.raises(InvalidArguments, match="It does not fit"):
        check_against(codec.outline, refused, "It")
