"""A kombu transport that only publishes. It routes each task message to queues as a broker would."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from celery import Celery
from kombu.connection import Connection
from kombu.transport import base

from treadle import InvalidOption, StoreUnavailable, TreadleError
from treadle.contrib.celery.messages import Message

Send = Callable[[Message, Sequence[str]], object]  # takes a message and its queues


def replace_broker(celery_app: Celery, send: Send) -> None:
    """Gives the app's task messages to `send`. Only a connection to some other URL still reaches a broker."""

    class Transport(base.Transport):
        driver_type = driver_name = "treadle"
        connection_errors = (StoreUnavailable,)  # so that callers get kombu's OperationalError, as from a broker

        def establish_connection(self) -> "Transport":
            return self

        def create_channel(self, connection: object) -> _Channel:
            return _Channel(self, celery_app, send)

        def close_connection(self, connection: object) -> None:
            """Does nothing, since the store keeps its own connections."""

        def close_channel(self, channel: object) -> None:
            """Does nothing, since a channel holds no resource."""

    def connect(url: str | None = None, *args: Any, **options: Any) -> Connection:
        conf = celery_app.conf
        if url and url not in (conf.broker_url, conf.broker_read_url, conf.broker_write_url):
            return Connection(url, *args, **options)
        return Connection("treadle", transport=Transport)

    vars(celery_app).pop("amqp", None)  # with any pool of producers that it has made
    celery_app.amqp.Connection = connect
    celery_app.amqp.create_task_message = celery_app.amqp.as_task_v2  # whatever `task_protocol` says


class _Channel(base.StdChannel):
    """The part of an AMQP channel that a producer uses."""

    def __init__(self, connection: base.Transport, celery_app: Celery, send: Send) -> None:
        self.connection = connection
        self._celery_app = celery_app
        self._send = send
        self._exchange_types: dict[str, str] = {}
        self._bindings: set[tuple[str, str, str]] = set()  # exchange, key and queue
        self._declared: set[str] = set()

    def exchange_declare(self, exchange: str, type: str = "direct", **_: Any) -> None:
        self._exchange_types[exchange] = type

    def queue_declare(self, queue: str, passive: bool = False, **_: Any) -> tuple[str, int, int]:
        if passive:  # a way to count a queue's messages
            self.basic_consume()
        return queue, 0, 0

    def queue_bind(self, queue: str, exchange: str, routing_key: str = "", **_: Any) -> None:
        self._bindings.add((exchange, routing_key or "", queue))

    def prepare_message(
        self, body: Any, priority: int | None, content_type: str, content_encoding: str, headers: Any, properties: Any
    ) -> tuple[Any, dict[str, Any]]:
        # Celery passes on each option that it does not know, and AMQP can carry only plain values as properties.
        plain = {name: value for name, value in properties.items() if isinstance(value, str | int | float)}
        return body, {
            "headers": headers,
            "properties": plain | {"priority": priority},
            "content_type": content_type,
            "content_encoding": content_encoding,
        }

    def basic_publish(self, message: tuple[Any, dict[str, Any]], exchange: str, routing_key: str, **_: Any) -> None:
        body, envelope = message
        if exchange == self._celery_app.conf.event_exchange:
            return  # events are for monitors such as Flower, and none can listen
        if not {"task", "id"} <= envelope["headers"].keys():
            raise TreadleError("An adopted Celery app carries only tasks. Use a kombu.Connection for other messages.")
        delivery = {"exchange": exchange, "routing_key": routing_key}
        self._send(Message.of(body, envelope | {"delivery_info": delivery}), self._queues(exchange, routing_key))

    def basic_consume(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TreadleError("An adopted Celery app has no broker to read. Run `treadle worker`, or use its App.")

    basic_get = basic_qos = queue_purge = basic_consume

    def close(self) -> None:
        """Does nothing, since a channel holds no resource."""

    def _queues(self, exchange: str, key: str) -> list[str]:
        known = self._celery_app.amqp.queues
        if not exchange:
            return [key]
        for name in known.keys() - self._declared:  # as Celery's workers do when they start
            known[name](self).declare()
            self._declared.add(name)
        kind = self._exchange_types.get(exchange, "direct")
        bound = {name for each, pattern, name in self._bindings if each == exchange and _matches(kind, pattern, key)}
        if not bound:
            raise InvalidOption(f"No queue of task_queues takes the routing key {key!r} from exchange {exchange!r}.")
        # A Broadcast queue has a new name in each process, and a lasting alias.
        return sorted({(name in known and known[name].alias) or name for name in bound})


def _matches(kind: str, pattern: str, key: str) -> bool:
    if kind == "topic":
        return _words_match(pattern.split("."), key.split("."))
    return kind == "fanout" or pattern == key


def _words_match(pattern: list[str], words: list[str]) -> bool:
    """AMQP's rule for topics: `*` is one word, and `#` is any number."""
    if not pattern:
        return not words
    if pattern[0] == "#":
        return any(_words_match(pattern[1:], words[skipped:]) for skipped in range(len(words) + 1))
    return bool(words) and pattern[0] in ("*", words[0]) and _words_match(pattern[1:], words[1:])
