"""A process's transfers: its pinned memory, and a copier that is made when first needed."""

import threading
from collections.abc import Callable

from .._memory.backend import Backend
from .._process import in_forked_child
from .copier import Copier
from .pinned import PinnedMemory


class Transfers:
    def __init__(self, backend: Callable[[], Backend], pinned: PinnedMemory) -> None:
        self.pinned = pinned
        self._backend = backend
        self._forget_copier()
        in_forked_child(self._forget_copier)  # Its threads are gone there.

    def _forget_copier(self) -> None:
        self._copier: Copier | None = None
        self._starting = threading.RLock()

    @property
    def has_copier(self) -> bool:
        return self._copier is not None

    @property
    def copier(self) -> Copier:
        if self._copier is None:
            with self._starting:
                self._copier = self._copier or Copier(self._backend(), self.pinned)
        return self._copier

    def wait_idle(self, device: int, seconds: float) -> bool:
        """Transfers in the background count as work, although the device may be idle between their pieces."""
        is_quiet = self._copier is None or self._copier.background.wait(seconds)
        return is_quiet and self._backend().wait_idle(device, seconds)

    def close(self) -> None:
        if self._copier is not None:
            self._copier.close()
