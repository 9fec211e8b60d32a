"""Finding, in the syntax alone, what a piece of code reads from outside itself."""

import ast
import contextlib
import dis
import functools
import linecache
import re
import sys
import threading
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Literal, NamedTuple, ParamSpec, TypeVar

from ..._origins import GLOBAL_LOADS, codes_in, loaded_globals
from ..._process import once

# "members" is the layout of each array in a container, and "parameters" that of each parameter of a module.
Extent = Literal["all", "layout", "length", "keys", "members", "parameters"]
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Steps = tuple[str | ast.expr, ...]  # Each is an attribute's name or an index.
P = ParamSpec("P")
T = TypeVar("T")

MEMBER_ATTRIBUTES = {"shape", "dtype", "ndim", "size", "numel", "nbytes", "itemsize", "device", "requires_grad"}

_LAYOUT_FUNCTIONS = {"empty_like", "full_like", "ones_like", "zeros_like", "rand_like", "randn_like"}
_LAYOUT_FUNCTIONS |= {"shape", "ndim", "size"}
_LISTING_METHODS: dict[str, Extent] = {
    "keys": "keys",
    "values": "members",
    "items": "members",
    "parameters": "parameters",
    "named_parameters": "parameters",
}
# They find the caller's variables by the names in a text: pandas, numexpr, and IPython's magics and shell commands.
_EVALUATING_TEXT = {"query", "sql", "eval", "evaluate", "run_line_magic", "run_cell_magic", "system", "getoutput"}
_ROOM_FACTOR = 10
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Read(NamedTuple):
    """A global and the steps taken from it, as in `cfg.sizes[0]`."""

    key: str
    root: str
    steps: Steps
    extent: Extent
    callees: tuple[str, ...] = ()  # The functions that are taken to read less than all.
    is_guess: bool = False  # It is only a word in a text.


class Reads(NamedTuple):
    paths: tuple[Read, ...]
    globals: frozenset[str]
    rebound: frozenset[str]  # Names whose global value, if any, may not be the one that the code sees.
    attributes: frozenset[str]
    imports: frozenset[str]
    texts: tuple[ast.expr, ...]  # Expressions that may spell a file's name.


def _with_room(function: Callable[P, T]) -> Callable[P, T]:
    """A long sum is a deep tree. Python's compiler takes one frame for each level, and a visitor takes several."""

    @functools.wraps(function)
    def roomy(*arguments: P.args, **options: P.kwargs) -> T:
        with contextlib.suppress(RecursionError):
            return function(*arguments, **options)
        with once("recursion limit lock", threading.RLock):
            limit = sys.getrecursionlimit()
            try:
                sys.setrecursionlimit(limit * _ROOM_FACTOR)
                return function(*arguments, **options)
            finally:
                sys.setrecursionlimit(limit)

    return roomy


unparse = _with_room(ast.unparse)


def split_path(node: ast.expr) -> tuple[ast.expr, Steps]:
    steps: list[str | ast.expr] = []
    while isinstance(node, ast.Attribute | ast.Subscript):
        steps.append(node.attr if isinstance(node, ast.Attribute) else node.slice)
        node = node.value
    return node, tuple(reversed(steps))


def called_name(call: ast.Call) -> str | None:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", None)


class _Collector(ast.NodeVisitor):
    def __init__(self, names: frozenset[str]) -> None:
        self.names = names
        self.paths: dict[str, Read] = {}

    def collect(self, node: ast.expr, extent: Extent = "all", *callees: str) -> None:
        root, steps = split_path(node)
        if not isinstance(root, ast.Name):
            self.visit(root)
        elif root.id in self.names:
            manner = callees if extent in ("all", "layout", "length") else (extent, *callees)
            key = ast.unparse(node) + (f" ({', '.join(manner)})" if manner else "")
            self.paths[key] = Read(key, root.id, steps, extent, callees)
        for step in steps:
            if not isinstance(step, str):
                self.visit(step)

    def visit_Name(self, node: ast.Name | ast.Attribute | ast.Subscript) -> None:
        if isinstance(node.ctx, ast.Load):
            self.collect(node)
        elif isinstance(node, ast.Subscript) and ast.unparse(node.value) in ("os.environ", "environ"):
            self.visit(node.slice)  # Setting one variable depends on none of the others.
        else:
            self.generic_visit(node)

    visit_Attribute = visit_Subscript = visit_Name

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.collect(node.target)
        self.visit(node.value)

    def visit_Call(self, node: ast.Call) -> None:
        name, arguments = called_name(node), list(node.args)
        if name in _EVALUATING_TEXT:
            texts = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
            pattern = r"@(\w+)" if name == "query" else r"\w+"  # In a query, the other names are columns.
            for word in re.findall(pattern, " ".join(text for text in texts if isinstance(text, str))):
                self.paths.setdefault(word, Read(word, word, (), "all", is_guess=True))
        if name in ("get", "getenv") and isinstance(node.func, ast.Attribute) and _starts_with_constant(arguments):
            mapping = node.func.value if name == "get" else ast.Attribute(node.func.value, "environ", ast.Load())
            self.collect(ast.Subscript(mapping, arguments.pop(0), ast.Load()))
        else:
            self.visit(node.func)
            if arguments and name == "len":
                self.collect(arguments.pop(0), "length", ast.unparse(node.func))
            elif arguments and name in _LAYOUT_FUNCTIONS:
                self.collect(arguments.pop(0), "layout", ast.unparse(node.func))
        for child in (*arguments, *node.keywords):
            self.visit(child)

    def visit_ListComp(self, node: Comprehension) -> None:
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.comprehension):
                self.visit(child)
                continue
            source, extent, callees = _read_by_loop(child, node)
            self.collect(source, extent, *callees)
            for part in (child.target, *child.ifs):
                self.visit(part)

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp


def _read_by_loop(loop: ast.comprehension, whole: Comprehension) -> tuple[ast.expr, Extent, list[str]]:
    """What a loop such as `for key, a in w.items()` runs over, and how much of that the comprehension reads."""
    source, method, item = loop.iter, "", loop.target
    match loop.iter:
        case ast.Call(ast.Attribute(owner, attribute), [], []):
            source, method = owner, attribute
    if method in ("items", "named_parameters") and isinstance(item, ast.Tuple) and len(item.elts) == 2:
        item = item.elts[1]
    callees = _layout_callees(item.id, whole) if isinstance(item, ast.Name) else None
    if method == "keys" or (not method and callees is None):
        return source, "keys", []
    if callees is None or (method and method not in _LISTING_METHODS):
        return loop.iter, "all", []
    return source, _LISTING_METHODS.get(method, "members"), callees


def _layout_callees(name: str, tree: ast.AST) -> list[str] | None:
    """The functions that ask a variable for its layout. None if it is used in any other way."""
    callees, uses = [], 0
    for node in ast.walk(tree):
        match node:
            case ast.Name(found, ast.Load()) if found == name:
                uses += 1
            case ast.Attribute(ast.Name(found), attribute) if found == name and attribute in MEMBER_ATTRIBUTES:
                uses -= 1
            case ast.Call(function, [ast.Name(found), *_]) if found == name:
                if called_name(node) in ("len", *_LAYOUT_FUNCTIONS):
                    callees.append(ast.unparse(function))
    return sorted(set(callees)) if uses == len(callees) else None


def _starts_with_constant(arguments: list[ast.expr]) -> bool:
    return bool(arguments) and isinstance(arguments[0], ast.Constant) and isinstance(arguments[0].value, str)


def _bound_by(nodes: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(name := getattr(node, "name", None), str):  # def, class, except and match.
            names.add(name)
    return names


def _imported_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        return [node.module] if node.module and not node.level else []
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def _may_spell_a_path(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str)
    if isinstance(node, ast.BinOp):
        return isinstance(node.op, ast.Add | ast.Div | ast.Mod)
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Call) and called_name(node) in ("join", "Path"))


@_with_room
def analyse(trees: list[ast.AST], names: frozenset[str]) -> Reads:
    """Find how `trees` use the global `names`."""
    collector = _Collector(names)
    for tree in trees:
        collector.visit(tree)
    nodes = [node for tree in trees for node in ast.walk(tree)]
    return Reads(
        tuple(collector.paths.values()),
        names,
        frozenset(_bound_by(nodes)),
        frozenset(node.attr for node in nodes if isinstance(node, ast.Attribute)),
        frozenset(name for node in nodes for name in _imported_by(node)),
        tuple(node for node in nodes if isinstance(node, ast.expr) and _may_spell_a_path(node)),
    )


@functools.lru_cache(maxsize=4096)
def of_function(code: CodeType, filename: str | None) -> Reads:
    """The bytecode says which names are global. The source, if `filename` has it, says how much of each is read."""
    codes, names = list(codes_in(code)), loaded_globals(code)
    bodies = _bodies_in("".join(linecache.getlines(filename))) if filename else {}
    found = analyse(bodies.get((code.co_name, code.co_firstlineno), []), names)
    seen = found.rebound.union(read.root for read in found.paths)
    constants = (value for inner in codes for value in inner.co_consts if isinstance(value, str))
    steps = [each for inner in codes for each in dis.get_instructions(inner) if each.opname != "EXTENDED_ARG"]
    return found._replace(
        paths=found.paths + tuple(read for read in _attribute_paths(steps) if read.root not in seen),
        rebound=found.rebound.union(*(c.co_varnames + c.co_cellvars + c.co_freevars for c in codes)),
        attributes=frozenset(name for inner in codes for name in inner.co_names),
        imports=frozenset(step.argval for step in steps if step.opname == "IMPORT_NAME" and step.argval),
        texts=found.texts or tuple(map(ast.Constant, constants)),
    )


def _attribute_paths(steps: list[dis.Instruction]) -> list[Read]:
    """Each global that the bytecode loads, with the attributes and the one text key that it goes straight on to take.

    Without the key, a module that reads one environment variable would depend on them all.
    """
    reads: dict[str, Read] = {}
    for start in (number for number, step in enumerate(steps) if step.opname in GLOBAL_LOADS):
        rest = (steps[number] for number in range(start + 1, len(steps)) if steps[number].opname != "PUSH_NULL")
        root, attributes = steps[start].argval, list[str]()
        while (step := next(rest)).opname in ("LOAD_ATTR", "LOAD_METHOD"):
            attributes.append(step.argval)
        is_text = step.opname == "LOAD_CONST" and isinstance(step.argval, str)
        first, second = next(rest, step), next(rest, step)
        if is_text and first.opname == "STORE_SUBSCR" and [root, *attributes][-1] == "environ":
            continue
        mapping = _mapping_in(attributes, first, second) if is_text else None
        key = ".".join([root, *attributes]) if mapping is None else f"{'.'.join([root, *mapping])}[{step.argval!r}]"
        path: list[str | ast.expr] = [*attributes] if mapping is None else [*mapping, ast.Constant(step.argval)]
        reads[key] = Read(key, root, tuple(path), "all")
    return list(reads.values())


def _mapping_in(attributes: list[str], first: dis.Instruction, second: dis.Instruction) -> list[str] | None:
    """The attributes that lead to a mapping, if these two instructions look the text before them up in it."""
    if first.opname == "BINARY_SUBSCR" or (first.opname, first.argrepr) == ("BINARY_OP", "[]"):
        return attributes
    call, count = (second, 2) if first.opname in ("LOAD_CONST", "LOAD_SMALL_INT") else (first, 1)
    if attributes[-1:] in (["get"], ["getenv"]) and call.opname in ("PRECALL", "CALL") and call.arg == count:
        return attributes[:-1] + ["environ"] * (attributes[-1] == "getenv")
    return None


@functools.lru_cache(maxsize=32)
def _bodies_in(source: str) -> dict[tuple[str, int], list[ast.AST]]:
    """Of the functions in a cell, by name and first line. Lambdas may share both."""
    bodies: dict[tuple[str, int], list[ast.AST]] = {}
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, _FUNCTIONS):
                first_line = min(n.lineno for n in (node, *getattr(node, "decorator_list", ())))
                own = node.body if isinstance(node.body, list) else [node.body]
                bodies.setdefault((getattr(node, "name", "<lambda>"), first_line), []).extend(own)
    return bodies


def of_statements(tree: ast.Module, code: CodeType) -> Reads:
    return analyse([tree], loaded_globals(code) & _read_before_assignment(tree.body))


@_with_room
def _read_before_assignment(body: list[ast.stmt]) -> set[str]:
    """The names that a cell body may take from outside. A loop is taken to run at least once."""
    early: set[str] = set()
    in_functions: set[str] = set()

    def visit(node: ast.AST, assigned: set[str]) -> None:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            early.update({node.id} - assigned)
        elif isinstance(node, _FUNCTIONS):  # Runs later, when the body's own names exist.
            in_functions.update(n.id for n in ast.walk(node) if isinstance(n, ast.Name))
            assigned |= _bound_by([node])
        elif isinstance(node, ast.If):
            visit(node.test, assigned)
            assigned |= run(node.body, set(assigned)) & run(node.orelse, set(assigned))
        elif isinstance(node, Comprehension):
            run([*node.generators, *ast.iter_child_nodes(node)], set(assigned))
        else:
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                early.update({node.target.id} - assigned)
            # The value of an assignment, and what a loop runs over, come before their targets.
            first = getattr(node, "iter", None) or getattr(node, "value", None)
            run([first] if isinstance(first, ast.AST) else [], assigned)
            assigned |= _bound_by([node])
            run([child for child in ast.iter_child_nodes(node) if child is not first], assigned)

    def run(nodes: Iterable[ast.AST], assigned: set[str]) -> set[str]:
        for node in nodes:
            visit(node, assigned)
        return assigned

    assigned_by_the_end = run(body, set())
    return early | (in_functions - assigned_by_the_end)
