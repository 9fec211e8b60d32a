"""What the workspace asks of the program around it. This class answers for a plain script."""

import logging
import sys
import threading
from collections.abc import Callable
from itertools import filterfalse

from .._memory.backend import Array
from .._values.holders.search import Root
from .entry import Namespace

TRACEBACK = "the last traceback"  # The label of the hidden references that an error leaves.


def copy_without(namespace: Namespace, names: frozenset[str]) -> Namespace:
    """Never touches the values that it leaves out, which may be thousands. Other threads may change `namespace`."""
    if not names:
        return dict(namespace)
    return {name: namespace.get(name) for name in filterfalse(names.__contains__, list(namespace))}


class Frontend:
    cell: int | None = None  # The number of the running cell, or of the last one. None for the panel's own work.
    namespace: Namespace | None = None  # Where magics bind their names.

    @property
    def is_busy(self) -> bool:
        """Whether the user's code may be running."""
        return True

    def say(self, text: str) -> None:
        """Tell the user one line. May be called from any thread."""
        logging.getLogger("gpuws").warning("gpuws: %s", text)

    def variables(self, without: frozenset[str] = frozenset()) -> Namespace:
        """A copy of the user's own top-level variables."""
        return copy_without(getattr(sys.modules.get("__main__"), "__dict__", {}), without)

    def machinery(self) -> list[object]:
        """Objects that a search for holders must not enter."""
        return []

    def hidden_roots(self) -> list[Root]:
        """The references that the front end holds out of the user's sight."""
        return []

    def shown_as(self, name: str) -> list[object]:
        """The old outputs that were this variable's value when they were shown."""
        return []

    def sweep(self) -> None:
        """Notice dropped names now, and release the hidden references to their arrays."""

    def tick(self) -> None:
        """Called a few times a second from the housekeeping thread, where none of the user's code may run."""

    def release_hidden(self, wanted: Callable[[Array], bool]) -> int:
        """Release the hidden references that reach a `wanted` array, and count them."""
        return 0

    def owns_thread(self, thread: threading.Thread) -> bool:
        """Whether a thread is the front end's own, and so never touches an array."""
        return False
