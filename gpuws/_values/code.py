"""Classes and functions in a skeleton: by name where they have one, and otherwise by value."""

import builtins
import contextlib
import functools
import importlib
import importlib.util
import inspect
import io
import marshal
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from .. import _origins as origins
from .pickling import Reduction, Traversal, Unloadable, by_name, rebuilder

_COMPILED_FUNCTIONS = {"ufunc", "cython_function_or_method", "fused_cython_function", "method_descriptor"}
_FUNCTION_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")


def look_up(module: str, qualname: str) -> Any:
    """What has this name now, or None. Nothing is imported."""
    found: Any = sys.modules.get(module)
    for name in qualname.split(".") if qualname and found is not None else ():
        found = getattr(found, name, None)
    return found.__func__ if type(found) is MethodType and isinstance(found.__self__, type) else found


def current_version(definition: Any) -> Any:
    """The class or function that now has this one's name. None if it has no name by which it can be found."""
    module, qualname = getattr(definition, "__module__", None), definition.__qualname__
    if not isinstance(module, str) or "<" in qualname:
        return None
    found = look_up(module, qualname)
    if found is definition:
        return found
    if origins.is_library_module(module) or getattr(found, "__qualname__", None) != qualname:
        return None
    if isinstance(definition, type):
        return found if isinstance(found, type) else None
    # A wrapper borrows the name of what it wraps, and is no earlier version of that.
    return found if _layers(found) == _layers(definition) else None


def wrapped_by(value: object) -> Any:
    """What a decorator or a just-in-time compiler wraps, or None."""
    wrapped = inspect.getattr_static(value, "__wrapped__", None) if callable(value) else None
    return wrapped if callable(wrapped) else None


def is_function(value: Any) -> bool:
    """Whether this is a function of any kind, or a library's wrapper round one. A bound method is not."""
    kind = type(value)
    if kind is BuiltinFunctionType:
        owner = type(value.__self__)
        return issubclass(owner, ModuleType | type | None) or owner.__name__.startswith(("PyCapsule", "pybind11"))
    if kind is FunctionType or kind.__name__ in _COMPILED_FUNCTIONS:
        return not str(getattr(value, "__name__", "")).endswith("(vectorized)")  # It hides a Python function.
    is_wrapper = kind is not functools.partial and origins.is_library_module(kind.__module__)
    return is_wrapper and wrapped_by(value) is not None


def captured_by(function: FunctionType) -> list[object]:
    """The values of the variables in a function's closure."""
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    return values


def _layers(function: object) -> list[str]:
    layers: list[str] = []
    while function is not None and len(layers) < 100:
        layers.append(function.__code__.co_qualname if type(function) is FunctionType else type(function).__name__)
        function = getattr(function, "__wrapped__", None)
    return layers


def resolve(module: str, qualname: str) -> Any:
    """Find what a skeleton names, importing its module if need be."""
    try:
        importlib.import_module(module)
    except Exception as error:
        needed = f"{module}.{qualname}" if qualname else module
        raise Unloadable(f"It needs {needed}, but {module} cannot be imported ({error}). Install it first.") from None
    found = look_up(module, qualname)
    if found is None and module == "__main__":
        raise Unloadable(f"It needs {qualname}, which is not defined yet. Run the cell that defines it first.")
    if found is None:
        raise Unloadable(
            f"It needs {module}.{qualname}, which is no longer there. Use the version that it was made with."
        )
    return found


def _cloudpickle_reduction(definition: object) -> Reduction:
    """Cloudpickle knows how to take apart a class, and a function that belongs to no module."""
    pickler = importlib.import_module("cloudpickle").Pickler(io.BytesIO())
    reduction: Reduction = pickler.reducer_override(definition)
    return getattr(definition, "__qualname__", "") if reduction is NotImplemented else reduction


def reduce_class(kind: type, traversal: Traversal) -> Reduction:
    if current_version(kind) is not None:
        return by_name(f"{kind.__module__}:{kind.__qualname__}")
    reduction = _cloudpickle_reduction(kind)
    if isinstance(reduction, tuple) and len(reduction) > 2:
        reduction[2][0]["__qualname__"] = kind.__qualname__  # Cloudpickle leaves this out, and digests go by it.
    return reduction


def reduce_function(function: FunctionType, traversal: Traversal) -> Reduction:
    if function is pkgutil.resolve_name:
        return function.__name__
    if current_version(function) is not None:
        return by_name(f"{function.__module__}:{function.__qualname__}")
    home = function.__globals__.get("__name__", "")
    home_globals = getattr(sys.modules.get(home), "__dict__", None)
    if home_globals is None or (home_globals is not function.__globals__ and home != "__main__"):
        return _cloudpickle_reduction(function)
    private = {} if home_globals is function.__globals__ else _private_globals(function, home_globals)
    attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
    arguments = (function.__code__, home, function.__closure__, bool(private))
    return _function, arguments, (attributes, vars(function), private), None, None, _set_function_state


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def _private_globals(function: FunctionType, notebook: dict[str, Any]) -> dict[str, Any]:
    """A declaration's own variables that the function needs, or those of a script that the notebook lacks."""
    scope, names = function.__globals__, list(names_in(function.__code__))
    lacking = {name: scope[name] for name in names if name not in notebook and dict.__contains__(scope, name)}
    return lacking | own_variables(scope, names)


@rebuilder("function")
def _function(code: CodeType, home: str, closure: tuple[CellType, ...] | None, has_private: bool) -> FunctionType:
    scope = vars(resolve(home, ""))
    if has_private:
        scope = Scope(scope)
        scope.update(__name__=home, __builtins__=builtins)
    return FunctionType(code, scope, None, None, closure)


@rebuilder("function state")
def _set_function_state(function: FunctionType, state: tuple[dict[str, Any], ...]) -> None:
    attributes, own, private = state
    for name, value in attributes.items():
        setattr(function, name, value)
    vars(function).update(own)
    function.__globals__.update(private)


def reduce_code(code: CodeType, traversal: Traversal) -> Reduction:
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    # Format 2 does not show which objects are shared, but lacks the constant slices of Python 3.14.
    has_slices = any(type(value) is slice for inner in origins.codes_in(code) for value in inner.co_consts)
    return _code, (
        marshal.dumps(code, marshal.version if has_slices else 2),
        importlib.util.MAGIC_NUMBER,
        python,
        code.co_qualname,
    )


@rebuilder("code")
def _code(marshalled: bytes, magic_number: bytes, python: str, qualname: str) -> Any:
    if magic_number != importlib.util.MAGIC_NUMBER:  # Another version's bytecode would crash the interpreter.
        raise Unloadable(
            f"It holds the function {qualname}, which Python {python} compiled. Load it with that version."
        )
    return marshal.loads(marshalled)


def reduce_cell(cell: CellType, traversal: Traversal) -> Reduction:
    """The contents are set afterwards, since they may lead back to the function."""
    with contextlib.suppress(ValueError):  # The variable has no value yet.
        return _cell, (), (cell.cell_contents,), None, None, _fill_cell
    return _cell, ()


@rebuilder("cell")
def _cell() -> CellType:
    return CellType()


@rebuilder("cell contents")
def _fill_cell(cell: CellType, contents: tuple[object]) -> None:
    (cell.cell_contents,) = contents


class Scope(dict[str, Any]):
    """Holds a declaration's own variables, and finds every other name in the notebook as it is now."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__()
        self.notebook = namespace

    def __missing__(self, name: str) -> Any:
        return self.notebook[name]

    def __contains__(self, name: object) -> bool:
        """cloudpickle sends along only the globals that are `in` a function's, as when a lambda goes to Dask."""
        return self.has_own(name) or name in self.notebook

    def has_own(self, name: object) -> bool:
        return super().__contains__(name)


def notebook_behind(scope: dict[str, Any]) -> dict[str, Any]:
    """The namespace that a `Scope` falls back on. Any other globals stand for themselves."""
    return getattr(scope, "notebook", scope)


def own_variables(scope: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Those of `names` that code in a `Scope` finds there, and would not find the same in the notebook."""
    notebook = notebook_behind(scope)
    present = (name for name in names if dict.__contains__(scope, name))
    return {name: scope[name] for name in present if name not in notebook or scope[name] is not notebook[name]}
