"""What the layers below `_cluster` know of an array on a Dask cluster, and may ask about it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol

CAME_OUT_DIFFERENTLY = "chunks that were lost came out differently when they were computed again"


class Spread(NamedTuple):
    """An array whose chunks lie with a cluster's workers. Its entry holds the Dask array as an object."""

    id: str  # Also the Dask array's name.
    shape: tuple[int, ...]
    dtype: str
    chunks: int
    backend: str  # The workers'.
    recipes: Mapping[str, str]  # By id, the encoded graphs that make it and the cluster arrays that it was made from.
    checksum: int | None = None  # The sum of the chunks' checksums, as declared.
    version: Literal[1] = 1


class Share(NamedTuple):
    """The chunks of one array that one worker holds."""

    worker: str
    chunks: int
    nbytes: int
    checksum: int  # The sum of theirs.
    is_away: bool  # The worker has died, and is expected back.


class Leftover(NamedTuple):
    """An array that has left the workspace. Its chunks stay, as a Dask collection still reads them."""

    name: str
    spread: Spread
    holders: tuple[str, ...] = ()  # The variables that lead to that collection, as last seen.


class Cluster(Protocol):
    def declaring(self) -> AbstractContextManager[None]:
        """Surrounds a whole declaration. Chunks that have no entry when it ends are freed."""

    def plan(self, names: Sequence[str], evaluate: Callable[[], list[object]]) -> list[object]:
        """Evaluate to Dask arrays, and give a plan for each. The files that they name count as read."""

    def spread(self, plan: Any) -> tuple[object, Spread]:
        """Have the workers compute and hold the chunks, and return a Dask array over them."""

    def mend(self, name: str, spread: Spread) -> list[str]:
        """Compute the chunks that no worker has, and return what the status should say of that."""

    def shares(self, spread: Spread) -> tuple[Share, ...] | None:
        """As last heard. None while there is no client."""

    def leftovers(self) -> list[Leftover]: ...

    def tend(self, is_users_thread: bool) -> None:
        """Tell the cluster what has changed. Never waits."""

    def catch_up(self) -> None:
        """Like `tend`, but waits a moment for the answer."""

    def leave(self) -> None:
        """The process is ending on purpose, so only kept arrays stay."""
