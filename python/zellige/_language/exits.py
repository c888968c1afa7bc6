"""Rewrites `break`, `continue`, `return` and `while` into flags, which a traced condition can set.

    for i in range(n):              stop = False
        if x[i] > 0:                for item in range(n):  # which ends once `stop` holds
            break                       if not stop:
        total += x[i]                       i = item
                                            if x[i] > 0:
                                                stop = True
                                            else:
                                                total += x[i]

rewrite.py then has only `for` and `if` to deal with.
"""

import ast
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
RESULT, HAS_RETURNED = "_zl_result", "_zl_has_returned"

_LOOP_EXITS = (ast.Break, ast.Continue)
_EXITS = (*_LOOP_EXITS, ast.Return)


def _walk(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        yield node
        if not isinstance(node, SCOPES):
            yield from _walk(list(ast.iter_child_nodes(node)))


def _leaves(nodes: Sequence[ast.AST], exits: tuple[type, ...] = _EXITS) -> bool:
    """Whether one of these exits may leave the nodes."""

    def leaves(node: ast.AST) -> bool:
        if isinstance(node, ast.For | ast.While):
            return _leaves(node.orelse, exits) or (ast.Return in exits and _leaves(node.body, (ast.Return,)))
        if isinstance(node, (*SCOPES, ast.expr)):
            return False
        return isinstance(node, exits) or _leaves(list(ast.iter_child_nodes(node)), exits)

    return any(map(leaves, nodes))


def _always_leaves(block: Sequence[ast.stmt]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.While):
        return isinstance(last.test, ast.Constant) and bool(last.test.value) and not _leaves(last.body, (ast.Break,))
    return isinstance(last, _EXITS) or (
        isinstance(last, ast.If) and _always_leaves(last.body) and _always_leaves(last.orelse)
    )


def _is_left_to_python(node: ast.AST) -> bool:
    if isinstance(node, ast.Try | ast.TryStar | ast.Match):
        return _leaves([node])
    return isinstance(node, ast.Yield | ast.YieldFrom) or (isinstance(node, ast.While) and bool(node.orelse))


def _ours(name: str) -> ast.expr:
    return ast.Attribute(ast.Name("_zl", ast.Load()), name, ast.Load())


def _assign(name: str, value: ast.expr | bool, at: ast.AST) -> ast.stmt:
    value = ast.Constant(value) if isinstance(value, bool) else value
    return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), at)


def _unless(flag: str, block: list[ast.stmt], at: ast.AST) -> ast.stmt:
    test = ast.copy_location(ast.UnaryOp(ast.Not(), ast.Name(flag, ast.Load())), at)
    return ast.copy_location(ast.If(test, block, []), at)


@dataclasses.dataclass
class _Flags:
    stop: str  # no further step runs
    skip: str  # nor the rest of this one


class _Lowering:
    def __init__(self) -> None:
        self._loops: list[_Flags] = []
        self._numbers = itertools.count()

    def block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        done: list[ast.stmt] = []
        for place, statement in enumerate(statements):
            if isinstance(statement, _EXITS):
                return done + self._exit(statement)
            leaves, rest = _leaves([statement]), list(statements[place + 1 :])
            if leaves and isinstance(statement, ast.If):
                # What follows belongs to the side that goes on, and so may use the names that only it binds.
                if _always_leaves(statement.body):
                    statement.orelse, rest = statement.orelse + rest, []
                elif _always_leaves(statement.orelse):
                    statement.body, rest = statement.body + rest, []
                statement.test = ast.copy_location(ast.Call(_ours("decided"), [statement.test], []), statement.test)
            done += self._compound(statement)
            if leaves:
                flag = self._loops[-1].skip if self._loops else HAS_RETURNED
                return done + ([_unless(flag, self.block(rest), rest[0])] if rest else [])
        return done

    def _exit(self, node: ast.stmt) -> list[ast.stmt]:
        if isinstance(node, ast.Return):
            flags = [HAS_RETURNED, *(flag for loop in self._loops for flag in (loop.stop, loop.skip))]
            return [_assign(RESULT, node.value or ast.Constant(None), node), *(_assign(x, True, node) for x in flags)]
        loop = self._loops[-1]
        return [_assign(flag, True, node) for flag in (loop.skip, loop.stop)[: 1 + isinstance(node, ast.Break)]]

    def _compound(self, node: ast.stmt) -> list[ast.stmt]:
        if isinstance(node, ast.While):
            step = ast.copy_location(ast.If(node.test, node.body, [ast.copy_location(ast.Break(), node)]), node)
            forever = ast.copy_location(_ours("FOREVER"), node.test)
            node = ast.copy_location(ast.For(ast.Name("_zl_step", ast.Store()), forever, [step], []), node)
        if isinstance(node, ast.For):
            return self._loop(node)
        if not isinstance(node, SCOPES):
            for owner in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
                for field in ("body", "orelse", "finalbody"):
                    if hasattr(owner, field):
                        setattr(owner, field, self.block(getattr(owner, field)))
        return [node]

    def _loop(self, node: ast.For) -> list[ast.stmt]:
        number, may_skip, may_stop = (
            next(self._numbers),
            _leaves(node.body),
            _leaves(node.body, (ast.Break, ast.Return)),
        )
        flags = _Flags(f"_zl_stop{number}", f"_zl_skip{number}")
        self._loops.append(flags)
        node.body = [_assign(flags.skip, False, node)] * may_skip + self.block(node.body)
        self._loops.pop()
        otherwise, node.orelse = self.block(node.orelse), []
        if not may_stop:
            return [node, *otherwise]
        item = f"_zl_item{number}"
        bind = ast.copy_location(ast.Assign([node.target], ast.Name(item, ast.Load())), node.target)
        node.target = ast.copy_location(ast.Name(item, ast.Store()), node.target)
        node.body = [_unless(flags.stop, [bind, *node.body], node.iter)]
        node.stop = flags.stop  # type: ignore[attr-defined]
        return [_assign(flags.stop, False, node), node, *([_unless(flags.stop, otherwise, node)] if otherwise else [])]


def lower(function: ast.FunctionDef) -> None:
    """A `for` that may end early gets the name of its flag as `stop`."""
    nodes, last = list(_walk(function.body)), function.body[-1]
    if not any(
        isinstance(node, (*_EXITS, ast.While)) and (node is not last or not isinstance(last, ast.Return))
        for node in nodes
    ):
        return
    if any(map(_is_left_to_python, nodes)):
        return
    ending = [] if _always_leaves(function.body) else [ast.copy_location(ast.Return(None), last)]
    start = [_assign(RESULT, _ours("UNSET"), function), _assign(HAS_RETURNED, False, function)]
    body = _Lowering().block(function.body + ending)
    function.body = [*start, *body, ast.copy_location(ast.Return(ast.Name(RESULT, ast.Load())), last)]
