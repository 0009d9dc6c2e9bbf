"""Finds a server's programs, and installs those that are missing."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

TOOLS = Path(__file__).parents[3] / ".tools" / "servers"


class Package(NamedTuple):
    programs: tuple[str, ...]  # any of them will do
    oldest: int  # the lowest major version
    debian: tuple[str, ...]
    conda: tuple[str, ...]  # tried in order
    unpacked: bool = False  # one program is taken from any of the Debian packages, which are not installed


PACKAGES = {
    "postgres": Package(("postgres",), 13, ("postgresql",), ("postgresql",)),
    "redis-server": Package(("redis-server", "valkey-server"), 7, ("redis-server",), ("redis-server", "valkey-server")),
    "pgbouncer": Package(("pgbouncer",), 1, ("pgbouncer",), ("pgbouncer",)),
    "node": Package(("node",), 20, ("nodejs", "npm"), ("nodejs",)),
    "chromium": Package(("chromium", "chromium-browser", "google-chrome"), 111, ("chromium",), ()),
    "promtool": Package(("promtool",), 2, ("prometheus", "promtool"), (), unpacked=True),
}
BESIDE = {"initdb": "postgres", "psql": "postgres", "pg_dump": "postgres", "npm": "node"}

_UNPACK = (  # given a folder, a package and a program
    'mkdir -p "$1" && cd "$1" && apt-get download -qq "$2" && '
    'dpkg-deb --fsys-tarfile "$2"_*.deb | tar -x --strip-components=2 "./usr/bin/$3" && rm *.deb && touch installed'
)

_forbidden = False


def forbid_servers() -> None:
    """Makes every later request for a server or its programs fail, in this process."""
    global _forbidden
    _forbidden = True


def check_allowed(name: str) -> None:
    """Raises if servers are forbidden."""
    if _forbidden:
        raise RuntimeError(
            f"This test asks for {name}, but the run has --no-servers. Choose its store with the `backend` fixture, "
            "or move it out of the tests that `make quick` runs."
        )


@cache
def program(name: str) -> str:
    """The path of a program in PACKAGES or BESIDE."""
    check_allowed(name)
    if name in BESIDE:
        main = Path(program(BESIDE[name]))
        folders = os.pathsep.join([str(main.parent), str(main.resolve().parent), *os.get_exec_path()])
        if found := shutil.which(name, path=folders):
            return found
        raise RuntimeError(f"The tests need {name}, which usually comes with {main}. Install it.")
    return _find(PACKAGES[name]) or _install(name, PACKAGES[name])


def put_on_path(name: str) -> None:
    """For a program that Treadle itself looks for."""
    if shutil.which(name) != program(name):
        os.environ["PATH"] = os.pathsep.join([str(Path(program(name)).parent), *os.get_exec_path()])


def _find(package: Package) -> str | None:
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    installed = [marker.with_name("bin") for marker in TOOLS.glob("*/installed")]
    for folder in map(str, (*os.get_exec_path(), *debian, "/usr/sbin", *installed)):
        for name in package.programs:
            if (path := shutil.which(name, path=folder)) and _major_version(path) >= package.oldest:
                return path
    return None


def _major_version(path: str) -> int:
    output = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
    return int(match[0]) if (match := re.search(r"\d+", output)) else 0


def _install(name: str, package: Package) -> str:
    import fcntl  # here, since Windows imports this file too

    TOOLS.mkdir(parents=True, exist_ok=True)
    output = ""
    with (TOOLS / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for command in _installers(package):
            if _find(package):
                break
            print(f"Installing {name}: {' '.join(command)}", file=sys.stderr)
            # RUNLEVEL asks Debian's packages not to start a system service.
            environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive", "RUNLEVEL": "1"}
            done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
            output += (done.stdout + done.stderr)[-1500:]
    if found := _find(package):
        return found
    raise RuntimeError(f"The tests need {name} {package.oldest} or newer on PATH, and could not install it:\n{output}")


def _installers(package: Package) -> Iterator[list[str]]:
    if package.unpacked:
        unpack = [["sh", "-c", _UNPACK, "sh", str(TOOLS / name), name, package.programs[0]] for name in package.debian]
        yield from (*unpack, ["sh", "-c", "apt-get update -qq"], *unpack)
    elif os.geteuid() == 0 and shutil.which("apt-get"):
        yield ["apt-get", "update", "-qq"]
        if _debian_major_version(package.debian[0]) >= package.oldest:
            yield ["apt-get", "install", "-qq", "--no-install-recommends", *package.debian]
    script = str(Path(__file__).with_name("conda.py"))
    for name in package.conda:
        yield [sys.executable, "-P", script, str(TOOLS / name), f"{name}>={package.oldest}"]


def _debian_major_version(name: str) -> int:
    output = subprocess.run(["apt-cache", "show", "--no-all-versions", name], capture_output=True, text=True).stdout
    return int(match[1]) if (match := re.search(r"^Version: (?:\d+:)?(\d+)", output, re.MULTILINE)) else 0
