"""Bringing what C code prints, as the driver does for a kernel's printf, to Python's `sys.stdout`."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator

from .._memory import system
from .._process import uninterrupted

_STDOUT = 1


def _flush_c() -> None:
    if sys.platform != "win32":
        system.libc().fflush(None)


@contextlib.contextmanager
def from_c() -> Iterator[None]:
    """ipykernel forwards the descriptor by itself, but from a thread, so that lines may land in a later cell."""
    if sys.stdout is sys.__stdout__:
        print(end="", flush=True)
        yield
        _flush_c()
        return
    with uninterrupted(), tempfile.TemporaryFile() as file:
        original = os.dup(_STDOUT)
        try:
            os.dup2(file.fileno(), _STDOUT)
            yield
        finally:
            _flush_c()
            os.dup2(original, _STDOUT)
            os.close(original)
            file.seek(0)
            print(file.read().decode(errors="replace"), end="")
