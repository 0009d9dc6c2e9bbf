"""Unpacks a server from any suite of Debian into a private folder, with that suite's own C library."""

import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .commands import TOOLS, Missing, run

KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")


class Apt:
    """apt with its state in a folder, where nothing counts as installed. It keeps the system's proxy settings."""

    def __init__(self, folder: Path, source: str | None = None) -> None:
        self._archives, self._settings = folder / "archives", folder / "apt.conf"
        for each in folder / "lists", self._archives:
            (each / "partial").mkdir(parents=True, exist_ok=True)
        (folder / "status").touch()
        settings = {"Dir::State": folder, "Dir::State::status": folder / "status", "Dir::Cache": folder}
        if source:
            (folder / "sources.list").write_text(f"{source}\n")
            (empty := folder / "empty").mkdir(exist_ok=True)
            settings |= {"Dir::Etc::sourcelist": folder / "sources.list", "Dir::Etc::sourceparts": empty}
            settings |= {"Dir::Etc::preferences": empty / "none", "Dir::Etc::preferencesparts": empty}
        # The system's hooks would refresh the system's own caches, and its default release is not among these sources.
        lines = [f"#clear {name};" for name in ("APT::Update", "DPkg", "APT::Default-Release")]
        lines += [f'{name} "{value}";' for name, value in settings.items()]
        self._settings.write_text("\n".join([*lines, 'Acquire::Languages "none";', ""]))

    def get(self, *arguments: str) -> str:
        return run("apt-get", "--config-file", self._settings, *arguments)

    def download(self, *packages: str) -> list[Path]:
        """Fetches packages and all that they depend on."""
        self.get("update", "--error-on=any")
        self.get("install", "--yes", "--download-only", "--no-install-recommends", *packages)
        return sorted(self._archives.glob("*.deb"))


@cache
def mirror() -> str:
    """The address of Debian's archive in the system's apt sources."""
    if shutil.which("apt-get") and KEYRING.exists():
        apt = Apt(TOOLS / "apt")
        apt.get("update")  # only a source's release file says whose it is
        if addresses := apt.get("indextargets", "--format", "$(REPO_URI)", "Label: Debian").split():
            return addresses[0]
    raise Missing("The servers come from Debian's archive, which is not among this system's apt sources.")


@dataclass(frozen=True)
class DebianServer:
    """A server's package in one suite."""

    suite: str
    package: str
    folder: str  # where the package puts its programs
    programs: tuple[str, ...]

    def install(self) -> Path:
        """Unpacks the package unless that is done, and returns a folder that holds only its programs."""
        home = TOOLS / f"{self.package}-{self.suite}"
        stamp = home / "installed"
        wanted = f"{home}\n{self}"  # the programs name their libraries by absolute path
        if not stamp.exists() or stamp.read_text() != wanted:
            shutil.rmtree(home, ignore_errors=True)
            apt = Apt(home / "apt", f"deb [signed-by={KEYRING}] {mirror()} {self.suite} main")
            for archive in apt.download(self.package, "patchelf"):
                run("dpkg-deb", "--extract", archive, home / "root")
            shutil.rmtree(home / "apt")
            (home / "bin").mkdir()
            for name in self.programs:
                _use_own_libraries(program := home / "root" / self.folder / name, home / "root")
                (home / "bin" / name).symlink_to(program)
            stamp.write_text(wanted)
        return home / "bin"


def _use_own_libraries(program: Path, root: Path) -> None:
    folders = [*root.glob("lib/*-linux-gnu"), *root.glob("usr/lib/*-linux-gnu")]
    [loader] = {path.resolve() for folder in folders for path in folder.glob("ld-linux*")}
    libraries = ":".join(map(str, folders))
    patchelf = loader, "--library-path", libraries, root / "usr/bin/patchelf"
    run(*patchelf, "--set-interpreter", loader, program.resolve())
    # Unlike the default RUNPATH, an RPATH also serves the libraries' own dependencies.
    run(*patchelf, "--force-rpath", "--set-rpath", libraries, program.resolve())
    # A library's own RUNPATH would hide that RPATH, and LLVM, which PostgreSQL loads for a costly query, has one.
    for library in {path.resolve() for folder in folders for path in folder.glob("libLLVM*.so*")}:
        run(*patchelf, "--remove-rpath", library)
