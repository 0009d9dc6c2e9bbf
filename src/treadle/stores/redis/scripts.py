"""The Lua scripts. Each file in `lua/calls` is one, and its second line names the files in `lua` that precede it."""

import hashlib
from functools import cache
from importlib.resources import files
from typing import NamedTuple


class Script(NamedTuple):
    source: bytes
    sha: bytes


@cache
def script(name: str) -> Script:
    folder = files("treadle.stores.redis") / "lua"
    flags, includes, body = (folder / "calls" / f"{name}.lua").read_text("utf-8").split("\n", 2)
    parts = [(folder / f"{part}.lua").read_text("utf-8") for part in includes.removeprefix("-- include:").split()]
    source = "\n".join([flags, *parts, body]).encode()
    return Script(source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode())
