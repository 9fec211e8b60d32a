"""Which variables some statements may read before they bind them, and which they bind on every path."""

import ast
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_SCOPES = (*_FUNCTIONS, ast.ClassDef, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Flow(NamedTuple):
    reads: set[str]
    bound: set[str]


def flow_of(statements: list[ast.stmt], *, loops_run: bool) -> Flow:
    """With `loops_run`, each loop is taken to run at least once, as nearly all do."""
    follower = _Follower(loops_run)
    return Flow(follower.reads, follower.block(statements, set()))


def names_read(node: ast.AST) -> set[str]:
    """The globals that it mentions, also within functions and comprehensions."""
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    names = set[str]().union(*map(names_read, ast.iter_child_nodes(node)))
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        return names | {node.target.id}
    if isinstance(node, _SCOPES) and not isinstance(node, ast.ClassDef):
        shared = {name for inner in ast.walk(node) if isinstance(inner, ast.Global) for name in inner.names}
        first = node.args.defaults if isinstance(node, _FUNCTIONS) else [node.generators[0].iter]
        local = set(names_bound(ast.iter_child_nodes(node))) - shared
        return (names - local).union(*map(names_read, first))
    return names


def names_bound(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """In their own scope."""
    for node in nodes:
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                yield name
            case ast.alias(name=name, asname=alias):
                yield alias or name.partition(".")[0]
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.MatchAs() | ast.MatchStar():
                yield from filter(None, [node.name])
        if not isinstance(node, _SCOPES):
            yield from names_bound(ast.iter_child_nodes(node))


class _Follower:
    def __init__(self, loops_run: bool) -> None:
        self.reads: set[str] = set()
        self._loops_run = loops_run

    def _evaluate(self, bound: set[str], *nodes: ast.AST | None) -> set[str]:
        for node in filter(None, nodes):
            self.reads |= names_read(node) - bound
            bound = bound.union(names_bound([node]))
        return bound

    def block(self, statements: list[ast.stmt], bound: set[str]) -> set[str]:
        for statement in statements:
            bound = self._statement(statement, bound)
        return bound

    def _statement(self, node: ast.stmt, bound: set[str]) -> set[str]:
        match node:
            case ast.If():
                bound = self._evaluate(bound, node.test)
                return self.block(node.body, bound) & self.block(node.orelse, bound)
            case ast.For():
                bound = self._evaluate(bound, node.iter)
                return self._loop(node, bound, self._evaluate(bound, node.target))
            case ast.While():
                bound = self._evaluate(bound, node.test)
                return self._loop(node, bound, bound)
            case ast.With():
                return self.block(node.body, self._evaluate(bound, *node.items))
            case ast.Try() | ast.TryStar():
                ends = [self.block(node.body + node.orelse, bound)]
                for handler in node.handlers:
                    ends.append(self.block(handler.body, self._evaluate(bound, handler.type) | {handler.name or ""}))
                return set.intersection(*ends) | self.block(node.finalbody, bound)
            case ast.Match():
                bound = self._evaluate(bound, node.subject)
                for case in node.cases:
                    self.block(case.body, self._evaluate(bound, case.pattern, case.guard))
                return bound
        return self._evaluate(bound, node)

    def _loop(self, node: ast.For | ast.While, before: set[str], inside: set[str]) -> set[str]:
        surely = None  # What is bound before the first statement that may leave an iteration early.
        for statement in node.body:
            if surely is None and any(isinstance(inner, ast.Break | ast.Continue) for inner in ast.walk(statement)):
                surely = inside
            inside = self._statement(statement, inside)
        after = before if not self._loops_run else inside if surely is None else surely
        self.block(node.orelse, after)
        return after
