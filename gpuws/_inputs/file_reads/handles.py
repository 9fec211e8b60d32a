"""The files behind handles that were opened before an evaluation."""

import contextlib
import io
from collections.abc import Iterable
from typing import Any

from ..._origins import library_class


def files_behind(objects: Iterable[Any]) -> set[str]:
    """inotify sees reads through any handle, but these may answer from a buffer that was filled earlier."""
    hdf5_object = library_class("h5py", "HLObject")
    paths = set()
    for value in objects:
        with contextlib.suppress(AttributeError, RuntimeError, ValueError):  # It has been closed.
            if issubclass(type(value), hdf5_object):
                paths.add(value.file.filename)
            elif type(value) in (io.BufferedReader, io.BufferedRandom, io.TextIOWrapper) and value.readable():
                paths.add(value.name)
    return {path for path in paths if isinstance(path, str)}
