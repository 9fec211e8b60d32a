"""Telling the user's code from a library's, and digesting it so that only real edits show."""

import bisect
import contextlib
import dis
import functools
import glob
import inspect
import itertools
import os
import pathlib
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import xxhash

_LIBRARY_PREFIXES = (
    sysconfig.get_path("stdlib") + os.sep,
    os.path.dirname(__file__) + os.sep,
    "<frozen",
    "<__array_function__",
)
GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LARGEST_FOLLOWED_PACKAGE = 500_000  # Bytes of source.
_INSERTED_NAME = re.compile(r"__.*|_.*\d{8}_c.*")


def is_inserted_name(name: str) -> bool:
    """Whether it is like those that Python and torch.compile add to the globals of the code that they run."""
    return _INSERTED_NAME.fullmatch(name) is not None


def _is_in_site_packages(path: str) -> bool:
    return f"site-packages{os.sep}" in path or f"dist-packages{os.sep}" in path


def installed_elsewhere() -> tuple[str, ...]:
    """The packages and modules on the import path that an installer has recorded, as `pip install --target` does."""
    places: tuple[str, ...] = ()
    for root in sys.path:
        with contextlib.suppress(OSError, TypeError):
            if not _is_in_site_packages(root := os.path.abspath(root) + os.sep):
                places += _installed_in(root, os.stat(root).st_mtime_ns)
    return places


@functools.lru_cache(maxsize=64)
def _installed_in(root: str, last_changed: int) -> tuple[str, ...]:
    names = set()
    for record in glob.glob(os.path.join(glob.escape(root), "*.dist-info", "RECORD")):
        with open(record, errors="replace") as lines:
            names.update(re.findall(r"^\w[^/,]*/?", lines.read(), re.MULTILINE))
    return tuple(root + name for name in names)


def sources_in(package: str) -> Iterator[os.DirEntry[str]]:
    """The Python files in a package's directory and in those of its subpackages."""
    with contextlib.suppress(OSError), os.scandir(package) as entries:
        for entry in entries:
            if entry.name.endswith(".py") and entry.is_file():
                yield entry
            elif entry.is_dir(follow_symlinks=False) and _is_package(entry.path):
                yield from sources_in(entry.path)


def _is_package(directory: str) -> bool:
    return os.path.isfile(os.path.join(directory, "__init__.py"))


def _is_installed(path: str) -> bool:
    return path.startswith(_LIBRARY_PREFIXES) or _is_in_site_packages(path) or path.startswith(installed_elsewhere())


@functools.lru_cache(maxsize=1024)
def is_checkout(directory: str) -> bool:
    """Whether this is a top-level package that is not installed, and is too large to be followed as the user's."""
    module = getattr(sys.modules.get(os.path.basename(directory)), "__dict__", {})
    if module.get("__file__") != os.path.join(directory, "__init__.py") or _is_installed(directory + os.sep):
        return False
    totals = itertools.accumulate(entry.stat().st_size for entry in sources_in(directory))
    return any(total > _LARGEST_FOLLOWED_PACKAGE for total in totals)


@functools.lru_cache(maxsize=16384)
def is_library_file(filename: str) -> bool:
    return _is_installed(filename) or any(is_checkout(str(each)) for each in pathlib.PurePath(filename).parents)


def file_of(module_name: str) -> str | None:
    """The package answers for a module that has none, as `torch.backends` has not, or that was never imported."""
    module, package = sys.modules.get(module_name), module_name.partition(".")[0]
    attributes = getattr(module, "__dict__", {})
    filename = attributes.get("__file__")
    if filename is None and type(module) is ModuleType:  # A namespace package has only directories.
        filename = next((directory + os.sep for directory in attributes.get("__path__", ())), None)
    if isinstance(filename, str):
        return filename
    return None if package == module_name else file_of(package)


def is_library_module(name: object) -> bool:
    if name == "__main__" or not isinstance(name, str):
        return False
    return name in sys.builtin_module_names or ((filename := file_of(name)) is not None and is_library_file(filename))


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


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def loaded_globals(code: CodeType) -> frozenset[str]:
    instructions = (i for inner in codes_in(code) for i in dis.get_instructions(inner))
    return frozenset(i.argval for i in instructions if i.opname in GLOBAL_LOADS)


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
