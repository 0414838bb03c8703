"""Imports run one way, down the table in docs/architecture.md."""

import ast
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
