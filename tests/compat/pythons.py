"""The Python environments that targets run in. Each function returns an interpreter."""

import os
import re
import shutil
import sys
import tomllib
from itertools import chain
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from .commands import ROOT, TOOLS, Missing, run

UV = Path(sys.executable).with_name("uv")
PROJECT = "pyproject.toml", "--all-extras"
# Not the whole dev group, whose own requirements would lift Treadle's dependencies off their bounds.
TEST_TOOLS = (
    "aiosqlite",
    "asyncpg",
    "httpx",
    "hypothesis",
    "opentelemetry-sdk",
    "playwright",
    "pytest",
    "pytest-timeout",
    "sqlalchemy[asyncio]",
)


def locked() -> Path:
    """The environment of `make test`."""
    return Path(sys.executable)


def from_conda_forge(version: str) -> Path:
    """That version of Python, with the locked dependencies."""
    prefix = TOOLS / f"python-{version}"
    if not (prefix / "installed").exists():
        shutil.rmtree(prefix, ignore_errors=True)
        command = sys.executable, "-P", ROOT / "tests/support/servers/conda.py", prefix, f"python {version}.*"
        run(*command, environment={**os.environ, "RATTLER_CACHE_DIR": str(TOOLS / "conda")})
    requirements = "--constraints", "requirements.lock", "--requirements", *PROJECT
    return _environment(f"venv-{version}", prefix / "bin/python", *requirements)


def lowest_bounds() -> Path:
    """This Python, with the oldest release of each dependency and extra that pyproject.toml allows."""
    pins = TOOLS / "lowest.txt"
    pins.write_text(run(UV, "pip", "compile", *PROJECT, "--resolution", "lowest-direct", "--python", sys.executable))
    _check_bounds(pins.read_text())
    return _environment("venv-lowest", locked(), "--requirements", pins)


def _check_bounds(pins: str) -> None:
    """Raises Missing if one bound lifted another library off its own, which would then go untested."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pinned = dict(re.findall(r"^([\w.-]+)==(\S+)", pins, re.MULTILINE))
    for each in map(Requirement, chain(project["dependencies"], *project["optional-dependencies"].values())):
        [bound] = [clause.version for clause in each.specifier if clause.operator == ">="]
        if Version(pinned[each.name]) != Version(bound):
            raise Missing(f"pyproject.toml allows {each}, but the oldest that fits the rest is {pinned[each.name]}.")


def _environment(name: str, base: Path, *requirements: str | Path) -> Path:
    python = TOOLS / name / "bin/python"
    run(UV, "venv", "--clear", "--python", base, TOOLS / name)
    run(UV, "pip", "install", "--python", python, *requirements, *TEST_TOOLS)
    run(UV, "pip", "install", "--python", python, "--no-deps", "--editable", ".")
    return python
