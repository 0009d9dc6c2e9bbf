"""A TCP proxy that puts a store at a distance."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from urllib.parse import urlsplit


@contextmanager
def delayed(url: str, milliseconds: float) -> Iterator[str]:
    """Gives a URL of the same store, to which a round trip takes that much longer. Bandwidth is not limited."""
    if not milliseconds:
        yield url
        return
    parts = urlsplit(url)
    target = parts.hostname, parts.port or (6379 if "redis" in parts.scheme else 5432)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _start(_accept, listener, target, milliseconds / 2000)
        user = "".join(parts.netloc.rpartition("@")[:2])
        try:
            yield parts._replace(netloc=f"{user}127.0.0.1:{listener.getsockname()[1]}").geturl()
        finally:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)


def _start(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _accept(listener: socket.socket, target: tuple[str, int], seconds: float) -> None:
    with suppress(OSError):
        while True:
            _start(_link, listener.accept()[0], target, seconds)


def _link(client: socket.socket, target: tuple[str, int], seconds: float) -> None:
    with suppress(OSError), client, socket.create_connection(target) as server:
        for end in client, server:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        replies = _start(_carry, server, client, seconds)
        _carry(client, server, seconds)
        replies.join()


def _carry(source: socket.socket, sink: socket.socket, seconds: float) -> None:
    """Reads on while earlier data is under way, so that pipelined requests share one delay."""
    under_way: SimpleQueue[tuple[float, bytes]] = SimpleQueue()
    delivery = _start(_deliver, under_way, sink)
    with suppress(OSError):
        while data := source.recv(1 << 18):
            under_way.put((time.monotonic() + seconds, data))
    under_way.put((0, b""))
    delivery.join()


def _deliver(under_way: SimpleQueue[tuple[float, bytes]], sink: socket.socket) -> None:
    with suppress(OSError):
        for arrival, data in iter(under_way.get, (0, b"")):
            time.sleep(max(0, arrival - time.monotonic()))
            sink.sendall(data)
        sink.shutdown(socket.SHUT_RDWR)
