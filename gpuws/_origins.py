"""Telling the user's code from a library's, and digesting it so that only real edits show."""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import xxhash

_LIBRARY_PREFIXES = (
    sysconfig.get_path("stdlib") + os.sep,
    os.path.dirname(__file__) + os.sep,
)


def is_library_file(filename: str) -> bool:
    installed = f"site-packages{os.sep}" in filename or f"dist-packages{os.sep}" in filename
    return installed or filename.startswith((*_LIBRARY_PREFIXES, "<frozen", "<__array_function__"))


def is_library_module(name: object) -> bool:
    if name == "__main__" or not isinstance(name, str):
        return False
    if name in sys.builtin_module_names:
        return True
    # Extension types name modules that were never imported, so the package answers for them.
    module = sys.modules.get(name) or sys.modules.get(name.partition(".")[0])
    filename = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(filename, str) and is_library_file(filename)


def library_class(module: str, name: str) -> Any:
    """For `issubclass`, without importing the library. Until the user has, it is `()`, which nothing matches."""
    return getattr(sys.modules.get(module), name, ())


def packages_of(value: object) -> set[str]:
    """The top-level packages that a module, a function, a class or an instance comes from."""
    if isinstance(value, ModuleType):
        names = [value.__name__]
    elif isinstance(value, FunctionType | BuiltinFunctionType):
        names = [value.__module__]
    else:
        names = [base.__module__ for base in (value if isinstance(value, type) else type(value)).__mro__]
    return {name.partition(".")[0] for name in names if is_library_module(name)}


def users_modules(names: Iterable[str]) -> list[tuple[str, ModuleType]]:
    return [(name, sys.modules[name]) for name in sorted(names) if name in sys.modules and not is_library_module(name)]


def _constant_text(constant: object) -> str:
    if isinstance(constant, CodeType):
        return code_digest(constant)
    if isinstance(constant, frozenset):  # Its order differs from process to process.
        return repr(sorted(map(_constant_text, constant)))
    return repr(constant)


@functools.lru_cache(maxsize=4096)
def code_digest(code: CodeType) -> str:
    """Leaves out file names and line numbers, so that running a cell again is not an edit."""
    constants = [_constant_text(constant) for constant in code.co_consts]
    parts = (code.co_code, code.co_names, code.co_varnames, code.co_argcount, constants)
    return xxhash.xxh3_64_hexdigest(ascii(parts).encode())
