"""Whether this process is running tests. A wrong yes would lose jobs, so an imported module alone is no sign."""

import os
import sys
import traceback
from functools import cache
from pathlib import Path


def is_test_run() -> bool:
    """Whether Django's test environment is set up, or `manage.py test` or pytest is on its way there."""
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)  # `mail.outbox` can be in production too
    return hasattr(state, "saved_data") or _is_test_command() or (_is_under_pytest() and "PYTEST_VERSION" in os.environ)


def pytest_test() -> str:
    """The id of the test that pytest is running, or an empty string."""
    return os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]


@cache
def _is_test_command() -> bool:
    if sys.argv[1:2] != ["test"]:
        return False
    program = Path(sys.argv[0])
    return program.stem in ("manage", "django-admin") or program.parts[-2:] == ("django", "__main__.py")


@cache
def _is_under_pytest() -> bool:
    """Whether pytest called the code that set Django up. Its variables alone would pass to every process it starts."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return any(str(name).startswith("_pytest.") for name in modules)
