"""The OPTIONS that stand for the arguments of `App`."""

import os
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    contextmanager,
)
from typing import Any

from asgiref.sync import sync_to_async
from django.utils.module_loading import import_string

from treadle import App, InvalidOption
from treadle.contrib.django.options import app_option
from treadle.contrib.django.reconnect import check_at_next_query
from treadle.extensions import as_lifespan, provide_defaults, provide_lifespan

_ALLOW = "DJANGO_ALLOW_ASYNC_UNSAFE"


def apply_settings(app: App) -> None:
    """Gives the app its defaults and its lifespan. Raises InvalidOption."""
    defaults, inherit = app_option("DEFAULTS", {}), app_option("INHERIT", ())
    if not isinstance(defaults, Mapping):
        raise InvalidOption(f"DEFAULTS must be a dict of job options, such as {{'timeout': 60}}, not {defaults!r:.80}.")
    provide_defaults(app, defaults, inherit, app_option("MAX_PAYLOAD"))
    if app_option("LIFESPAN") is not None:
        provide_lifespan(app, _lifespan)


def find_lifespan() -> Any:
    """The function that LIFESPAN names, if it is set. It is imported late, so that its module can import models."""
    given = app_option("LIFESPAN")
    try:
        found = import_string(given) if isinstance(given, str) else given
    except ImportError as error:
        raise InvalidOption(f"LIFESPAN names {given!r}, which cannot be imported: {error}") from error
    return None if given is None else as_lifespan(found)


def _lifespan(app: App) -> Any:
    """The project's lifespan, whose end may come long after the database has dropped the connection of its start."""
    lifespan = find_lifespan()(app)
    return _around_async(lifespan) if isinstance(lifespan, AbstractAsyncContextManager) else _around_sync(lifespan)


@contextmanager
def _around_sync(lifespan: AbstractContextManager[Any]) -> Iterator[Any]:
    with ExitStack() as ending:
        with _queries_allowed():
            entered = ExitStack()
            resources = entered.enter_context(lifespan)
        try:
            yield resources
        finally:
            ending.enter_context(_queries_allowed())
            ending.push(entered)
            check_at_next_query()


@contextmanager
def _queries_allowed() -> Iterator[None]:
    """Lets a sync lifespan query on the loop's thread, where no job is running yet, or any longer."""
    is_ours = _ALLOW not in os.environ
    os.environ.setdefault(_ALLOW, "true")
    try:
        yield
    finally:
        if is_ours:
            os.environ.pop(_ALLOW, None)


@asynccontextmanager
async def _around_async(lifespan: AbstractAsyncContextManager[Any]) -> AsyncIterator[Any]:
    async with lifespan as resources:
        try:
            yield resources
        finally:
            await sync_to_async(check_at_next_query)()
