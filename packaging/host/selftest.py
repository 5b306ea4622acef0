"""Shows that trimming took nothing the agent needs. It runs on the staged Python.

The agent imports its heavy libraries where it first uses them, so starting it would prove little.
This executes every import statement in its source, wherever it stands.
"""

from __future__ import annotations

import ast
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

SITE = Path(sysconfig.get_path("purelib"))


def imports(node: ast.AST) -> Iterator[ast.stmt]:
    """Every import statement below `node`, except in branches for another version of Python."""
    children: Iterable[ast.AST] = ast.iter_child_nodes(node)
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node
    elif isinstance(node, ast.If) and (test := ast.unparse(node.test)).startswith("sys.version_info"):
        children = node.body if eval(test, {"sys": sys}) else node.orelse
    for child in children:
        yield from imports(child)


if __name__ == "__main__":
    for package in ("agent", "modules", "probes"):
        for source in (SITE / package).rglob("*.py"):
            for statement in imports(ast.parse(source.read_bytes())):
                exec(compile(ast.Module([statement], []), source, "exec"), {})
