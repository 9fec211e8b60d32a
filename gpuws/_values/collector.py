"""Keeping Python's garbage collector out of a traversal."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """A traversal makes many short-lived objects, which would set off collections that take longer than it does.

    Unlike `collection_paused`, this may be interrupted, as a long traversal must be.
    """
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
