"""The Lua files' declarations and the scripts' sizes, as the server's own compiler sees them."""

import re
import struct
from importlib.resources import files
from io import BytesIO
from typing import NamedTuple

import pytest
import redis
from support.servers import RedisServer

from treadle.stores.redis.scripts import read_file, script

LUA = files("treadle.stores.redis") / "lua"
LIBRARY = sorted(path.name.removesuffix(".lua") for path in LUA.iterdir() if path.is_file())
CALLS = sorted(path.name.removesuffix(".lua") for path in (LUA / "calls").iterdir())
FILES = [*LIBRARY, *(f"calls/{name}" for name in CALLS)]
BUILT_IN = {"ARGV", "KEYS", "cjson", "cmsgpack", "math", "redis", "string", "struct", "table"}
BUILT_IN |= {"ipairs", "next", "pairs", "pcall", "tonumber", "type", "unpack"}
GETGLOBAL, SETGLOBAL, SETUPVAL = 5, 7, 8  # opcodes of Lua 5.1


class Function(NamedTuple):
    upvalues: int
    registers: int  # its most locals at one time, and its temporaries
    reads: set[str]  # globals
    assigns: set[str]  # globals and upvalues


def read_function(dump):
    """Reads a function of Lua 5.1 bytecode from a 64-bit server. Returns it, then all the functions inside it."""

    def number(kind="i"):
        return struct.unpack(kind, dump.read(struct.calcsize(kind)))[0]

    def text():
        return dump.read(number("Q"))[:-1].decode("latin-1")

    _source, _first_line, _last_line = text(), number(), number()
    upvalues, _parameters, _is_vararg, registers = dump.read(4)
    code = [number("I") for _ in range(number())]
    readers = {0: lambda: None, 1: lambda: number("B"), 3: lambda: number("d"), 4: text}
    constants = [readers[number("B")]() for _ in range(number())]
    inner = [function for _ in range(number()) for function in read_function(dump)]
    _lines = [number() for _ in range(number())]
    _locals = [(text(), number(), number()) for _ in range(number())]
    upvalue_names = [text() for _ in range(number())]
    reads = {constants[each >> 14] for each in code if each & 63 == GETGLOBAL}
    assigns = {constants[each >> 14] for each in code if each & 63 == SETGLOBAL}
    assigns |= {upvalue_names[each >> 23] for each in code if each & 63 == SETUPVAL}
    return [Function(upvalues, registers, reads, assigns), *inner]


@pytest.fixture(scope="module")
def compile_lua():
    with RedisServer() as server, redis.Redis.from_url(server.url) as client:

        def compile_lua(source):
            without_flags = re.sub(r"^#!.*", "", source)
            dump = BytesIO(client.eval("return string.dump(assert(loadstring(ARGV[1])))", 0, without_flags))
            dump.seek(12)  # the header
            return read_function(dump)

        yield compile_lua


@pytest.mark.parametrize("name", FILES)
def test_a_file_imports_exactly_the_names_that_it_uses(compile_lua, name):
    file = read_file(name)
    defined = {each for statement in file.statements for each in statement.defines}
    used = {each for function in compile_lua(file.text) for each in function.reads}
    used |= {each for statement in file.statements for each in statement.uses_lazily} - defined
    assert used - BUILT_IN == set(file.imports)
    assert not defined & set(file.imports)


@pytest.mark.parametrize("name", LIBRARY)
def test_a_file_exports_exactly_the_names_that_others_import(name):
    imported = {each for other in FILES for each, origin in read_file(other).imports.items() if origin == name}
    assert read_file(name).exports == imported


@pytest.mark.parametrize("name", FILES)
def test_no_function_assigns_to_a_name_that_the_lazy_part_may_have_copied(compile_lua, name):
    file = read_file(name)
    top_level = {each for statement in file.statements for each in statement.defines}
    assigned = {each for function in compile_lua(file.text) for each in function.assigns}
    assert not assigned & (top_level | set(file.imports))


@pytest.mark.parametrize("name", CALLS)
def test_a_script_is_whole_and_well_within_luas_limits(compile_lua, name):
    functions = compile_lua(script(name).source.decode())
    assert {each for function in functions for each in function.reads} <= BUILT_IN
    assert max(function.upvalues for function in functions) <= 40  # Lua allows 60
    assert max(function.registers for function in functions) <= 160  # Lua allows 200 locals


def test_the_fast_paths_define_nothing_for_limits_or_changes_of_state():
    eager, _, lazy = script("exchange").source.decode().partition("function lazy()")
    for name in ("decode_job", "gate_of", "enter_state", "rules_of"):
        assert f"function {name}(" in lazy
        assert f"function {name}(" not in eager + script("append").source.decode()
