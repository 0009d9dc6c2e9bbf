"""A handler with its options, under the name that it has in one app."""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any

from treadle.model.errors import InvalidOption
from treadle.model.options import Settings
from treadle.model.recipe import Recipe
from treadle.model.signature import Signature, is_async


class Definition:
    _max_payload = 0  # until it has an app

    def __init__(
        self, fn: Callable[..., Any], name: str, settings: Settings, signature: Signature | None = None
    ) -> None:
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise InvalidOption(f"{name}() is a generator, so calling it would run nothing. Return a list instead.")
        self.fn = fn
        self.name = name
        self.is_async = is_async(fn)
        self.signature = signature or Signature(fn, name)
        self.settings = dict(settings)
        self.settings.pop("name", None)
        self._retry_on: tuple[type[Exception], ...] = self.settings.pop("retry_on", (Exception,))

    def for_app(self, name: str, settings: Settings, max_payload: int) -> "Definition":
        bound = Definition(self.fn, name, settings, self.signature)
        bound._max_payload = max_payload
        return bound

    def retries(self, error: BaseException) -> bool:
        # The default also covers a stray CancelledError or SystemExit.
        return Exception in self._retry_on or isinstance(error, self._retry_on)

    @cached_property
    def recipe(self) -> Recipe:
        signature = self.signature
        _ = signature.arguments, signature.result  # an unusable annotation is refused before any job is stored
        return Recipe(
            self.name, self.settings, signature.names, signature.required, signature.plain_defaults, self._max_payload
        )
