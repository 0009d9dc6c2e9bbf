"""A `per` path gives each call its own value, or is refused."""

from dataclasses import dataclass
from datetime import datetime
from typing import Generic, NamedTuple, NewType, TypeVar

import pytest
from pydantic import BaseModel, ConfigDict, Field, RootModel, computed_field, model_serializer
from pydantic.alias_generators import to_camel
from typing_extensions import TypeAliasType

from treadle import App, Concurrency, Every, InvalidArguments, InvalidOption, Ordered, Unique
from treadle.tasks.declarations import own_job
from treadle.tasks.manifest import QueueRules
from treadle.tasks.task import definition_of

T = TypeVar("T")
UNSET = object()


class Order(BaseModel):
    user_id: int
    secret: int = Field(0, exclude=True)

    @property
    def derived(self) -> int:
        return self.user_id

    @computed_field
    def computed(self) -> int:
        return self.user_id


class Camel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)
    user_id: int


class Swapped(BaseModel):
    a: int = Field(alias="b")
    b: int = Field(alias="a")


class Open(BaseModel, extra="allow"):
    pass


class Written(BaseModel):
    n: int

    @model_serializer
    def write(self):
        return {"n": self.n, "twice": self.n * 2}


@dataclass
class Box(Generic[T]):
    item: T


class Pair(NamedTuple):
    user_id: int


Aliased = TypeAliasType("Aliased", Order)
Renamed = NewType("Renamed", Order)


def taking(hint):
    def take(x: hint) -> None: ...

    return take


def test_a_path_that_the_type_rules_out_is_refused_at_the_declaration(local):
    for hint, path in [
        *((Order, path) for path in ("x.derived", "x.computed", "x.secret", "x.user_id.real")),
        *((hint, "x.usr") for hint in (Aliased, Renamed, RootModel[Order], Order | None)),
        (RootModel[Order], "x.root.user_id"),
        (RootModel[int], "x.root"),
        (Box[Order], "x.item.usr"),
        (dict[str, Order], "x.any.usr"),
        (Camel, "x.userId"),
        (Swapped, "x.a"),
        (Pair, "x.user_id"),
        (datetime, "x.year"),
        (list[Order], "x.0"),
    ]:
        for options in ({"dedupe": Unique(per=path)}, {"limits": [Ordered(per=path)]}):
            with pytest.raises(InvalidOption, match=f"per names '{path}'"):
                local.task(taking(hint), name="take", **options)


def test_a_path_that_is_stored_tells_calls_apart(local):
    for number, (hint, path, make) in enumerate(
        [
            *(
                (hint, "x.user_id", lambda n: {"user_id": n})
                for hint in (Aliased, Renamed, RootModel[Order], Open, dict)
            ),
            (Camel, "x.user_id", lambda n: Camel(userId=n)),
            (Box[Order], "x.item.user_id", lambda n: Box(Order(user_id=n))),
            (RootModel[dict[str, int]], "x.root", lambda n: {"root": n}),
            (Written, "x.twice", lambda n: Written(n=n)),
            (Order | None, "x.user_id", lambda n: Order(user_id=n) if n else None),
        ]
    ):
        task = local.task(taking(hint), name=f"take{number}", dedupe=Unique(per=path))
        assert [task.enqueue(make(n)).created for n in (0, 1, 0, 1)] == [True, True, False, False], hint


@pytest.mark.parametrize("owner", ["dedupe", "task", "queue"])
def test_a_call_that_lacks_the_path_is_refused(local, owner):
    limits = [Concurrency(1, per="x.user")]
    options = {"dedupe": {"dedupe": Unique(per="x.user")}, "task": {"limits": limits}, "queue": {}}[owner]
    local.queue("default", limits=limits if owner == "queue" else [])
    task, topic = local.task(lambda x: None, name="take", **options), local.topic("placed", dict)
    topic.subscribe(task)
    local.worker().run_once()
    for enqueue in (task.enqueue, topic.publish, lambda x: App(local.store).enqueue("take", {"x": x})):
        with pytest.raises(InvalidArguments, match="'x' has no 'user'"):
            enqueue({"usr": 1})
    with pytest.raises(InvalidArguments, match="'x' has no 'user'"):
        App(local.store).enqueue("take", {"x": ["user"]})
    assert task.enqueue({"user": None}).created


class Place(BaseModel):
    region: str = "eu"
    zone: int = Field(0, alias="Zone")


@dataclass
class Parcel:
    origin: Place
    since: datetime = datetime(2020, 1, 1)


def test_a_field_that_a_caller_by_name_leaves_out_has_its_default(local):
    task = local.task(taking(Parcel | None), name="take", dedupe=Unique(per=("x.origin.region", "x.since")))
    local.task(taking(Place), name="zoned", dedupe=Unique(per="x.zone"))
    local.queue("far", limits=[Concurrency(1, per="x.region")])
    local.task(taking(Place), name="far", queue="far")
    local.worker().run_once()
    producer, typed = App(local.store), task.enqueue(Parcel(Place()))
    assert producer.enqueue("take", {"x": {"origin": {}}}).id == typed.id
    assert all(producer.enqueue("take", {"x": x}).created for x in ({"origin": {"region": "us"}}, None))
    far = producer.enqueue("far", {"x": {}})
    assert [key for _, key in local.store.get([far.id])[far.id].keys] == ['"eu"']
    with pytest.raises(InvalidArguments, match="has no 'zone'"):
        producer.enqueue("zoned", {"x": {"Zone": 1}})


def test_a_queues_path_is_checked_against_the_tasks_types(local):
    local.queue("default", limits=[Concurrency(1, per="x.a")])
    with pytest.raises(InvalidOption, match="stored as 'b'"):
        local.task(taking(Swapped)).enqueue(Swapped(a=1, b=2))


def test_a_default_is_a_key_only_if_every_call_gets_the_same(local):
    @local.task
    def take(made: list[int] = Field(default_factory=list), same=UNSET) -> None: ...  # noqa: B008

    for path in ("made", "same.field"):
        with pytest.raises(InvalidArguments, match="was left out"):
            take.using(dedupe=Unique(per=path)).enqueue()
    assert [take.using(dedupe=Unique(per="same")).enqueue().created for _ in "ab"] == [True, False]


def test_a_schedule_whose_arguments_lack_the_path_is_refused(local):
    task = local.task(taking(dict), dedupe=Unique(per="x.user"))
    with pytest.raises(InvalidArguments, match="has no 'user'"):
        local.schedules.add("often", task.prepare({}), Every(1))
    with pytest.raises(InvalidArguments, match="has no 'user'"):
        local.task(taking(dict), name="other", dedupe=Unique(per="x.user"), schedule=Every(1, args={"x": {}}))


def test_a_stored_job_that_lacks_a_new_limits_path_still_runs(local, caplog):
    job = local.task(taking(dict), name="take").enqueue({})
    newer = App(local.store)
    newer.task(taking(dict), name="take", limits=[Concurrency(1, per="x.user")])
    for _ in range(2):
        newer.worker().run_once()
    assert job.info().state == "completed"
    assert "'x' has no 'user'" in caplog.text


def test_a_job_with_no_caller_to_refuse_is_never_merged_for_a_path_that_it_lacks(local):
    task = local.task(taking(dict), dedupe=Unique(per="x.user"), limits=[Ordered(per="x.user")])
    calls = ['{"x":{}}', '{"x":{}}', '{"x":{"user":1}}', '{"x":{"user":1}}']
    jobs = [own_job(definition_of(task).manifest, QueueRules(), str(n), args) for n, args in enumerate(calls)]
    assert [each.created for each in local.store.enqueue(jobs)] == [True, True, True, False]
