"""Pins the few private APIs of other libraries that Treadle uses because no public one serves."""

import asyncio

import pytest
from pydantic import BaseModel, PrivateAttr

from treadle import InvalidArguments
from treadle.tasks.values.codec import Codec
from treadle.worker.running_loop import outside_the_loop


class Reading(BaseModel):
    raw: bytes
    level: float
    _seen: bool = PrivateAttr(default=False)


def test_pydantic_builds_a_models_validator_and_serializer_anew():
    """`_use_prebuilt=False`. The model's own would write infinity as null, and refuse bytes that are not UTF-8."""
    codec, reading = Codec(Reading, "A reading"), Reading(raw=b"\xff", level=float("inf"))
    assert codec.decode(codec.encode(reading, 1000)) == reading


def test_pydantic_shows_a_models_private_attributes():
    """`__pydantic_private__`."""
    reading = Reading(raw=b"", level=0)
    reading._seen = True
    with pytest.raises(InvalidArguments, match="_seen"):
        Codec(Reading, "A reading").encode(reading, 1000)


def test_asyncio_lets_the_test_kit_hide_the_running_loop():
    """`_set_running_loop`."""

    async def main():
        loop = asyncio.get_running_loop()
        with outside_the_loop(), pytest.raises(RuntimeError):
            asyncio.get_running_loop()
        assert asyncio.get_running_loop() is loop

    asyncio.run(main())


def test_asyncio_lets_the_test_kit_run_a_second_loop_inside_a_task():
    """`_leave_task` and `_enter_task`."""

    async def main():
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        with outside_the_loop():
            assert asyncio.current_task(loop) is None  # or else Python 3.14 would hang on the next line
            assert asyncio.run(asyncio.sleep(0, "ran")) == "ran"
        assert asyncio.current_task() is task

    asyncio.run(main())


def test_sqlalchemy_shows_a_sessions_state_and_how_it_joined_a_connection():
    """`_state` and `_connections`."""
    from sqlalchemy import NullPool, create_engine
    from sqlalchemy.orm import Session

    with create_engine("sqlite://", poolclass=NullPool).begin() as connection, Session(connection) as session:
        session.connection()
        transaction = session.get_transaction()
        assert transaction._state.name == "ACTIVE"
        assert transaction._connections[connection][:3] == (connection, connection.get_transaction(), False)
