"""Telling the user's code from a library's, and digesting it so that only real edits show."""

import bisect
import dis
import functools
import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import xxhash

_LIBRARY_PREFIXES = (
    sysconfig.get_path("stdlib") + os.sep,
    os.path.dirname(__file__) + os.sep,
)


@functools.lru_cache(maxsize=4096)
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


def _constant_text(constant: object, digest: Callable[[CodeType], str]) -> str:
    if isinstance(constant, CodeType):
        return digest(constant)
    if isinstance(constant, frozenset):  # Its order differs from process to process.
        return repr(sorted(_constant_text(item, digest) for item in constant))
    return repr(constant)


@functools.lru_cache(maxsize=4096)
def code_digest(code: CodeType) -> str:
    """Leaves out file names and line numbers, so that running a cell again is not an edit."""
    constants = [_constant_text(constant, code_digest) for constant in code.co_consts]
    parts = (code.co_code, code.co_names, code.co_varnames, code.co_argcount, constants)
    return xxhash.xxh3_64_hexdigest(ascii(parts).encode())


@functools.lru_cache(maxsize=4096)
def logic_digest(code: CodeType) -> str:
    """Also leaves out docstrings, and the traces that layout leaves in bytecode."""
    steps: list[tuple[int, str, Any]] = []
    for each in dis.get_instructions(code):
        if each.opname == "STORE_NAME" and each.argval in ("__doc__", "__firstlineno__"):
            steps.pop()
        elif len(fused := re.findall("(?:LOAD|STORE)_FAST", each.opname)) == 2:  # Python fuses two on one line.
            steps += [(each.offset, *pair) for pair in zip(fused, each.argval, strict=True)]
        elif each.opcode in dis.hasconst:
            steps.append((each.offset, each.opname, _constant_text(code.co_consts[each.arg or 0], logic_digest)))
        elif each.opname not in ("NOP", "EXTENDED_ARG"):
            steps.append((each.offset, each.opname.removesuffix("_BORROW"), each.argval))
    position = functools.partial(bisect.bisect_left, [offset for offset, _, _ in steps])
    body = [(name, position(argument) if dis.opmap[name] in dis.hasjrel else argument) for _, name, argument in steps]
    handlers = [list(map(position, entry[:3])) for entry in vars(dis.Bytecode(code))["exception_entries"]]
    parts = (body, handlers, inspect.getargs(code), code.co_argcount, code.co_posonlyargcount)
    return xxhash.xxh3_64_hexdigest(ascii(parts).encode())
