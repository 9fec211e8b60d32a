"""The one lock over the heap, the ledger and the keeper link.

No code of the user's may run while it is held, because that code could wait for another thread that
wants the lock. Such code has three ways in, and each is closed here: the cycle collector is paused,
references that might be an object's last are dropped only after the lock is released, and so are
messages, which go through the user's logging handlers or `sys.stdout`.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

from .._process import collection_paused, uninterrupted

_ALREADY_HELD = contextlib.nullcontext()


class StoreLock:
    """`on_entry` runs at the start of each outermost `held`."""

    def __init__(self, on_entry: Callable[[], None]) -> None:
        self.bare = threading.RLock()  # For a look that allocates nothing, and for holding over a fork.
        self._on_entry = on_entry
        self._holder: int | None = None
        self._doomed: list[object] = []
        self._afterwards: list[Callable[[], None]] = []

    def held(self) -> contextlib.AbstractContextManager[None]:
        """Hold the lock, with Ctrl-C held back so that a change is never half made."""
        return _ALREADY_HELD if self._holder == threading.get_ident() else self._taken()

    @contextlib.contextmanager
    def _taken(self) -> Iterator[None]:
        doomed: list[object] = []
        afterwards: list[Callable[[], None]] = []
        try:
            with uninterrupted(), collection_paused(), self.bare:
                self._holder, self._doomed, self._afterwards = threading.get_ident(), doomed, afterwards
                try:
                    self._on_entry()
                    yield
                finally:
                    self._holder, self._doomed, self._afterwards = None, [], []
        finally:
            doomed.clear()
            for action in afterwards:
                action()

    def drop_afterwards(self, value: object) -> None:
        """Keep `value` alive until the lock is released, since its finalizer may be the user's code."""
        self._doomed.append(value)

    def run_afterwards(self, action: Callable[[], None]) -> None:
        self._afterwards.append(action)
