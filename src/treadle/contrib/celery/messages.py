"""A Celery message, as the arguments of a job."""

import base64
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any, Self

from celery import Celery
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu.message import Message as ReceivedMessage
from kombu.serialization import prepare_accept_content
from kombu.utils import json

META = {"framework": "celery"}  # on every job that holds a message


@dataclass(frozen=True)
class Message:
    """A task message of Celery's protocol 2. Its fields are the parameters of every adopted task."""

    body: str  # the arguments and the callbacks, as the task's serializer wrote them
    envelope: str  # JSON: the headers, the properties, the route and the body's encoding

    @classmethod
    def of(cls, body: str | bytes, envelope: dict[str, Any]) -> Self:
        """Makes a message from what a producer publishes."""
        if isinstance(body, str):
            return cls(body, json.dumps(envelope))
        return cls(base64.b64encode(body).decode(), json.dumps(envelope | {"is_base64": True}))

    @cached_property
    def _fields(self) -> dict[str, Any]:
        return dict(json.loads(self.envelope))

    @property
    def headers(self) -> dict[str, Any]:
        """Celery's headers, and the user's."""
        return dict(self._fields["headers"])

    @property
    def id(self) -> str:
        """Celery's id of the task, which its retries share."""
        return str(self.headers["id"])

    @property
    def priority(self) -> int:
        """The priority, as Celery was given it."""
        return int(self._fields["properties"].get("priority") or 0)

    def time(self, header: str, celery_app: Celery) -> datetime | None:
        """The time in `eta` or `expires`. A naive one is read as Celery's worker reads it."""
        if not (text := self.headers.get(header)):
            return None
        moment: datetime = maybe_make_aware(maybe_iso8601(text), celery_app.timezone)
        return moment

    def redelivered(self) -> Self:
        """The same message, as a broker would deliver it again."""
        delivery = self._fields["delivery_info"] | {"redelivered": True}
        return replace(self, envelope=json.dumps(self._fields | {"delivery_info": delivery}))

    def received(self, celery_app: Celery) -> ReceivedMessage:
        """The message as a consumer gets it. Reading its payload refuses a type that `accept_content` lacks."""
        fields = json.loads(self.envelope)
        body = base64.b64decode(self.body) if fields.pop("is_base64", False) else self.body
        return ReceivedMessage(body, accept=prepare_accept_content(celery_app.conf.accept_content), **fields)
