"""The parts that a process may lack: a notebook, native code and a cluster. Each plugs itself in when it is loaded."""

import sys
from collections.abc import Callable
from itertools import filterfalse

from .._entries.cluster import Cluster
from .._entries.entry import Namespace
from .._entries.session import Session
from .._memory.backend import Array
from .._values.holders.search import Root

TRACEBACK = "the last traceback"  # The label of the hidden references that an error leaves.


def copy_without(namespace: Namespace, names: frozenset[str]) -> Namespace:
    """Never touches the values that it leaves out, which may be thousands. Other threads may change `namespace`."""
    if not names:
        return dict(namespace)
    return {name: namespace.get(name) for name in filterfalse(names.__contains__, list(namespace))}


class Frontend:
    """What the workspace asks of a notebook. This class answers for a plain script."""

    @property
    def is_busy(self) -> bool:
        """Whether the user's code may be running."""
        return True

    def variables(self, without: frozenset[str] = frozenset()) -> Namespace:
        """A copy of the user's own top-level variables."""
        return copy_without(getattr(sys.modules.get("__main__"), "__dict__", {}), without)

    def machinery(self) -> list[object]:
        """What a search for holders must not enter at the moment, besides the session's own list."""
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


class NativeCode:
    """What kernels, handles and libraries hold. This class answers while there are none."""

    def tend(self) -> None:
        """Let go of what finished kernels were using. Never waits."""

    def show_output(self) -> None:
        """Print what finished kernels have printed."""

    def roots(self) -> list[Root]:
        """What it holds, for a search for holders."""
        return []

    def stop(self) -> None:
        """End the kernels that would otherwise run for ever."""

    def leave(self) -> None:
        """Free everything, as no more of the user's code will run."""


class Plugins:
    """It is also the scope of a search for holders, since any of them may hold an array."""

    def __init__(self, session: Session) -> None:
        self.frontend = Frontend()
        self.native = NativeCode()
        self.cluster: Cluster | None = None  # None until it is needed, as it imports Dask.
        self.open_cluster: Callable[[], Cluster] | None = None
        self._session = session

    def require_cluster(self) -> Cluster:
        if self.cluster is None:
            assert self.open_cluster is not None
            self.cluster = self.open_cluster()
        return self.cluster

    def variables(self) -> Namespace:
        return self.frontend.variables()

    def machinery(self) -> list[object]:
        return [*self._session.machinery, *self.frontend.machinery()]

    def hidden_roots(self) -> list[Root]:
        return self.frontend.hidden_roots()

    def native_roots(self) -> list[Root]:
        return self.native.roots()
