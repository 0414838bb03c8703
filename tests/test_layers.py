"""Imports run one way, down the table in docs/architecture.md."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def layers():
    table = re.findall(r"^\| (`[^|]*`) \|", (ROOT / "docs" / "architecture.md").read_text("utf-8"), re.M)
    return {name: depth for depth, cell in enumerate(table) for name in re.findall(r"`(\w+)`", cell)}


def imported(node):
    """The parts of bbvi that code imports when it runs."""
    if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test):
        return
    if isinstance(node, ast.ImportFrom) and node.module.startswith("bbvi"):
        yield from node.module.split(".")[1:2] or [alias.name for alias in node.names]
    for child in ast.iter_child_nodes(node):
        yield from imported(child)


def test_no_layer_imports_from_a_later_one():
    depth, package = layers(), ROOT / "bbvi"
    upward = [
        (str(path.relative_to(package)), other)
        for path in package.rglob("*.py")
        for other in imported(ast.parse(path.read_text("utf-8")))
        if depth[other] > depth[path.relative_to(package).parts[0].removesuffix(".py")]
    ]
    assert upward == []


def test_no_module_imports_itself_by_a_circle():
    """Imports for type checking count too. A package's `__init__` is looked through."""
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "bbvi").rglob("*.py")
    }

    def homes(module, name):
        if f"{module}.{name}" in files or module in files:
            return [module if module in files else f"{module}.{name}"]
        gathered = statements(files[f"{module}.__init__"])
        return [
            home
            for inner, each in gathered
            if each == name and inner != module
            for home in homes(inner, each)
        ]

    def statements(path):
        nodes = (
            node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.ImportFrom)
        )
        return [
            (node.module, alias.name)
            for node in nodes
            if node.module.startswith("bbvi")
            for alias in node.names
        ]

    graph = {
        name: [home for each in statements(path) for home in homes(*each)] for name, path in files.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(files)
