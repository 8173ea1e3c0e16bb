"""Imports point one way, and the adapters keep out of the tracker's private members."""

import ast
import importlib.util

import pytest

from tests.support.ranks import ROOT

# A module may import from its own package, and from those listed before it.
LAYERS = [
    *(
        "_validate",
        "_json",
        "_locks",
        "_text",
        "_warnings",
        "_compile",
        "_devices",
        "_tensors",
        "_arrays",
        "_timing",
    ),
    *("_state", "functional", "_inputs", "_diagnosis", "_migrations"),
    *("_health", "metrics", "_record", "_tracker"),
    *(
        "testing",
        "_readers",
        "_check",
        "_report",
        "extend",
        "__init__",
        "_cli",
        "__main__",
        "callbacks",
    ),
]
PACKAGE = ROOT / "rlmetrics"
SOURCES = {path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")}
SOURCES |= {path.relative_to(ROOT) for path in (ROOT / "callbacks").rglob("*.py")}


def source_of(path):
    return ((ROOT if path.parts[0] == "callbacks" else PACKAGE) / path).read_text()


def imported_names(source, package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and "import" in ast.unparse(node.func):
            yield from (arg.value for arg in node.args[:1] if isinstance(arg, ast.Constant))


def wrong_imports(source, layer, package):
    wrong = []
    for name in imported_names(source, package):
        top, second, *_ = [*name.split("."), "__init__"]
        # Any other name is one that the top package exports, and that imports all below it.
        target = "callbacks" if top == "callbacks" else second if second in LAYERS else "__init__"
        if top in ("rlmetrics", "callbacks") and LAYERS.index(target) > LAYERS.index(layer):
            wrong.append(name)
    return wrong


@pytest.mark.parametrize("path", sorted(SOURCES), ids=str)
def test_imports_point_one_way(path):
    layer = path.parts[0].removesuffix(".py")
    assert layer in LAYERS, "give the new module its place"
    assert wrong_imports(source_of(path), layer, ".".join(["rlmetrics", *path.parts[:-1]])) == []


@pytest.mark.parametrize(
    "line",
    [
        "from rlmetrics import metrics",
        "from rlmetrics import RLTracker",
        "from rlmetrics import *",
        "from rlmetrics.metrics import TokenCounts",
        "from rlmetrics._inputs.convert import Data",
        "from .. import metrics",
        "from ..metrics._base import MergeableMetric",
        "import rlmetrics",
        "import rlmetrics.metrics as shells",
        "import callbacks.trl",
        "def late():\n    from rlmetrics import testing",
        "importlib.import_module('rlmetrics.metrics')",
    ],
)
def test_the_check_sees_every_way_to_import(line):
    assert wrong_imports(line, "functional", "rlmetrics.functional")


def test_no_object_reaches_into_another_of_ours():
    """Only torch, Lightning, TRL and the standard library have members that we must borrow."""
    trees = {path: ast.parse(source_of(path)) for path in SOURCES}
    defined = {}
    for path, tree in trees.items():
        for node in ast.walk(tree):
            is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_set and ast.unparse(node.value) == "self":
                defined.setdefault(node.attr, set()).add(path)
            elif isinstance(node, ast.FunctionDef):
                defined.setdefault(node.name, set()).add(path)
    reached = [
        f"{path}: {ast.unparse(node)}"
        for path, tree in trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.startswith("__")
        and ast.unparse(node.value) not in ("self", "cls", "super()", "trl_class")
        and path not in defined.get(node.attr, {path})
    ]
    assert reached == []
