"""What a user's type checker makes of the public API."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import pytest

USAGE = Path(__file__).parent / "typing" / "usage.py"
LINT_CACHE = Path(__file__).parents[2] / ".mypy_cache"

Errors = dict[int, str]  # by line


def run(folder: Path, *command: str) -> str:
    # Without this, pyright's wrapper asks the network whether there is a newer version.
    env = {**os.environ, "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    done = subprocess.run([sys.executable, "-m", *command], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 1 and done.stdout, done.stdout + done.stderr
    return done.stdout


def mypy(folder: Path) -> Errors:
    if LINT_CACHE.exists():  # mypy checks that each entry still holds
        shutil.copytree(LINT_CACHE, folder / LINT_CACHE.name)
    found = map(json.loads, run(folder, "mypy", "--strict", "--output=json", USAGE.name).splitlines())
    return {each["line"]: each["message"] for each in found if each["severity"] == "error"}


def pyright(folder: Path) -> Errors:
    report = json.loads(run(folder, "pyright", "--outputjson", "--pythonpath", sys.executable, USAGE.name))
    return {each["range"]["start"]["line"] + 1: each["message"] for each in report["generalDiagnostics"]}


@pytest.mark.timeout(300)
@pytest.mark.parametrize("check", [mypy, pyright])
def test_a_checker_infers_results_and_flags_only_the_wrong_lines(
    check: Callable[[Path], Errors], tmp_path: Path
) -> None:
    source = USAGE.read_text()
    (tmp_path / USAGE.name).write_text(source)
    wrong = {number: line.strip() for number, line in enumerate(source.splitlines(), 1) if line.endswith("# wrong")}

    errors = check(tmp_path)

    assert {number: message for number, message in errors.items() if number not in wrong} == {}
    assert [line for number, line in wrong.items() if number not in errors] == []
