"""A resume cell's syntax, and its rewriting so that it reports where it is and can be entered in the middle.

Statements are numbered in the order of the text. The rewritten code calls an `Execution`, which it finds under the name
`HANDLE`. To enter at a loop, each block on the way there becomes

    if HANDLE.seeking: <the statement that holds the loop, entered in the same way>
    else: <the block up to and with that statement>
    <the rest of the block>

so `break`, `continue`, `else` and `finally` keep their meaning, and every statement keeps its line number.
"""

import ast
import copy
import difflib
import inspect
import itertools
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple, TypeVar

from .._errors import Error
from .flow import flow_of, names_bound, names_read

HANDLE = "__gpuws_run__"

_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LOOPS = (ast.For, ast.While)
_OVERWRITING_MODE = re.compile(r"[wx][bt]?\+?[bt]?")

Node = TypeVar("Node", bound=ast.AST)


class _Place(NamedTuple):
    parent: ast.stmt | None
    block: list[ast.stmt]


def _blocks(node: ast.stmt) -> list[list[ast.stmt]]:
    if isinstance(node, _DEFINITIONS):
        return []
    clauses = [*getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    blocks = [getattr(node, "body", []), *(clause.body for clause in clauses)]
    return [*blocks, getattr(node, "orelse", []), getattr(node, "finalbody", [])]


def _is_future(node: ast.stmt) -> bool:
    """Nothing may come before such an import."""
    return isinstance(node, ast.ImportFrom) and node.module == "__future__"


def _changed(node: Node, **fields: object) -> Node:
    node = copy.copy(node)
    vars(node).update(fields)
    return node


def _code(text: str, at: ast.AST, *parts: ast.expr) -> Any:
    """One statement, placed where `at` is. In `text`, `run` is the handle and `_0`, `_1` are the parts."""

    class Filler(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return _changed(node, id=HANDLE) if node.id == "run" else parts[int(node.id[1:])]

    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, at)
    return Filler().visit(statement)


class Cell:
    """`source` is plain Python, and is what tracebacks show under `filename`."""

    def __init__(self, source: str, filename: str = "<resume cell>") -> None:
        self.source, self._filename = source, filename
        self._tree = ast.parse(source, filename)
        # Some syntax errors show only now.
        code = compile(self._tree, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        if code.co_flags & inspect.CO_COROUTINE:
            raise Error(
                "A resume cell cannot await, as no cell magic can. Run the coroutine on another thread, as by "
                "ThreadPoolExecutor().submit(asyncio.run, coroutine).result()."
            )
        self.statements: list[ast.stmt] = []
        self._places: dict[ast.stmt, _Place] = {}
        self._number_block(self._tree.body, None)
        self._numbers = {node: number for number, node in enumerate(self.statements)}
        all_loops = [number for number, node in enumerate(self.statements) if isinstance(node, _LOOPS)]
        self.loops = [number for number in all_loops if self._is_open(self.statements[number])]
        self._headers = {header for loop in self.loops for header in self.headers_of(loop)}
        self.body = self._tree.body
        self.binds = set(names_bound(self._tree.body))
        self.deletes = {n.id for n in ast.walk(self._tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Del)}
        every_header = set(filter(self.is_with, range(len(self.statements)))).union(*map(self.headers_of, all_loops))
        # They serve one statement.
        self.temporaries = {name for number in every_header for name in self.bound_again_by(number)}
        # What these held before the cell cannot matter. For the second set, that is so unless a loop is empty.
        self.surely_own, self.own = (self._own(loops_run) for loops_run in (False, True))
        self.reads, self.may_read = (flow_of(self.body, loops_run=loops_run).reads for loops_run in (True, False))
        self._watched: set[str] = set()

    def _number_block(self, block: list[ast.stmt], parent: ast.stmt | None) -> None:
        for node in block:
            self.statements.append(node)
            self._places[node] = _Place(parent, block)
            for inner in _blocks(node):
                self._number_block(inner, node)

    def _own(self, loops_run: bool) -> set[str]:
        flow = flow_of(self._tree.body, loops_run=loops_run)
        return flow.bound - flow.reads

    def is_with(self, number: int) -> bool:
        return isinstance(self.statements[number], ast.With)

    def is_assignment(self, number: int) -> bool:
        return isinstance(self.statements[number], ast.Assign)

    def is_import(self, number: int) -> bool:
        return isinstance(self.statements[number], ast.Import | ast.ImportFrom)

    def _way_to(self, node: ast.stmt | None) -> list[ast.stmt]:
        """The statements that hold it, from the outermost, and then itself."""
        return [] if node is None else [*self._way_to(self._places[node].parent), node]

    def _is_open(self, node: ast.stmt) -> bool:
        """An exception that is being handled cannot be saved, so `except` and `finally` cannot be entered."""
        return all(
            not isinstance(parent, ast.Try | ast.TryStar) or block is parent.body or block is parent.orelse
            for parent, block in map(self._places.__getitem__, self._way_to(node))
        )

    def _enclosing(self, loop: int) -> Iterator[ast.stmt]:
        """The loops and `with` statements in whose body a loop lies, and then the loop."""
        way = self._way_to(self.statements[loop])
        for outer, inner in itertools.pairwise(way):
            if isinstance(outer, (*_LOOPS, ast.With)) and self._places[inner].block is outer.body:
                yield outer
        yield way[-1]

    def loops_round(self, loop: int) -> list[int]:
        return [self._numbers[node] for node in self._enclosing(loop) if isinstance(node, _LOOPS)]

    def headers_of(self, loop: int) -> list[int]:
        """The statements that are evaluated again, as they first were, on the way into a loop."""
        headers: list[ast.stmt] = []
        for node in self._enclosing(loop):
            headers += self._feeders(node, node.iter) if isinstance(node, ast.For) else []
            headers += [] if isinstance(node, ast.While) else [node]
        return sorted({self._numbers[node] for node in headers})

    def _feeders(self, user: ast.stmt, expression: ast.expr) -> list[ast.stmt]:
        """Assignments such as `bar = tqdm(loader)` before `for batch in bar`, if nothing else can advance the value."""
        block, found = self._places[user].block, []
        for node in block[: block.index(user)]:
            match node:
                case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call() | ast.GeneratorExp()):
                    uses = sum(self._bare_uses(each, name) for each in block[block.index(node) + 1 : block.index(user)])
                    is_last = name not in names_bound(block[block.index(node) + 1 : block.index(user)])
                    if is_last and not uses and self._bare_uses(user, name) == self._bare_uses(expression, name) == 1:
                        found += [*self._feeders(node, node.value), node]
        return found

    @staticmethod
    def _bare_uses(tree: ast.AST, name: str) -> int:
        """Leaves out `name.attribute` and `len(name)`."""
        count = 0
        for node in ast.walk(tree):
            match node:
                case ast.Name(id=found, ctx=ast.Load()):
                    count += found == name
                case ast.Attribute(value=ast.Name(id=found)) | ast.Call(ast.Name(id="len"), [ast.Name(id=found)]):
                    count -= found == name
        return count

    def header(self, number: int) -> list[ast.expr]:
        """What a statement evaluates by itself, without its blocks."""
        match node := self.statements[number]:
            case ast.For():
                return [node.iter]
            case ast.With():
                return [item.context_expr for item in node.items]
            case ast.Assign():
                return [node.value]
        return []

    def header_text(self, number: int) -> str:
        """With the assignments that feed a loop, since it is not seen what a progress bar or a generator holds."""
        node = self.statements[number]
        feeders = self._feeders(node, node.iter) if isinstance(node, ast.For) else []
        parts = (part for each in [*feeders, node] for part in self.header(self._numbers[each]))
        return "\n".join(f"({ast.unparse(part)})" for part in parts)

    def bound_by(self, number: int) -> set[str]:
        """Without its blocks."""
        node = self.statements[number]
        if isinstance(node, ast.With | ast.For):
            return set(names_bound(node.items if isinstance(node, ast.With) else [node.target]))
        return set() if any(_blocks(node)) else set(names_bound([node]))

    def bound_again_by(self, number: int) -> set[str]:
        """By evaluating its header once more. For a loop that is only what `:=` binds, such as a progress bar."""
        is_loop = isinstance(self.statements[number], ast.For)
        return set(names_bound(self.header(number))) if is_loop else self.bound_by(number)

    def read_when_defined(self, number: int) -> set[str]:
        """By decorators, defaults and class bodies, but not by the bodies of functions."""

        def read(node: ast.stmt) -> set[str]:
            if isinstance(node, ast.ClassDef):
                return names_read(_changed(node, body=[])).union(*map(read, node.body))
            return names_read(_changed(node, body=[]) if isinstance(node, _DEFINITIONS) else node)

        return read(self.statements[number])

    def assignment_of(self, name: str) -> int | None:
        """The cell's one statement that binds the name, if that is a plain assignment."""
        found = [number for number in range(len(self.statements)) if name in self.bound_by(number)]
        is_plain = len(found) == 1 and self.is_assignment(found[0])
        return found[0] if is_plain and self.bound_by(found[0]) == {name} else None

    def needed_after(self, loop: int) -> set[str]:
        """The variables that may be read, before they are bound again, from the start of an iteration on."""
        ahead: list[ast.stmt] = []
        clauses: list[ast.stmt] = []  # An exception may lead to these at any point.
        round_again = list(self._enclosing(loop))
        for node in reversed(self._way_to(self.statements[loop])):
            block = self._places[node].block
            if isinstance(node, _LOOPS) and node in round_again:
                ahead.append(_changed(node, iter=ast.Tuple([], ast.Load())) if isinstance(node, ast.For) else node)
            clauses += [_changed(node, body=[])] if isinstance(node, ast.Try | ast.TryStar) else []
            ahead += block[block.index(node) + 1 :]
        return set[str]().union(*(flow_of(each, loops_run=False).reads for each in (ahead, clauses)))

    def plain_text(self) -> str:
        """Without comments and layout, and fit to follow other statements."""
        return "\n".join(ast.unparse(node) for node in self.body if not _is_future(node))

    def words_in_magics(self) -> set[str]:
        """IPython has turned `%time step(model)` into a call with text, which hides the variables."""
        words: set[str] = set()
        for node in ast.walk(self._tree):
            match node:
                case ast.Call(ast.Attribute(attr="run_line_magic" | "run_cell_magic"), [_, *texts]):
                    words.update(re.findall(r"(?<![\w.])[^\W\d]\w*", " ".join(map(ast.unparse, texts))))
        return words

    def refuse_overwriting(self) -> None:
        """Asked before the cell runs, so that the file is still whole."""
        for number in sorted(self._headers):
            calls = (call for part in self.header(number) for call in ast.walk(part) if isinstance(call, ast.Call))
            for call in calls if self.is_with(number) else ():
                modes = [*call.args[:2], *(keyword.value for keyword in call.keywords if keyword.arg == "mode")]
                is_opening = ast.unparse(call.func).endswith(("open", "File", "Store", "Dataset"))
                texts = (str(mode.value) for mode in modes if isinstance(mode, ast.Constant))
                if is_opening and any(map(_OVERWRITING_MODE.fullmatch, texts)):
                    raise overwriting_refusal(f"{ast.unparse(call):.100}, on line {call.lineno},")

    def counterparts(self, earlier: "Cell") -> dict[int, int]:
        """The numbers here of the statements of an earlier text, as far as they can be told."""
        old, new = ([ast.unparse(node).partition("\n")[0] for node in cell.statements] for cell in (earlier, self))
        pairs: dict[int, int] = {}
        for _, start, stop, new_start, new_stop in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
            left = list(range(new_start, new_stop))
            for number in range(start, stop):  # An edited statement is taken for the next one of its kind.
                kind = type(earlier.statements[number])
                if alike := [each for each in left if type(self.statements[each]) is kind]:
                    pairs[number] = alike[0]
                    left = left[left.index(alike[0]) + 1 :]
        return pairs

    def definitions_before(self, loop: int | None) -> list[int]:
        """Those that are sure to have run when the loop is reached, or else the cell's end."""
        way = [] if loop is None else self._way_to(self.statements[loop])
        blocks = [self._places[node].block for node in way] or [self._tree.body]
        numbers = (self._numbers[node] for block in blocks for node in block if isinstance(node, _DEFINITIONS))
        return [number for number in numbers if loop is None or number < loop]

    def compiled_alone(self, number: int) -> CodeType:
        """A statement, or of a `for` statement the expression that gives its iterable."""
        node = self.statements[number]
        if isinstance(node, ast.For):
            return compile(ast.Expression(node.iter), self._filename, "eval", dont_inherit=True)
        return compile(ast.Module([node], []), self._filename, "exec", dont_inherit=True)

    def compiled(self, loop: int | None, watched: set[str]) -> CodeType:
        """The whole cell, to be entered at a loop or else from its start. It reports binding the `watched` names."""
        body, self._watched = self._tree.body, watched
        block = self._plain(body) if loop is None else self._entered(body, self._way_to(self.statements[loop]))
        if block and isinstance(last := body[-1], ast.Expr):
            block[-1] = _code("run.result = _0", last, last.value)
        module = ast.fix_missing_locations(ast.Module(block, []))
        return compile(module, self._filename, "exec", dont_inherit=True)

    def _plain(self, block: list[ast.stmt]) -> list[ast.stmt]:
        return [each for node in block for each in self._reporting(node)]

    def _reporting(self, node: ast.stmt) -> list[ast.stmt]:
        number, new = self._numbers[node], copy.copy(node)
        if isinstance(node, _DEFINITIONS):
            return [node] if _is_future(node) else [node, _code(f"run.defined({number})", node)]
        if isinstance(node, ast.Global):  # It means nothing here, and may not follow a use of the name.
            return [_code("pass", node)]
        for field in vars(node).keys() & {"body", "orelse", "finalbody"}:
            setattr(new, field, self._plain(getattr(node, field)))
        for field in vars(node).keys() & {"handlers", "cases"}:
            setattr(new, field, [_changed(each, body=self._plain(each.body)) for each in getattr(node, field)])
        after = self._noting(number)
        if isinstance(new, ast.For | ast.With):
            new.body, after = [*after, *new.body], []
        if isinstance(new, ast.While) and number in self.loops:
            new.body.insert(0, self._boundary(number))
        elif isinstance(new, ast.For) and number in self._headers:
            new.iter = _code(f"run.loop(run.before({number}), _0)", new.iter, new.iter).value
        elif isinstance(new, ast.Assign) and number in self._headers:
            new.value = _code(f"run.assigned(run.before({number}), _0)", new.value, new.value).value
        elif number in self._headers:
            return [_code(f"run.before({number})", self.header(number)[0]), new]
        return [new, *after]

    def _noting(self, number: int) -> list[ast.stmt]:
        node = self.statements[number]
        names = set() if isinstance(node, ast.Expr) else self.bound_by(number) & self._watched
        return [_code(f"run.bound[{name!r}] = True", node) for name in sorted(names)]

    def _boundary(self, number: int) -> Any:
        node = self.statements[number]
        assert isinstance(node, ast.While)
        return _code(f"if run.clock() >= run.dues[{number}]: run.boundary({number})", node.test)

    def _entered(self, block: list[ast.stmt], way: list[ast.stmt]) -> list[ast.stmt]:
        node, after = way[0], block.index(way[0]) + 1
        futures = list(filter(_is_future, block))
        passed = self._plain([each for each in block[:after] if each not in futures])
        choice = _changed(_code("if run.seeking: pass", node), body=self._entering(node, way[1:]), orelse=passed)
        return [*futures, choice, *self._plain(block[after:])]

    def _entering(self, node: ast.stmt, way: list[ast.stmt]) -> list[ast.stmt]:
        number, new = self._numbers[node], self._reporting(node)[-1]
        block = self._places[way[0]].block if way else []
        inner = self._entered(block, way) if way else []
        if way and block is not getattr(node, "body", None):
            is_try = isinstance(node, ast.Try | ast.TryStar)
            return [_changed(new, body=[_code("pass", node)], orelse=inner)] if is_try else inner
        if isinstance(node, ast.For):
            new = _changed(new, iter=_code(f"run.resumed_loop({number})", node.iter).value)
            if not way:
                return [new]
            # The iteration that was under way has its item already.
            binding = _code("if not run.seeking: _0 = run.item", node.target, node.target)
            return [_changed(new, target=_code("run.item = 0", node.target).targets[0], body=[binding, *inner])]
        if isinstance(node, ast.While):
            new = _changed(new, test=_code("run.seeking or _0", node.test, node.test).value)
            return [_changed(new, body=[self._boundary(number), *inner]) if way else new]
        if isinstance(node, ast.With):
            return [_code(f"run.rewind({number})", node.items[0].context_expr), _changed(new, body=inner)]
        return inner if isinstance(node, ast.If) else [_changed(new, body=inner)]


def overwriting_refusal(subject: str) -> Error:
    return Error(
        f"{subject} is open for overwriting round a loop, so resuming would lose what was written. Open the file for "
        'appending, with "a", or collect the results in a variable and write them in another cell.'
    )
