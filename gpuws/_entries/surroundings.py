"""The program around the workspace: its front end, its native code and the disk. All are plugged in from above."""

from collections.abc import Callable, Iterable

from .._units import without_controls
from .._values.holders.search import Root
from .cluster import Cluster
from .entry import Entry, Namespace
from .frontend import Frontend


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


class Disk:
    """Work that went to disk when its wait ran out. This class answers where nothing can read it."""

    def look(self) -> None:
        """Admit the workspace's work on disk to the ledger, unless that has been done."""

    def load(self, entries: Iterable[Entry]) -> None:
        """Give these waiting entries memory, and fill it from the disk."""

    def tend(self) -> None:
        """Delete what has been freed, or is back and safe, and notice what another process has freed."""

    def leave(self) -> None:
        """The workspace is being closed, so its entries are about to leave the ledger without having been freed."""


class Surroundings:
    def __init__(self) -> None:
        self.frontend = Frontend()
        self.native = NativeCode()
        self.disk = Disk()
        self.cluster: Cluster | None = None  # None until it is needed, as it imports Dask.
        self.open_cluster: Callable[[], Cluster] | None = None
        self.own_parts: list[object] = []  # They lead to every entry, so a search for holders must not enter them.
        self._said: set[str] = set()

    def require_cluster(self) -> Cluster:
        if self.cluster is None:
            assert self.open_cluster is not None
            self.cluster = self.open_cluster()
        return self.cluster

    def say(self, text: str) -> None:
        self.frontend.say(without_controls(text))

    def say_once(self, text: str, about: str | None = None) -> None:
        """Say nothing if this text, or anything `about` the same thing, has been said."""
        if (about or text) not in self._said:
            self._said.add(about or text)
            self.say(text)

    def variables(self) -> Namespace:
        return self.frontend.variables()

    def machinery(self) -> list[object]:
        return [*self.own_parts, *self.frontend.machinery()]

    def hidden_roots(self) -> list[Root]:
        return self.frontend.hidden_roots()

    def native_roots(self) -> list[Root]:
        return self.native.roots()
