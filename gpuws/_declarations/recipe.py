"""A declaration written as source text: parsed once, then surveyed and evaluated in a namespace."""

import ast
import functools
import gc
import itertools
import linecache
import weakref
from collections import ChainMap
from types import CodeType
from typing import Any, NamedTuple

import xxhash

from .._entries.entry import Source
from .._errors import Error
from .._origins import is_inserted_name, loaded_globals
from .._values import conversion
from .._values.code import Scope
from .declaration import DISCARDED, Declaration
from .inputs import syntax
from .inputs.syntax import Reads


class Recipe(NamedTuple):
    names: tuple[str, ...]
    text: str  # Without the spacing, quoting and comments that make no difference.
    code: CodeType
    reads: Reads
    is_body: bool
    unpacks: bool

    def declaration(self, namespace: dict[str, Any], defaults: dict[str, Any]) -> Declaration:
        """`defaults` are names that are in scope unless the user has bound them."""
        return Declaration(
            self.names,
            self.text,
            "__main__",
            lambda survey: survey.add_code(self.names, self.reads, ChainMap(namespace, defaults)),
            lambda: self.evaluate(namespace, defaults),
            namespace=namespace,
            source=Source(self.names, self.is_body),
        )

    def evaluate(self, namespace: dict[str, Any], defaults: dict[str, Any]) -> list[object]:
        """Return one value for each name. Nothing is assigned in `namespace`."""
        scope = Scope(namespace)
        scope.update(namespace)  # Class bodies and compilers read globals in ways that pass `__missing__` by.
        defaults = {name: value for name, value in defaults.items() if name not in namespace}
        scope.update(defaults)
        for name in set(self.names) - self.reads.globals if self.is_body else ():
            scope.pop(name, None)
        last_given = next(reversed(scope), None)
        try:
            results = self._results(scope)
        except BaseException:
            # The traceback keeps this scope for %debug, which needs only what the code mentions.
            mentioned = self.reads.globals | self.reads.rebound
            for name in [name for name in scope if name not in mentioned and not name.startswith("__")]:
                del scope[name]
            raise
        # A function made here may be called later. It keeps what it needs of the declaration's own variables.
        needed = _used_by_functions(self.code) - set(self.names)
        own = {name: scope[name] for name in needed & scope.keys() if scope[name] is not namespace.get(name, scope)}
        specials = {name: scope[name] for name in ("__name__", "__builtins__") if name in scope}
        # torch.compile adds such names to a function's globals, and needs them for as long as the function lasts.
        added = itertools.takewhile(lambda name: name != last_given, reversed(scope))
        specials |= {name: scope[name] for name in added if name not in namespace and is_inserted_name(name)}
        scope.clear()
        scope.update(own | specials)
        survivor, may_be_cyclic = weakref.ref(scope), any(map(callable, own.values()))
        del scope, own
        if may_be_cyclic and survivor() is not None:  # Functions that call each other must not keep temporaries.
            gc.collect()
        return results

    def _results(self, scope: Scope) -> list[object]:
        value = eval(self.code, scope)
        if not self.is_body:
            return conversion.unpack(value, self.names) if self.unpacks else [value]
        for name in self.names:
            if not scope.has_own(name):
                raise Error(f"The cell did not assign {name}. Assign it, or take it off the %%gpu build line.")
        return [scope[name] for name in self.names]


@functools.lru_cache(maxsize=1024)
def _used_by_functions(code: CodeType) -> frozenset[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return frozenset().union(*map(loaded_globals, inner))


def _register(source: str) -> str:
    """Give tracebacks and %debug the declaration's text."""
    filename = f"<gpu {xxhash.xxh3_64_hexdigest(source.encode(errors='replace'))[:8]}>"
    linecache.cache[filename] = (len(source), None, f"{source}\n".splitlines(keepends=True), filename)
    return filename


def _syntax_error(error: SyntaxError, source: str, remedy: str) -> Error:
    lines = source.splitlines() or [""]
    line = lines[min(error.lineno or 1, len(lines)) - 1]
    if "await" in error.msg:
        remedy = "Await in plain Python first, and declare from the result."
    caret = " " * (min(error.offset or 1, len(line) + 1) - 1) + "^"
    return Error(f"Syntax error: {error.msg}. {remedy}\n    {line}\n    {caret}")


def _target_names(statement: ast.stmt) -> tuple[tuple[str, ...], bool]:
    if isinstance(statement, ast.AugAssign):
        raise Error(f"%gpu declares a whole new array. To change one, use plain Python: {ast.unparse(statement)}")
    if isinstance(statement, ast.Assign) and len(statement.targets) > 1:
        raise Error("Two names cannot share one declared array. Declare one, and assign the other in plain Python.")
    if isinstance(statement, ast.Assign):
        target = statement.targets[0]
    elif isinstance(statement, ast.AnnAssign) and statement.value is not None:
        target = statement.target
    else:
        raise Error("A declaration is one assignment: %gpu NAME = EXPRESSION")
    targets = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
    if any(isinstance(t, ast.Attribute | ast.Subscript) for t in targets):
        raise Error(f"%gpu binds plain names. To set an item or attribute, use plain Python: {ast.unparse(statement)}")
    if not targets or not all(isinstance(t, ast.Name) for t in targets):
        raise Error("%gpu unpacks into a flat list of names, such as: %gpu q, r = xp.linalg.qr(a)")
    return tuple(t.id for t in targets if isinstance(t, ast.Name)), targets[0] is not target


def _require_distinct(names: tuple[str, ...]) -> None:
    wanted = [name for name in names if name != DISCARDED]
    if not wanted:
        raise Error("A declaration needs a name other than _, which discards a value.")
    if len(set(wanted)) < len(wanted):
        raise Error(f"A name appears twice in {', '.join(names)}. Give each array its own.")


@functools.lru_cache(maxsize=1024)
def from_assignment(source: str) -> Recipe:
    try:
        statements = ast.parse(source).body
        if len(statements) != 1:
            raise Error("A declaration is one assignment. For several steps, use a cell that starts with %%gpu build.")
        names, unpacks = _target_names(statements[0])
        assert isinstance(statements[0], ast.Assign | ast.AnnAssign) and statements[0].value is not None
        tree = ast.Expression(statements[0].value)
        code = compile(tree, _register(source), "eval", dont_inherit=True)
    except SyntaxError as error:
        raise _syntax_error(error, source, "Write %gpu NAME = EXPRESSION.") from None
    _require_distinct(names)
    text = f"{', '.join(names)}{',' if unpacks and len(names) == 1 else ''} = {syntax.unparse(tree)}"
    return Recipe(names, text, code, syntax.analyse([tree], loaded_globals(code)), False, unpacks)


@functools.lru_cache(maxsize=256)
def from_body(names: tuple[str, ...], source: str) -> Recipe:
    _require_distinct(names)
    try:
        tree = ast.parse(source)
        code = compile(tree, _register(source), "exec", dont_inherit=True)
    except SyntaxError as error:
        raise _syntax_error(error, source, f"Mend line {error.lineno} of the cell's body.") from None
    return Recipe(names, syntax.unparse(tree), code, syntax.of_statements(tree, code), True, False)


def from_source(source: Source, text: str) -> Recipe:
    return from_body(source.names, text) if source.is_body else from_assignment(text)


def is_same_text(one: str, other: str) -> bool:
    """Docstrings in a cell's body make no difference."""
    return one == other or ("\n" in one + other and without_docstrings(one) == without_docstrings(other))


def without_docstrings(text: str) -> str:
    try:
        tree = ast.parse(text)
    except SyntaxError:  # It is a line that loads a file.
        return text
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return syntax.unparse(tree)
