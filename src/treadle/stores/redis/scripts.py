"""Builds the Lua scripts. Each file in `lua/calls` is one script, and the files in `lua` are their shared library.

Redis has no `require`, so a file declares in comments what it takes from other files and what it gives them:

    -- import keys: JOBS, held_key
    -- export: load_job

`${NAME}` is a constant from `constants.py` or `stores/encoding.py`. A top-level statement starts in the first column,
and its other lines are indented or only close it. No two library files may define the same name.

Redis defines a script's functions anew on each run, which can take longer than the script's work. So a script gets
only the library's top-level `local`s that it reaches. One that it reaches only as `lazy().name` is not defined until
the first call of `lazy()`, after which `lazy_was_used` is true; a file imports those two from `loader`. The lazy part
gets copies of the other locals, so a function must not assign to a top-level name: keep changing state in a table.
"""

import hashlib
import re
from collections.abc import Iterable
from functools import cache
from graphlib import TopologicalSorter
from importlib.resources import files
from typing import NamedTuple

from treadle.stores.encoding import fill_constants
from treadle.stores.redis.constants import LUA_CONSTANTS

_STATEMENT = re.compile(r"^(?!--)\S.*(?:\n(?:[ })].*|end\b.*|else.*|--.*|))*", re.MULTILINE)
_DEFINED = re.compile(r"local (?:function )?(\w+(?:, \w+)*)")
# Only the two groups are names. The other branches skip comments, strings, `..` and fields.
_TOKEN = re.compile(r"""--.*|'[^'\n]*'|"[^"\n]*"|\.\.+|[.:]\w+|(?P<name>\w+)(?:(?<=\blazy)\(\)\.(?P<lazy>\w+))?""")

# The eager locals reach the lazy part in one table. As upvalues, Lua would allow only 60 of them.
_LAZY_PART = """\
local lazy_inputs, lazy_outputs = {{{inputs}}}, nil
function lazy()
if lazy_was_used then return lazy_outputs end
local {inputs} = unpack(lazy_inputs, 1, {count})
lazy_outputs = {{}}
{statements}
lazy_was_used = true
return lazy_outputs
end"""


class Script(NamedTuple):
    """A whole script, and the digest by which EVALSHA runs it."""

    source: bytes
    sha: bytes
    writes: bool  # false if its first line has the flag no-writes, which the server enforces


class Statement(NamedTuple):
    """A top-level statement of a Lua file, with the top-level and imported names that it mentions."""

    text: str
    defines: frozenset[str]
    uses: frozenset[str]
    uses_lazily: frozenset[str]


class LuaFile(NamedTuple):
    """A Lua file, with its constants filled in."""

    text: str
    imports: dict[str, str]  # each imported name, and the file that it comes from
    exports: frozenset[str]
    statements: list[Statement]


@cache
def script(name: str) -> Script:
    """Builds the script `lua/calls/NAME.lua`: its flags, the parts of the library that it needs, then its body.

    The script `migrations/NAME` is that file as it is, since the library knows only the latest format.
    """
    if name.startswith("migrations/"):
        return _script_of(files("treadle.stores.redis").joinpath(*f"{name}.lua".split("/")).read_text("utf-8"))
    flags, *body = read_file(f"calls/{name}").statements
    library_files = _library_files(f"calls/{name}")
    library = [statement for file in library_files for statement in file.statements]
    definitions = {defined: statement for statement in library for defined in statement.defines}
    if len(definitions) != sum(len(statement.defines) for statement in library):
        raise SyntaxError(f"Two of the files that calls/{name}.lua imports define the same name.")

    always = [statement for statement in library if not statement.defines]
    eager = _reach([*always, *body], definitions)
    lazy_names = sorted({used for statement in eager for used in statement.uses_lazily})
    lazy = _reach([definitions[used] for used in lazy_names], definitions) - eager
    if any(statement.uses_lazily for statement in lazy):
        raise SyntaxError(f"The lazy part of calls/{name}.lua calls lazy() itself.")

    mentioned = {*lazy_names, *(used for statement in lazy for used in statement.uses)}
    parts = _blocks(library_files, eager, mentioned.union(*(statement.uses for statement in body)))
    if lazy_names:
        inputs = sorted(used for used in mentioned if definitions[used] in eager)
        lazy_part = _LAZY_PART.format(
            inputs=", ".join(inputs),
            count=len(inputs),
            statements="\n".join(_blocks(library_files, lazy, set(), frozenset(lazy_names))),
        )
        parts = ["local lazy, lazy_was_used", *parts, lazy_part]
    return _script_of("\n".join([flags.text, *parts, *(statement.text for statement in body)]))


def _blocks(
    library: list[LuaFile], chosen: set[Statement], used_later: set[str], outputs: frozenset[str] = frozenset()
) -> list[str]:
    """Returns the chosen statements, with each file's in a block that ends the scope of the names that only it uses.

    Lua allows a function only 200 locals at one time. Each of `outputs` is also stored in the table `lazy_outputs`.
    """
    blocks: list[str] = []
    used_later = set(used_later)
    for file in reversed(library):
        statements = [statement for statement in file.statements if statement in chosen]
        shared = [statement for statement in statements if statement.defines & used_later]
        texts = [each.text.removeprefix("local ") if each in shared else each.text for each in statements]
        defined = {name for statement in statements for name in statement.defines}
        stores = [f"lazy_outputs.{name} = {name}" for name in sorted(defined & outputs)]
        if shared == statements:
            blocks.append("\n".join([*(statement.text for statement in statements), *stores]))
        else:
            names = ", ".join(sorted(name for statement in shared for name in statement.defines))
            blocks.append("\n".join([names and f"local {names}", "do", *texts, *stores, "end"]))
        used_later.update(*(statement.uses for statement in statements))
    return blocks[::-1]


def _script_of(text: str) -> Script:
    source = text.encode()
    sha = hashlib.sha1(source, usedforsecurity=False).hexdigest().encode()
    return Script(source, sha, writes="no-writes" not in text.partition("\n")[0])


@cache
def read_file(name: str) -> LuaFile:
    """Reads and parses `lua/NAME.lua`."""
    path = files("treadle.stores.redis").joinpath("lua", *f"{name}.lua".split("/"))
    text = fill_constants(path.read_text("utf-8"), **LUA_CONSTANTS)
    imports = {
        imported: origin
        for origin, names in re.findall(r"^-- import (\w+): (.+)", text, re.MULTILINE)
        for imported in names.split(", ")
    }
    exports = ", ".join(re.findall(r"^-- export: (.+)", text, re.MULTILINE))
    texts = _STATEMENT.findall(text)
    known = frozenset(imports).union(*map(_names_defined, texts)) - {"lazy", "lazy_was_used"}
    statements = []
    for statement in texts:
        tokens = list(_TOKEN.finditer(statement))
        uses_lazily = frozenset(token["lazy"] for token in tokens if token["lazy"])
        if undeclared := uses_lazily - known:
            raise SyntaxError(f"{name}.lua neither defines nor imports {', '.join(sorted(undeclared))}.")
        uses = known & {token["name"] for token in tokens}
        code = re.sub(r"\n--.*", "", statement).rstrip()  # the match runs on into the next statement's comment
        statements.append(Statement(code, _names_defined(statement), uses, uses_lazily))
    return LuaFile(text, imports, frozenset(re.findall(r"\w+", exports)), statements)


def _names_defined(statement: str) -> frozenset[str]:
    found = _DEFINED.match(statement)
    return frozenset(found[1].split(", ") if found else ())


def _library_files(call: str) -> list[LuaFile]:
    """Returns the files that a call imports, directly or not, each after its own imports. A circle is an error."""
    origins: dict[str, list[str]] = {}
    pending = [call]
    while pending:
        name = pending.pop()
        imports = {imported: origin for imported, origin in read_file(name).imports.items() if origin != "loader"}
        for imported, origin in imports.items():
            if imported not in read_file(origin).exports:
                raise SyntaxError(f"{name}.lua imports {imported}, which {origin}.lua does not export.")
        origins[name] = sorted(set(imports.values()))
        pending += [origin for origin in origins[name] if origin not in origins]
    return [read_file(name) for name in TopologicalSorter(origins).static_order() if name != call]


def _reach(roots: Iterable[Statement], definitions: dict[str, Statement]) -> set[Statement]:
    """Returns the roots and each definition that they use, directly or not, other than through `lazy()`."""
    reached: set[Statement] = set()
    pending = list(roots)
    while pending:
        statement = pending.pop()
        if statement not in reached:
            reached.add(statement)
            pending += [definitions[used] for used in statement.uses if used in definitions]
    return reached
