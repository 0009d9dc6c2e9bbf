"""A TCP proxy that fails as networks do."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

TURN = 0.01  # seconds for which one connection may fill a throttled network


@dataclass(eq=False)
class Link:
    client: socket.socket
    server: socket.socket
    silent: bool
    sent: bytearray = field(default_factory=bytearray)  # since the last reply
    listens: bool = False

    def cut(self) -> None:
        for end in self.client, self.server:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@dataclass
class Trap:
    request: bytes
    reply: bytes
    sprung: threading.Event = field(default_factory=threading.Event)


class Bandwidth:
    """One direction of a network, which connections take turns to use."""

    def __init__(self) -> None:
        self.bits_per_second: float | None = None
        self._free_at = 0.0
        self._mutex = threading.Lock()

    def receive(self, end: socket.socket) -> bytes:
        """Reads from a socket, and waits for as long as the network takes to carry that."""
        rate = self.bits_per_second
        data = end.recv(min(1 << 16, max(1, int(rate / 8 * TURN))) if rate else 1 << 16)
        if rate := self.bits_per_second:
            with self._mutex:
                self._free_at = arrival = max(self._free_at, time.monotonic()) + len(data) * 8 / rate
            time.sleep(max(0, arrival - time.monotonic()))
        return data


class Proxy:
    """Stands before the server at a URL. Its own `url` reaches the same store."""

    def __init__(self, target: str) -> None:
        parts = urlsplit(target)
        self._target = parts.hostname, parts.port or (6379 if "redis" in parts.scheme else 5432)
        self._socket = socket.create_server(("127.0.0.1", 0))
        self._links: set[Link] = set()
        self._silent = self._refusing = self._deaf = False
        self.delay = 0.0  # seconds that each piece of a request is held
        self._trap: Trap | None = None
        self._up, self._down = Bandwidth(), Bandwidth()
        self._mutex = threading.Lock()
        user = "".join(parts.netloc.rpartition("@")[:2])
        parts = parts._replace(netloc=f"{user}127.0.0.1:{self._socket.getsockname()[1]}")
        if "postgres" in parts.scheme:  # it has to read the traffic
            parts = parts._replace(query=f"{parts.query}&sslmode=disable".lstrip("&"))
        self.url = parts.geturl()
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def links(self) -> set[Link]:
        return self._links.copy()

    @property
    def listeners(self) -> list[Link]:
        """The open connections that have asked for wake-ups."""
        return [link for link in self.links if link.listens]

    def cut(self) -> None:
        """Breaks every connection. New ones work."""
        for link in self.links:
            link.cut()

    def throttle(self, bits_per_second: float | None) -> None:
        """Limits each direction to a bandwidth that all connections share. None lifts the limit."""
        self._up.bits_per_second = self._down.bits_per_second = bits_per_second
        # With a large buffer, the kernel would acknowledge requests that the network has yet to carry.
        for end in self._socket, *(link.client for link in self.links):
            with suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 15)

    @contextmanager
    def down(self) -> Iterator[None]:
        """Breaks every connection, and each new one at once."""
        self._refusing = True
        self.cut()
        try:
            yield
        finally:
            self._refusing = False

    @contextmanager
    def silence(self) -> Iterator[None]:
        """Drops all traffic, and tells nobody. A connection that it touched stays silent for good."""
        with self._mutex:
            self._silent = True
            for link in self.links:
                link.silent = True
        try:
            yield
        finally:
            self._silent = False

    @contextmanager
    def no_listening(self) -> Iterator[None]:
        """Breaks the listening connections, and any other that asks to listen."""
        self._deaf = True
        for link in self.listeners:
            link.cut()
        try:
            yield
        finally:
            self._deaf = False

    def drop_reply(self, *, request: str = "", reply: str = "") -> threading.Event:
        """Breaks a connection in place of the next reply where both sides hold these texts. The event says when."""
        self._trap = trap = Trap(request.encode(), reply.encode())
        return trap.sprung

    def close(self) -> None:
        self._refusing = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        self.cut()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=[self._socket.accept()[0]], daemon=True).start()

    def _carry(self, client: socket.socket) -> None:
        with suppress(OSError), client, socket.create_connection(self._target) as server:
            for end in client, server:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._mutex:
                self._links.add(link := Link(client, server, self._silent))
            if self._refusing:
                link.cut()
            replies = threading.Thread(target=self._carry_replies, args=[link], daemon=True)
            replies.start()
            self._carry_requests(link)
            replies.join()
            self._links.discard(link)

    def _carry_requests(self, link: Link) -> None:
        with suppress(OSError):
            while data := self._up.receive(link.client):
                if b"LISTEN " in data or b"SUBSCRIBE\r\n" in data:
                    if self._deaf:
                        break
                    link.listens = True
                if self.delay:
                    time.sleep(self.delay)
                if not link.silent:
                    link.sent += data
                    link.server.sendall(data)
        link.cut()

    def _carry_replies(self, link: Link) -> None:
        with suppress(OSError):
            while (data := self._down.receive(link.server)) and not self._springs(link.sent, data):
                link.sent = bytearray()
                if not link.silent:
                    link.client.sendall(data)
        if not link.silent:
            link.cut()

    def _springs(self, request: bytearray, reply: bytes) -> bool:
        with self._mutex:
            trap = self._trap
            # A script that Redis has yet to load did nothing, so losing that reply would prove nothing.
            if not trap or trap.request not in request or trap.reply not in reply or reply.startswith(b"-NOSCRIPT"):
                return False
            self._trap = None
        trap.sprung.set()
        return True
