"""Rules of the source that no linter checks."""

import ast
from pathlib import Path

import pytest

import treadle

ROOT = Path(treadle.__file__).parent
FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
# Public names of the standard library that only look private, and the private calls that tests pin.
STANDARD = {"_asdict", "_field_defaults", "_fields", "_make", "_replace", "_exit", "_getframe", "_set_running_loop"}
STANDARD |= {"_enter_task", "_leave_task", "_run_exitfuncs"}
STANDARD |= {"_connections", "_state"}  # SQLAlchemy's
STANDARD |= {"_backend_cache", "_get_backend", "_local", "_maybe_set_cache"}  # what a result backend of Celery's needs


@pytest.fixture(scope="module")
def modules():
    return {str(path.relative_to(ROOT)): ast.parse(path.read_text("utf-8")) for path in ROOT.rglob("*.py")}


def is_own(owner):
    return ast.unparse(owner) in ("self", "cls", "super()")


def foreign_private_names(tree):
    nodes = list(ast.walk(tree))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    defined = {node.attr for node in attributes if is_own(node.value) and isinstance(node.ctx, ast.Store)}
    defined |= {node.name for node in nodes if isinstance(node, FUNCTIONS)}
    defined |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    used = {node.attr for node in attributes if not is_own(node.value)} - defined
    used |= {alias.name for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names}
    return sorted(name for name in used - STANDARD if name.startswith("_") and not name.endswith("__"))


def test_the_check_for_private_names_finds_them():
    source = "from a import _b\nclass C:\n    def f(self, other):\n        self._mine = other._mine + other._theirs"
    assert foreign_private_names(ast.parse(source)) == ["_b", "_theirs"]


def test_no_module_uses_the_private_names_of_another(modules):
    assert {path: names for path, tree in modules.items() if (names := foreign_private_names(tree))} == {}


def test_each_class_and_public_method_says_what_it_is(modules):
    """A method may lean on the docstring of one that it overrides, or of the protocol that it implements."""
    classes = [(path, node) for path, tree in modules.items() for node in tree.body if isinstance(node, ast.ClassDef)]
    methods = [(path, owner, node) for path, owner in classes for node in owner.body if isinstance(node, FUNCTIONS)]
    described = {node.name for _, _, node in methods if ast.get_docstring(node)}
    missing = [f"{path}: {node.name}" for path, node in classes if not ast.get_docstring(node)]
    missing += [
        f"{path}: {owner.name}.{node.name}"
        for path, owner, node in methods
        if not node.name.startswith(("_", "test_")) and not owner.name.startswith("_") and node.name not in described
    ]
    assert missing == []


def test_blocking_primitives_are_looked_up_at_use(modules):
    """gevent may patch these modules after Treadle is imported, and a name bound before would block every greenlet."""
    patched = {"queue", "select", "socket", "threading", "time"}
    imports = [
        (path, node) for path, tree in modules.items() for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)
    ]
    assert [f"{path}: {node.module}" for path, node in imports if node.module in patched] == []
