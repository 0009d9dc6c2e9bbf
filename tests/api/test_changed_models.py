"""A stored value meets code in which its model has changed."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, NotRequired

import pytest
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, computed_field, model_serializer, model_validator
from pydantic.dataclasses import dataclass as checked_dataclass
from typing_extensions import TypedDict

from treadle import App, Backoff, InvalidArguments, JobFailed, current_job

from .handlers import drain, state

pytestmark = pytest.mark.one_backend

LATER = Backoff.fixed(3600)
LOST = r"lang' was stored, and this code has no such field"


class Old(BaseModel):
    lang: str = "en"


class New(BaseModel):
    language: str = "en"


class Ignoring(New, extra="ignore"): ...


class Allowing(New, extra="allow"): ...


class Computing(New):
    @computed_field
    def lang(self) -> str:
        return "en"


class WithInit(New):
    def __init__(self, **data):
        super().__init__(**data)


@dataclass
class NewData:
    language: str = "en"
    size: int = field(default=0, init=False)


@checked_dataclass
class NewChecked:
    language: str = "en"


class NewDict(TypedDict):
    language: NotRequired[str]


class Pair(NamedTuple):
    first: New


class Other(BaseModel):
    kind: Literal["other"]


class Outer(BaseModel):
    inner: list[New]


class Aliased(BaseModel):
    language: str = Field("en", validation_alias=AliasChoices("language", "lang"))


def migrating(change, mode="before"):
    class Migrating(New):
        @model_validator(mode=mode)
        @classmethod
        def migrate(cls, data, info):  # in the mode "wrap", the second is the handler
            changed = change(data) if isinstance(data, dict) and "lang" in data else data
            return info(changed) if mode == "wrap" else changed

    return Migrating


def moved(data):
    data["language"] = data.pop("lang")
    return data


def copied(data):
    return {**data, "language": data["lang"]}


class MigratingInit(New):
    def __init__(self, **data):
        super().__init__(**copied(data))


def declare(app, annotation):
    def greet(value):
        return repr(value)

    greet.__annotations__ = {"value": annotation}
    return app.task(name="greet", attempts=2, backoff=LATER, retry_on=(OSError,))(greet)


def deploy(local, before, value, after):
    """Enqueues under one annotation, and runs the job under another."""
    job, newer = declare(local, before).enqueue(value), App(local.store)
    declare(newer, after)
    newer.worker().run_once()
    return job


def test_the_job_waits_for_a_worker_that_it_fits(app):
    job = deploy(app, Old, Old(lang="de"), New)
    assert (state(job), job.info().errors[0].type) == ("retrying", "InvalidArguments")
    job.retry()
    drain(app)
    assert job.result(0) == "Old(lang='de')"


DE = Old(lang="de")


class OldOuter(BaseModel):
    inner: list[Old]


@dataclass
class OldData:
    lang: str
    size: int = field(default=0, init=False)


@pytest.mark.parametrize(
    ("before", "value", "after"),
    [
        *((Old, DE, each) for each in (Ignoring, Computing, WithInit, NewChecked, NewDict, Other | New | None)),
        (OldData, OldData("de"), NewData),
        (dict[str, list[Old]], {"a": [DE]}, dict[str, list[New]]),
        (tuple[Old], (DE,), Pair),
        (OldOuter, OldOuter(inner=[DE]), Outer),
        (Old, DE, migrating(lambda data: data)),
    ],
)
def test_a_renamed_field_is_not_dropped(local, before, value, after):
    job = deploy(local, before, value, after)
    assert state(job) == "retrying"
    assert LOST in job.info().errors[0].message
    assert "'de'" not in job.info().errors[0].message


@pytest.mark.parametrize(
    "after",
    [
        Aliased,
        Allowing,
        MigratingInit,
        migrating(moved),
        migrating(copied),
        migrating(copied, "wrap"),
        migrating(lambda data: copied(dict(data))),
        Annotated[New, BeforeValidator(copied)],
    ],
)
def test_code_that_reads_the_old_name_gets_the_value(local, after):
    assert "='de'" in deploy(local, Old, DE, after).result(0)


def test_a_validator_may_drop_or_merge_fields_but_hides_no_other(local):
    class Two(Old):
        region: str

    def outcome(change):
        app = App("memory://")
        job = deploy(app, Two, Two(lang="de", region="AT"), migrating(change))
        info = job.info()
        app.close()
        return info.result or info.errors[0].message

    assert "'de-AT'" in outcome(lambda data: {**data, "language": f"{data['lang']}-{data['region']}"})
    assert "'de'" in outcome(lambda data: {"language": data["lang"]})
    assert "region' was stored" in outcome(moved)
    assert "region' was stored" in outcome(copied)


def test_keys_that_a_model_writes_and_ignores_are_no_fields(local):
    class Tagged(Computing):
        note: str = Field("", exclude=True)

        @model_serializer(mode="wrap")
        def tag(self, write):
            return {**write(self), "tag": 1}

    assert "'de'" in deploy(local, Tagged, Tagged(language="de"), Tagged).result(0)


def test_json_from_outside_may_have_more_keys(local):
    payload = {"language": "de", "signature": "x"}
    greet = declare(local, New)

    @local.task
    def download() -> dict[str, Any]:
        return payload

    @local.task
    def both(raw: New, checked: New) -> str:
        return raw.language + checked.language

    drain(local)
    jobs = greet.enqueue(payload), App(local.store).enqueue("greet", {"value": payload})
    mixed = both.enqueue(download.prepare().future_result, New())
    drain(local)
    assert [job.result(0) for job in (*jobs, mixed)] == ["New(language='de')"] * 2 + ["deen"]


def test_a_subscriber_may_read_a_part_of_the_message(local):
    class Message(New):
        more: int

    topic = local.topic("news", Message)

    @topic.subscribe
    def read(message: New) -> str:
        return message.language

    [job] = topic.publish(Message(language="de", more=1))
    drain(local)
    assert job.result(0) == "de"


def test_results_inputs_and_steps_keep_their_fields_too(app):
    def release(app, model):
        def make() -> model:
            return DE

        @app.task(name="flow", backoff=LATER, attempts=2)
        def flow() -> None:
            current_job().step("make", make)
            raise OSError

        return app.task(name="make")(make), flow, declare(app, list[model])

    newer = App(app.store)
    (make, flow, _), (new_make, _, greet) = release(app, Old), release(newer, New)
    made, stepped = make.enqueue(), flow.enqueue()
    app.worker().run_once()
    app.worker().run_once()
    with pytest.raises(InvalidArguments, match=LOST):
        new_make.job(made.id).result(0)
    assert newer.job(made.id).result(0) == {"lang": "de"}

    dependant = greet.using(attempts=1).enqueue([new_make.job(made.id).future_result])
    stepped.retry()
    drain(newer)
    for job in dependant, stepped:
        with pytest.raises(JobFailed, match=LOST):
            job.result(0)


def transfer(*names):
    return NamedTuple("Transfer", [(name, str) for name in names])


Transfer, Swapped = transfer("payer", "payee"), transfer("payee", "payer")
MOVED = "'Transfer.payee' was stored as item 2, and is item 1 in this code"


def test_a_named_tuples_fields_do_not_take_each_others_values(app):
    job = deploy(app, list[Transfer], [Transfer("ada", "bob")], list[Swapped])
    assert (state(job), app.job(job.id).info().errors[0].type) == ("retrying", "InvalidArguments")
    assert MOVED in job.info().errors[0].message
    job.retry()
    drain(app)
    assert job.result(0) == "[Transfer(payer='ada', payee='bob')]"


def test_a_named_tuple_may_rename_a_field_or_add_one_at_its_end(local):
    class Transfer(NamedTuple):
        sender: str
        payee: str
        note: str = ""

    job = deploy(local, transfer("payer", "payee"), ("ada", "bob"), Transfer)
    assert job.result(0) == "Transfer(sender='ada', payee='bob', note='')"


def test_a_named_tuple_keeps_its_order_as_a_result_and_as_a_dependants_input(app):
    def release(app, kind):
        def make() -> kind:
            return kind(payer="ada", payee="bob")

        return app.task(name="make")(make), declare(app, kind)

    newer = App(app.store)
    (make, _), (new_make, greet) = release(app, Transfer), release(newer, Swapped)
    made = make.enqueue()
    drain(app)
    assert newer.job(made.id).result(0) == ["ada", "bob"]
    with pytest.raises(InvalidArguments, match=MOVED):
        new_make.job(made.id).result(0)
    dependant = greet.using(attempts=1).enqueue(new_make.job(made.id).future_result)
    drain(newer)
    with pytest.raises(JobFailed, match=MOVED):
        dependant.result(0)
