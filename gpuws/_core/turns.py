"""Threads take turns at a name, so that two which declare it evaluate it once."""

import threading
from collections.abc import Sequence


class Turns:
    """A turn lasts while its caller holds a bare lock, which is the one thing that Ctrl-C cannot leave held."""

    def __init__(self) -> None:
        self._holders: dict[str, tuple[int, threading.Lock]] = {}  # By name: the thread, and its turn.
        self._changing = threading.Lock()

    def take(self, names: Sequence[str], turn: "threading.Lock") -> None:
        """Wait until no other thread has any of the names, and have them until `turn` is released."""
        me = threading.get_ident()
        while True:
            with self._changing:
                holders = self._holders = {name: held for name, held in self._holders.items() if held[1].locked()}
                ahead = [held[1] for held in map(holders.get, names) if held and held[0] != me]
                if not ahead:
                    self._holders = dict.fromkeys(names, (me, turn)) | holders
                    return
            with ahead[0]:
                pass
