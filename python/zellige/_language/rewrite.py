"""Rewrites a function's control flow into calls of control.py, which trace it or run it as Python would.

    for depth in zl.tiles(k):           def _zl_body(_zl_item):
        acc += a[depth] @ b[depth]          nonlocal acc, depth
                                            depth = _zl_item
                                            acc = _zl.add_product_in_place(acc, a[depth], b[depth])
                                        _zl.loop(zl.tiles(k), _zl_body, ("acc", "depth"), ("depth",), "")

Every node keeps its place in the user's file, so tracebacks do too.
"""

import __future__

import ast
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from zellige._language import control, exits
from zellige._language.exits import SCOPES

F = TypeVar("F", bound=Callable[..., Any])

_EXITS = {ast.Return: "return", ast.Yield: "yield", ast.YieldFrom: "yield from", ast.Await: "await"}
_LOOP_EXITS = {ast.Break: "break", ast.Continue: "continue"}


def _in_scope(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        yield node
        if isinstance(node, ast.comprehension):
            yield from _in_scope([node.iter, *node.ifs])
        elif not isinstance(node, SCOPES):
            yield from _in_scope(list(ast.iter_child_nodes(node)))


def _bound(nodes: Sequence[ast.AST]) -> set[str]:
    names = set()
    for node in _in_scope(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(name := getattr(node, "name", None) or getattr(node, "rest", None), str):
            names.add(name)  # a definition, an exception or a pattern's capture
    return names


def _exit(nodes: Sequence[ast.AST], exits: dict[Any, str] = _EXITS | _LOOP_EXITS) -> str | None:
    """A statement that leaves these nodes, and so cannot move into a function."""
    for node in nodes:
        if isinstance(node, ast.For | ast.While):
            found = _exit(node.body, _EXITS) or _exit(node.orelse, exits)
        else:
            found = exits.get(type(node))
            found = found or (None if isinstance(node, SCOPES) else _exit(list(ast.iter_child_nodes(node)), exits))
        if found:
            return found
    return None


def _can_defer(*nodes: ast.expr) -> bool:
    return not _exit(nodes) and not any(isinstance(node, ast.NamedExpr) for node in _in_scope(nodes))


def _name(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def _call(function: str, at: ast.expr, *arguments: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(ast.Attribute(_name("_zl"), function, ast.Load()), list(arguments), []), at)


def _constant(value: Any) -> ast.expr:
    return ast.Constant(value)


def _parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _deferred(node: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Lambda(_parameters(), node), node)


def _definition(name: str, parameters: ast.arguments, body: list[ast.stmt]) -> ast.FunctionDef:
    fields: dict[str, Any] = {"type_params": []} if sys.version_info >= (3, 12) else {}
    return ast.FunctionDef(name=name, args=parameters, body=body or [ast.Pass()], decorator_list=[], **fields)


def _is_product(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult)


def _traceable(iterable: ast.expr) -> ast.expr:
    if not isinstance(iterable, ast.Call) or iterable.keywords:
        return iterable
    name = getattr(iterable.func, "id", "")
    if name == "reversed" and len(iterable.args) == 1:
        return _call("call_reversed", iterable, iterable.func, _traceable(iterable.args[0]))
    return _call("call_range", iterable, iterable.func, *iterable.args) if name == "range" else iterable


class _Rewriter(ast.NodeTransformer):
    """Of one function's own scope."""

    def __init__(self, function: ast.FunctionDef) -> None:
        exits.lower(function)
        nodes = list(_in_scope(function.body))
        self._globals = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        self._outer = {name for node in nodes if isinstance(node, ast.Nonlocal) for name in node.names}
        own = sorted(self._own(_bound(function.body)))
        # This never runs. It makes the names local, though they may now be bound only in nested functions.
        claim = ast.If(_constant(False), [ast.Delete([ast.Name(name, ast.Del()) for name in own])], [])
        function.body = [*self._declarations(self._outer), *([claim] if own else []), *self._block(function.body)]

    def _own(self, names: set[str]) -> set[str]:
        return names - self._globals - self._outer

    def _declarations(self, names: set[str]) -> list[ast.stmt]:
        declarations = [ast.Global(sorted(self._globals)), ast.Nonlocal(sorted(names - self._globals))]
        return [each for each in declarations if each.names]  # type: ignore[attr-defined]

    def _block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        visited = (self.visit(statement) for statement in statements)
        return [each for result in visited for each in (result if isinstance(result, list) else [result])]

    def _body(self, name: str, names: set[str], statements: Sequence[ast.stmt], *parameters: str) -> ast.stmt:
        return _definition(name, _parameters(*parameters), [*self._declarations(names), *self._block(statements)])

    def _names(self, names: set[str]) -> ast.expr:
        return _constant(tuple(sorted(self._own(names))))

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        _Rewriter(node)
        return node

    def visit_ClassDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_Global(self, node: ast.AST) -> ast.AST:
        return ast.copy_location(ast.Pass(), node)

    visit_Nonlocal = visit_Global

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        """A `nonlocal` name cannot be annotated."""
        return ast.copy_location(self.visit(ast.Assign([node.target], node.value)) if node.value else ast.Pass(), node)

    def visit_For(self, node: ast.For) -> Any:
        iterable = _traceable(self.visit(node.iter))
        if statement := _exit(node.body):
            node.iter = _call("untraced_loop", node.iter, iterable, _constant(statement))
            node.body, node.orelse = self._block(node.body), self._block(node.orelse)
            return node
        names, targets = _bound([node.target, *node.body]), _bound([node.target])
        first = ast.copy_location(ast.Assign([node.target], _name("_zl_item")), node.target)
        body = self._body("_zl_body", names, [first, *node.body], "_zl_item")
        stop = _constant(getattr(node, "stop", ""))
        call = _call("loop", node.iter, iterable, _name("_zl_body"), self._names(names), self._names(targets), stop)
        return [ast.copy_location(each, node.iter) for each in (body, ast.Expr(call))] + self._block(node.orelse)

    def visit_If(self, node: ast.If) -> Any:
        test, statements = self.visit(node.test), node.body + node.orelse
        if statement := _exit(statements) or ("raise" if any(isinstance(x, ast.Raise) for x in statements) else None):
            node.test = _call("untraced_test", node.test, test, _constant(statement))
            node.body, node.orelse = self._block(node.body), self._block(node.orelse)
            return node
        names = _bound(statements)
        sides = [self._body("_zl_then", names, node.body), self._body("_zl_else", names, node.orelse)]
        call = _call("branch", node.test, test, _name("_zl_then"), _name("_zl_else"), self._names(names))
        return [ast.copy_location(each, node.test) for each in (*sides, ast.Expr(call))]

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = getattr(node.func, "id", "")
        is_ours = {"len": 1, "isinstance": 2}.get(name) == len(node.args) and not node.keywords
        return _call(f"call_{name}", node, node.func, *node.args) if is_ours else node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        if not _can_defer(node.body, node.orelse):
            return node
        return _call("choose", node, node.test, _deferred(node.body), _deferred(node.orelse))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        if not _can_defer(*node.values[1:]):
            return node
        function = "both" if isinstance(node.op, ast.And) else "either"
        return functools.reduce(lambda rest, first: _call(function, node, first, _deferred(rest)), node.values[::-1])

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        """`a < b < c` is `a < b and b < c`, where reading `b` twice is harmless."""
        middle = [part for each in node.comparators[:-1] for part in ast.walk(each)]
        if not middle or any(isinstance(part, ast.Call | ast.NamedExpr | ast.IfExp | ast.BoolOp) for part in middle):
            return self.generic_visit(node)
        pairs = zip(itertools.pairwise([node.left, *node.comparators]), node.ops, strict=True)
        links: list[ast.expr] = [ast.copy_location(ast.Compare(a, [op], [b]), node) for (a, b), op in pairs]
        return self.visit_BoolOp(ast.copy_location(ast.BoolOp(ast.And(), links), node))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("negation", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_BinOp(self, node: Any) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Add) and _is_product(node.right):
            return _call("add_product", node, node.left, node.right.left, node.right.right)
        if isinstance(node.op, ast.Add) and _is_product(node.left):
            return _call("add_to_product", node, node.left.left, node.left.right, node.right)
        return node  # type: ignore[no-any-return]

    def visit_Assign(self, node: Any) -> ast.AST:
        """`total = total + x` is a sum, as `total += x` is."""
        self.generic_visit(node)
        name, value = getattr(node.targets[0], "id", None), node.value
        if name and isinstance(value, ast.BinOp) and isinstance(value.op, ast.Add | ast.Sub):
            if getattr(value.left, "id", None) == name:
                value.right = _call("term", value.right, _name(name), value.right)
            elif getattr(value.right, "id", None) == name:
                value.left = _call("term", value.left, _name(name), value.left)
        return node  # type: ignore[no-any-return]

    def visit_AugAssign(self, node: Any) -> ast.AST:
        self.generic_visit(node)
        if not (isinstance(node.op, ast.Add | ast.Sub) and isinstance(node.target, ast.Name)):
            return node  # type: ignore[no-any-return]
        if not (isinstance(node.op, ast.Add) and _is_product(node.value)):
            node.value = _call("term", node.value, _name(node.target.id), node.value)
            return node  # type: ignore[no-any-return]
        value = _call("add_product_in_place", node, _name(node.target.id), node.value.left, node.value.right)
        return ast.copy_location(ast.Assign([node.target], value), node)


def _parse(code: types.CodeType) -> ast.FunctionDef | None:
    try:
        lines, first = inspect.getsourcelines(code)
        # An indented definition parses under an `if`, and keeps its columns.
        is_indented = lines[0][:1].isspace()
        tree = ast.increment_lineno(ast.parse("if 1:\n" * is_indented + "".join(lines)), first - 1 - is_indented)
    except (OSError, SyntaxError):
        if code.co_filename != "<string>" or sys.argv[:1] != ["-c"]:
            return None
        tree = ast.parse(sys.orig_argv[-len(sys.argv)].removeprefix("-c"))
    for node in ast.walk(tree):
        if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
            continue
        if (node.decorator_list[0] if node.decorator_list else node).lineno == code.co_firstlineno:
            return node
    return None


def _renamed(code: types.CodeType, name: str) -> types.CodeType:
    """In a traceback, a body bears its function's name."""
    name = name if code.co_name.startswith("_zl_") else code.co_name
    constants = tuple(_renamed(each, name) if isinstance(each, types.CodeType) else each for each in code.co_consts)
    return code.replace(co_name=name, co_consts=constants)


@functools.lru_cache(maxsize=256)
def _rewritten_code(code: types.CodeType, file: str) -> types.CodeType | None:
    definition = _parse(code)
    if definition is None:
        return None
    definition.decorator_list = []
    if sys.version_info >= (3, 12):
        definition.type_params = []
    _Rewriter(definition)
    itself: list[ast.stmt] = [] if code.co_name in code.co_freevars else [ast.Global([code.co_name])]
    outer = ast.copy_location(
        _definition("_zl", _parameters("_zl", *code.co_freevars), [*itself, definition]), definition
    )
    module = ast.fix_missing_locations(ast.Module([outer], []))
    found = compile(module, file, "exec", code.co_flags & __future__.annotations.compiler_flag, dont_inherit=True)
    for _ in ("outer", "definition"):  # the code of any lambda among the defaults comes earlier
        found = [each for each in found.co_consts if isinstance(each, types.CodeType)][-1]
    return _renamed(found, code.co_name)


def function(definition: F) -> F:
    """Marks a helper of kernels, so that it may hold tile loops and traced conditions. It is inlined."""
    if not isinstance(definition, types.FunctionType):
        raise TypeError(f"a kernel or its helper must be a Python function, but is a {type(definition).__name__}")
    original = definition.__code__
    code = None if "_zl" in original.co_freevars else _rewritten_code(original, original.co_filename)
    if code is None:
        return definition
    cells = dict(zip(original.co_freevars, definition.__closure__ or (), strict=True), _zl=types.CellType(control))
    closure = tuple(cells[name] for name in code.co_freevars)
    rewritten: Any = types.FunctionType(code, definition.__globals__, None, definition.__defaults__, closure)
    rewritten.__kwdefaults__ = definition.__kwdefaults__
    return functools.update_wrapper(rewritten, definition)  # type: ignore[return-value]
