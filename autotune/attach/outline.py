"""Finds the lines that compute a loss, and rewrites them so that a replay can stand in for them.

    try:
        _autotune_step = _autotune_regions[7].on and _autotune_regions[7].offer(net, x, y)
    except NameError:
        _autotune_step = None
    if _autotune_step:
        out, loss = _autotune_step.pop()
    else:
        out = net(x)                    # the script's own lines, with their own numbers
        loss = criterion(out, y)

Only running the lines shows which one calls the model, so each call is a region's possible start.
"""

import ast
import copy
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from autotune.attach.regions import TABLE, Region, Site

MARKS = (b"backward(", b"training_step")  # a file without these has nothing to outline
_RESULT, _LOSS = "_autotune_step", "_autotune_loss"
_MOST_STARTS = 24
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_NOT_MOVABLE = (ast.Yield, ast.YieldFrom, ast.Await, ast.NamedExpr, ast.Lambda)
# A line that calls one of these reads a value, uses its frame, or is not part of a forward pass.
_ENDS_A_REGION = {"item", "tolist", "numpy", "zero_grad", "backward", "float()", "int()"}
_ENDS_A_REGION |= {"print()", "super()", "locals()", "vars()", "eval()", "exec()", "next()"}
Body = list[ast.stmt]


def _walk(*nodes: ast.AST) -> Iterator[ast.AST]:
    return (inner for node in nodes for inner in ast.walk(node))


def _names(nodes: Iterable[ast.AST], context: type) -> set[str]:
    """Less a comprehension's own variables."""
    found: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, context):
            found.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.add(node.target.id)
        inner = _names(ast.iter_child_nodes(node), context)
        if isinstance(node, _COMPREHENSIONS):
            inner -= _names((each.target for each in node.generators), ast.Store)
        found |= inner
    return found


def _inputs(body: Body, known: set[str]) -> set[str]:
    """The names that may be read before they are set. `known` gains those that are surely set."""
    read: set[str] = set()
    for line in body:
        if isinstance(line, ast.If):
            one, other = set(known), set(known)
            read |= _names([line.test], ast.Load) - known
            read |= _inputs(line.body, one) | _inputs(line.orelse, other)
            known |= one & other
        elif isinstance(line, ast.With):
            read |= _names(line.items, ast.Load) - known
            known |= _names(line.items, ast.Store)
            read |= _inputs(line.body, known)
        else:
            read |= _names([line], ast.Load) - known
            known |= _names([line], ast.Store)
    return read


def _blocks(line: ast.stmt) -> list[Body]:
    if isinstance(line, _SCOPES):
        return []
    parts = (line, *getattr(line, "handlers", ()), *getattr(line, "cases", ()))
    found = (
        getattr(part, name, None) for part in parts for name in ("body", "orelse", "finalbody")
    )
    return [block for block in found if block]


def _is_movable(line: ast.stmt) -> bool:
    """Whether it only computes values and names them, and means the same inside a function."""
    for node in ast.walk(line):
        if isinstance(node, ast.stmt):
            fits = isinstance(node, ast.Assign | ast.AugAssign | ast.If | ast.With)
        elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            fits = False
        elif isinstance(node, ast.Call):
            name = getattr(node.func, "attr", None) or f"{getattr(node.func, 'id', '')}()"
            fits = name not in _ENDS_A_REGION
        else:
            name = getattr(node, "attr", None) or getattr(node, "id", "")
            mangled = name.startswith("__") and not name.endswith("__")
            fits = not (mangled or name == _RESULT or isinstance(node, _NOT_MOVABLE))
        if not fits:
            return False
    return True


def _unscaled(value: ast.expr) -> ast.expr:
    """`loss` from `scaler.scale(loss / n)`."""
    if isinstance(value, ast.Call) and getattr(value.func, "attr", "") == "scale" and value.args:
        return _unscaled(value.args[0])
    if isinstance(value, ast.BinOp) and isinstance(value.op, ast.Div | ast.Mult):
        inner = _unscaled(value.left)
        return inner if isinstance(inner, ast.Name) else value
    return value


def _loss_of(line: ast.stmt, returns_loss: bool) -> ast.expr | None:
    """What this line differentiates, or returns for a trainer to differentiate."""
    value = getattr(line, "value", None)
    if isinstance(line, ast.Return) and returns_loss:
        if isinstance(value, ast.Dict):
            pairs = zip(value.keys, value.values)
            return next((v for k, v in pairs if getattr(k, "value", "") == "loss"), None)
        return value
    if isinstance(line, ast.Expr) and isinstance(value, ast.Call):
        method = value.func
        if isinstance(method, ast.Attribute) and method.attr in ("backward", "manual_backward"):
            return _unscaled(value.args[0] if value.args else method.value)
    return None


def _computes(line: ast.stmt, loss: str) -> bool:
    """Whether it sets the loss to anything but a multiple of itself."""
    if _blocks(line):
        return any(_computes(inner, loss) for block in _blocks(line) for inner in block)
    if isinstance(line, _SCOPES) or loss not in _names([line], ast.Store):
        return False
    if isinstance(line, ast.AugAssign):
        return not isinstance(line.op, ast.Div | ast.Mult)
    return not isinstance(line, ast.Assign) or getattr(_unscaled(line.value), "id", "") != loss


def _placed(text: str, like: ast.stmt) -> Any:
    lines = ast.parse(text).body
    for node in _walk(*lines):
        vars(node).update(
            lineno=like.lineno,
            end_lineno=like.lineno,
            col_offset=like.col_offset,
            end_col_offset=like.col_offset,
        )
    return lines


class _Scope:
    """A module or a function."""

    def __init__(self, node: Any) -> None:
        self._node = node
        self._returns_loss = getattr(node, "name", "") == "training_step"
        self._sinks: list[tuple[str, list[tuple[Body, ast.stmt]]]] = []

    def _shared(self) -> set[str]:
        """Names that other functions read. A region would set them too late for those."""
        shared: set[str] = set()
        for node in _walk(*self._node.body):
            if isinstance(node, ast.Global | ast.Nonlocal):
                shared.update(node.names)
            elif isinstance(node, ast.FunctionDef | ast.Lambda):
                own = {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
                shared |= _names([node], ast.Load) - _names([node], ast.Store) - own
        return shared

    def _find(self, body: Body, outer: list[tuple[Body, ast.stmt]]) -> None:
        for line in list(body):
            path = [(body, line), *outer]
            for block in _blocks(line):
                self._find(block, [] if isinstance(line, ast.For | ast.While) else path)
            loss = _loss_of(line, self._returns_loss)
            if isinstance(loss, ast.Name):
                self._sinks.append((loss.id, path))
            elif isinstance(loss, ast.Call | ast.BinOp | ast.UnaryOp):
                (named,) = _placed(f"{_LOSS} = None", line)
                named.value = copy.copy(loss)
                vars(loss).update(id=_LOSS, ctx=ast.Load())
                renamed: ast.expr = loss
                renamed.__class__ = ast.Name  # in place, wherever it sits in the line
                body.insert(body.index(line), named)
                self._sinks.append((_LOSS, path))

    def outline(self) -> None:
        own = [line for line in self._node.body if not isinstance(line, _SCOPES)]
        calls = (node.func for node in _walk(*own) if isinstance(node, ast.Call))
        if any(getattr(f, "attr", getattr(f, "id", "")) == "grad" for f in calls):
            return  # it may ask for the gradient of one result with respect to another
        self._find(self._node.body, [])
        shared = self._shared() if self._sinks else set()
        for loss, path in self._sinks:
            for body, line in path:
                if line in body and self._outline_before(body, body.index(line), loss, shared):
                    break

    def _outline_before(self, body: Body, end: int, loss: str, shared: set[str]) -> bool:
        last = next((n for n in reversed(range(end)) if _computes(body[n], loss)), None)
        if last is None:
            return False
        line = body[last]
        if isinstance(line, ast.With):
            return self._outline_before(line.body, len(line.body), loss, shared)
        starts, needed = [], {loss}
        for index in reversed(range(last + 1)):
            written = _names([body[index]], ast.Store)
            if not _is_movable(body[index]) or written & shared:
                break
            if written & needed:
                needed |= _names([body[index]], ast.Load)
                if any(isinstance(node, ast.Call | ast.MatMult) for node in ast.walk(body[index])):
                    starts.append(index)
        if starts := starts[:_MOST_STARTS][::-1]:
            body[starts[0] : last + 1] = _nested(body[: last + 1], starts, loss)
        return True


def _nested(body: Body, starts: list[int], loss: str) -> Body:
    site, lines = Site(), list[ast.stmt]()
    inner, previous = lines, set[str]()
    for start, end in pairwise([*starts, len(body)]):
        known: set[str] = set()
        outputs = sorted(_names(body[start:], ast.Store))
        inputs = sorted(_inputs(body[start:], known) | (set(outputs) - known))
        given, results = ", ".join(inputs), "".join(f"{name}, " for name in outputs)
        (function,) = _placed(f"def step({given}): return {loss}, ({results})", body[start])
        function.body[:0] = copy.deepcopy(body[start:])
        fed = [place for place, name in enumerate(inputs) if name in previous]
        region = f"{TABLE}[{Region(site, function, fed).number}]"
        inner += _placed(
            f"try: {_RESULT} = {region}.on and {region}.offer({given})\n"
            f"except NameError: {_RESULT} = None\n"
            f"if {_RESULT}: {results} = {_RESULT}.pop()",
            body[start],
        )
        vars(inner[-1])["orelse"] = inner = body[start:end]
        previous = _names(inner, ast.Store)
    return lines


class Outliner(ast.NodeTransformer):
    """In the form that IPython takes."""

    def visit(self, node: ast.AST) -> Any:
        scopes = [each for each in ast.walk(node) if isinstance(each, ast.Module | ast.FunctionDef)]
        for scope in scopes:
            _Scope(scope).outline()
        return node
