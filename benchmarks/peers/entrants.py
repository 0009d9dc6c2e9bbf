"""Who is compared, on what, and how each is installed."""

import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fresh_stores import ROOT
from workers import Failed

MEASURES = {
    "drain": "Drain",
    "bulk": "Bulk enqueue",
    "single": "One at a time",
    "pickup": "Idle pick-up",
    "large": "Drain, 64 KB",
}

UVLOOP = "uvloop==0.24.0"
REDIS = "redis[hiredis]==8.2.1"
REQUIREMENTS = {
    "ardiq": ["ardiq==1.2.0", UVLOOP],
    "bullmq": ["bullmq==3.4.4", REDIS, UVLOOP],
    "celery": ["celery[redis]==5.7.0", REDIS],
    "pgqueuer": ["pgqueuer[asyncpg]==1.6.0", UVLOOP],
    "oban": ["oban==0.7.0", "psycopg[binary]==3.3.11", UVLOOP],  # compiles erlpack, so needs a C++ compiler
    "dbos": ["dbos==3.4.0"],
    "huey": ["huey==3.5.6"],
    "taskito": ["taskito==0.22.0"],
    "treadle": ["--reinstall-package=treadle", ".[postgres,redis]", REDIS, UVLOOP],
    "chart": ["matplotlib>=3.9,<4"],
}


@dataclass(frozen=True)
class Entrant:
    store: str
    module: str
    jobs: int  # about what it drains in 1.5 s on two cores
    kind: Literal["peer", "treadle", "ceiling"] = "peer"
    measures: tuple[str, ...] = tuple(MEASURES)

    @property
    def environment(self) -> str:
        return self.module if self.kind == "peer" else "treadle"

    @property
    def name(self) -> str:
        if self.kind == "peer":
            return f"{self.module} {REQUIREMENTS[self.module][0].partition('==')[2]}"
        return {"treadle": "Treadle", "treadle_def": "Treadle, def, defaults", "bare": "Bare loop"}[self.module]


_NO_PICKUP = ("drain", "bulk", "single", "large")
ENTRANTS = [
    Entrant("redis", "treadle", 40_000, "treadle"),
    Entrant("redis", "ardiq", 22_000),
    Entrant("redis", "bullmq", 6_000),
    Entrant("redis", "celery", 2_500),
    Entrant("redis", "treadle_def", 12_000, "treadle", ("drain",)),
    Entrant("redis", "bare", 80_000, "ceiling", _NO_PICKUP),
    Entrant("postgres", "treadle", 40_000, "treadle"),
    Entrant("postgres", "pgqueuer", 24_000),
    Entrant("postgres", "oban", 8_000),
    Entrant("postgres", "bare", 70_000, "ceiling", _NO_PICKUP),
    Entrant("sqlite", "treadle", 50_000, "treadle"),
    Entrant("sqlite", "huey", 7_000),
    Entrant("sqlite", "taskito", 3_000),
    Entrant("sqlite", "bare", 120_000, "ceiling", _NO_PICKUP),
]


def install(environment: str, uv: str, python: str) -> Path:
    """Returns the environment's interpreter. Each version of Python has environments of its own."""
    version = _run(python, "-c", "import platform; print(platform.python_version())")
    folder = ROOT / ".tools" / "peers" / version / environment
    interpreter = folder / "bin" / "python"
    if not interpreter.exists():
        _run(uv, "venv", "--clear", "--python", python, folder)
    _run(uv, "pip", "install", "--compile-bytecode", "--python", interpreter, *REQUIREMENTS[environment])
    return interpreter


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise Failed(done.stderr[-3000:])
    return done.stdout.strip()
