"""The Lua scripts. Each file in `lua/calls` is one, and its second line names the files in `lua` that precede it.

A script defines all of its functions on each run, which can take longer than its work. So the files that are named
between brackets run only at the first call of `detours()`, which returns what the last of them does. Lua lets them
use at most 60 of the names that are defined before them.
"""

import hashlib
from functools import cache
from importlib.resources import files
from typing import NamedTuple

_BRACKETS = {
    "(": "local detoured local function detours() if not detoured then detoured = (function()",
    ")": "end)() end return detoured end",
}


class Script(NamedTuple):
    source: bytes
    sha: bytes


@cache
def script(name: str) -> Script:
    folder = files("treadle.stores.redis") / "lua"
    flags, includes, body = (folder / "calls" / f"{name}.lua").read_text("utf-8").split("\n", 2)
    names = includes.removeprefix("-- include:").split()
    parts = [_BRACKETS.get(name) or (folder / f"{name}.lua").read_text("utf-8") for name in names]
    source = "\n".join([flags, *parts, body]).encode()
    return Script(source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode())
