"""Answers a Django request with an ASGI app, under WSGI or ASGI. Both bodies are held whole, so nothing streams."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from asgiref.sync import async_to_sync
from django.http import HttpRequest, HttpResponse
from django.urls import get_script_prefix

Message = dict[str, Any]


def call_asgi(site: Callable[..., Awaitable[None]], request: HttpRequest, path: str) -> HttpResponse:
    """Passes the request to `site`. `path` is the end of the request's path, below where the site is mounted."""
    start, *parts = async_to_sync(_exchange)(site, _scope(request, path), request.body)
    response = HttpResponse(b"".join(part.get("body", b"") for part in parts), status=start["status"])
    del response["content-type"]
    for name, value in start["headers"]:
        if name == b"set-cookie":  # the one header that may come several times
            response.cookies.load(value.decode("latin-1"))
        else:
            response[name.decode("latin-1")] = value.decode("latin-1")
    return response


def _scope(request: HttpRequest, path: str) -> Message:
    root = (get_script_prefix().rstrip("/") + request.path_info).removesuffix(path).rstrip("/")
    headers = {name.lower(): value for name, value in request.headers.items()} | {"host": request.get_host()}
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": "1.1",
        "method": request.method,
        "scheme": request.scheme,
        "root_path": root,
        "path": f"{root}/{path.removeprefix('/')}",
        "query_string": request.GET.urlencode().encode(),
        "headers": [(name.encode("latin-1"), value.encode("latin-1", "replace")) for name, value in headers.items()],
    }


async def _exchange(site: Callable[..., Awaitable[None]], scope: Message, body: bytes) -> list[Message]:
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    await site(scope, incoming.get, send)
    return sent
