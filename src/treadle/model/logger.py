"""The logger `treadle`."""

import logging
import sys

LOGGER = logging.getLogger("treadle")


class _StaysEnabled:
    """Keeps `dictConfig` and `fileConfig` from disabling a logger, as by default they do to each that they do not name.

    Failed jobs would otherwise go unreported. A level still silences the logger, as does setting `disabled` directly.
    """

    def __setattr__(self, name: str, value: object) -> None:
        if not (name == "disabled" and value and sys._getframe(1).f_globals.get("__name__") == "logging.config"):
            super().__setattr__(name, value)


LOGGER.__class__ = type(type(LOGGER).__name__, (_StaysEnabled, type(LOGGER)), {})
