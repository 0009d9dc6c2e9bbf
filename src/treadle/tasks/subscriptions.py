"""A task's subscription to a topic, as the store keeps it."""

from typing import NamedTuple, Self, cast

from treadle.model.stored import parsed, to_text
from treadle.tasks.settings import Settings, storable

TOPICS = "topics"  # a record for each topic, by its name


def topic_scope(topic: str) -> str:
    """The record scope that holds a Subscription for each task that subscribes to the topic."""
    return "topic:" + topic


class Subscription(NamedTuple):
    """The parameter that takes a topic's messages, and the options of the `using` that was subscribed."""

    parameter: str
    settings: Settings

    def dump(self) -> str:
        """The text of its record, which is the bare parameter if it has no options."""
        return to_text([self.parameter, storable(self.settings)]) if self.settings else self.parameter

    @classmethod
    def load(cls, text: str) -> Self:
        """Reads a subscription's record."""
        found = parsed(text, lambda fields: cls(fields[0], cast(Settings, {**fields[1]})))
        return found or cls(text, {})
