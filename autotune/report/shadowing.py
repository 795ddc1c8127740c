"""Renames the variables of generated code that would hide a name of the user's."""

import ast
from collections.abc import Iterator


def _names(node: ast.AST) -> Iterator[ast.Name]:
    """In the order in which Python evaluates them."""
    if isinstance(node, ast.Name):
        yield node
    is_assignment = isinstance(node, ast.Assign)
    children = list(ast.iter_child_nodes(node))
    for child in reversed(children) if is_assignment else children:
        yield from _names(child)


def unshadowed(code: str) -> str:
    """Inside a function, `optimizer = optimizer(...)` raises."""
    theirs: set[str] = set()
    ours: set[str] = set()
    renamed = []
    for name in _names(ast.parse(code)):
        if isinstance(name.ctx, ast.Store):
            ours.add(name.id)
        elif name.id not in ours:
            theirs.add(name.id)
        if name.id in ours & theirs:
            renamed.append((name.lineno - 1, name.col_offset))
    lines = code.encode().split(b"\n")  # an offset counts bytes
    for row, column in sorted(renamed, reverse=True):
        lines[row] = lines[row][:column] + b"tuned_" + lines[row][column:]
    return b"\n".join(lines).decode()
