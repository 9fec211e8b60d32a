"""Large packages that are not installed, such as a clone of a library. Each counts as a whole, by its source files.

Following their functions one by one would take minutes, and would take their caches for inputs.
"""

import contextlib
import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import xxhash

from ... import _origins as origins
from ..._entries.file_stamps import file_stamp
from ..._process import once


def digests_of(packages: Iterable[str]) -> Iterator[tuple[str, str]]:
    """For those of these top-level packages that are checkouts."""
    for package in sorted(packages):
        directory = os.path.dirname(origins.file_of(package) or "")
        if origins.is_checkout(directory):
            modules = (module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package)
            stamps = {entry.path: file_stamp(entry.path) for entry in origins.sources_in(directory)}
            stamps |= filter(None, map(_as_loaded, modules))
            named = sorted((path.removeprefix(directory), stamp) for path, stamp in stamps.items() if stamp)
            yield package, xxhash.xxh3_64_hexdigest(ascii(named).encode())


def _as_loaded(module: ModuleType | None) -> tuple[str, str | None] | None:
    """The stamp that a module's file had when it was loaded. An edit is no change until the module is reloaded."""
    spec: Any = getattr(module, "__dict__", {}).get("__spec__")
    if spec is None or not str(spec.origin).endswith(".py"):
        return None
    known: dict[str, tuple[weakref.ref[Any], str | None]] = once("stamps of loaded sources", dict)
    if spec.origin not in known or known[spec.origin][0]() is not spec:  # A reload makes a new spec.
        stamp = file_stamp(spec.origin)
        with contextlib.suppress(OSError, TypeError):
            if os.path.getmtime(spec.cached) < os.path.getmtime(spec.origin):
                stamp = f"earlier than {stamp}"
        known[spec.origin] = weakref.ref(spec), stamp
    return spec.origin, known[spec.origin][1]
