"""Whether this process is running tests. A wrong yes would lose jobs, so an imported module alone is no sign."""

import os
import sys
import traceback
from functools import cache
from pathlib import Path


def is_test_run() -> bool:
    """Whether `manage.py test` or pytest is running, or another runner has set up Django's test environment."""
    if _is_test_command() or (_is_under_pytest() and "PYTEST_VERSION" in os.environ):
        return True
    # A shell may set the environment up only to use the test client. `mail.outbox` can exist in production too.
    has_runner = "django.test.runner" in sys.modules or _is_under_pytest()
    return has_runner and hasattr(getattr(sys.modules.get("django.test.utils"), "_TestState", None), "saved_data")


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
