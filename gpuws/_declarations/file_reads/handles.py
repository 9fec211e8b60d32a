"""The files behind open handles. They may answer from a buffer, and a store may refer to files elsewhere."""

import contextlib
import io
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from ..._origins import library_class
from ..inputs.file_stamps import SQLITE_LOG


def files_behind(objects: Iterable[Any]) -> set[str]:
    paths: set[object] = set()
    for value in objects:
        with contextlib.suppress(AttributeError, RuntimeError, ValueError):  # It has been closed.
            paths.update(_paths_of(value))
    return {path for path in paths if isinstance(path, str) and path}


def _paths_of(value: Any) -> Iterator[object]:
    kind = type(value)
    if issubclass(kind, library_class("h5py", "HLObject")):
        yield (own := value.file.filename)  # Past an external link, this is the other file.
        if issubclass(kind, library_class("h5py", "Dataset")):
            names = [name for name, *_ in value.external or ()]
            names += [source.file_name for source in value.virtual_sources()] if value.is_virtual else []
            for name in set(names) - {"."}:  # HDF5 tries both places.
                yield from (name, os.path.join(os.path.dirname(own), name))
    elif issubclass(kind, library_class("sqlite3", "Connection")):
        yield from _databases_of(value)
    elif kind in (io.BufferedReader, io.BufferedRandom, io.TextIOWrapper) and value.readable():
        yield value.name


def _databases_of(connection: Any) -> Iterator[str]:
    """Those that are attached too. A plain cursor goes round the user's `row_factory`."""
    sqlite3 = sys.modules["sqlite3"]
    with contextlib.suppress(sqlite3.Error):  # It is closed, or another thread's.
        for *_, name in sqlite3.Cursor(connection).execute("pragma database_list").fetchall():
            if path := os.fsdecode(name):
                yield from (path, path + SQLITE_LOG)
