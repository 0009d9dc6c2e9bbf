"""Builds an environment with Django 6, which needs a newer Python than the other tests do."""

import fcntl
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[3]
TOOLS = ROOT / ".tools"
LOCK = ROOT / "requirements.lock"
EXTRAS = "django", "postgres", "redis", "web"
UV = Path(sys.executable).with_name("uv")


def python_with_django_6() -> str:
    if sys.version_info >= (3, 12):
        return sys.executable
    TOOLS.mkdir(exist_ok=True)
    python = TOOLS / "django/bin/python"
    stamp = TOOLS / "django/installed"
    wanted = f"{ROOT}\n{EXTRAS}\n{LOCK.read_text()}"
    with (TOOLS / "django.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not python.exists():
            _uv("venv", "--clear", "--python", next(filter(_is_new_enough, _interpreters())), TOOLS / "django")
        if not stamp.exists() or stamp.read_text() != wanted:
            stamp.unlink(missing_ok=True)
            install = ("pip", "install", "--python", python)
            extras = [f"--extra={name}" for name in EXTRAS]
            _uv(*install, "--require-hashes", "--requirements", "pyproject.toml", *extras, "--constraints", LOCK)
            _uv(*install, "--no-deps", "--editable", ".")
            stamp.write_text(wanted)
    return str(python)


def _uv(*arguments: str | Path) -> None:
    environment = {"UV_CACHE_DIR": str(TOOLS / "cache"), **os.environ}
    subprocess.run([UV, "--quiet", *arguments], cwd=ROOT, env=environment, check=True)


def _interpreters() -> Iterator[str]:
    yield from filter(None, (shutil.which(f"python3.{minor}") for minor in range(12, 20)))
    yield _output(str(UV), "python", "find", "--no-project", "--system", ">=3.12")
    if root := _output("pyenv", "root"):
        yield from map(str, sorted(Path(root).glob("versions/*/bin/python3")))
    prefix = TOOLS / "python"
    if not (prefix / "installed").exists():
        print("Installing Python 3.12 from conda-forge, for Django 6", file=sys.stderr)
        subprocess.run(
            [sys.executable, "-P", ROOT / "tests/support/servers/conda.py", prefix, "python 3.12.*"], check=True
        )
    yield str(prefix / "bin/python")


def _is_new_enough(python: str) -> bool:
    """By running it, since pyenv has a shim on PATH for each version that is not selected too."""
    return _output(python, "-c", "import sys; print(sys.version_info >= (3, 12))") == "True"


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() if shutil.which(command[0]) else ""


if __name__ == "__main__":
    python_with_django_6()
