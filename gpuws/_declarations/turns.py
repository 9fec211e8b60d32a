"""Threads take turns at a name, so that two which declare it evaluate it once."""

import math
import threading
from collections.abc import Sequence

from .._memory.backend import wait_until
from .._process import in_forked_child


class Turns:
    """A turn lasts while its caller holds a lock in a `with` statement.

    Python releases such a lock without running any bytecode, so no Ctrl-C can leave a turn unfinished.
    """

    def __init__(self) -> None:
        self._start_afresh()
        in_forked_child(self._start_afresh)  # The threads whose turn it was are gone there.

    def _start_afresh(self) -> None:
        self._holders: dict[str, tuple[int, threading.Lock]] = {}  # By name: the thread, and its turn.
        self._changing = threading.RLock()

    def take(self, names: Sequence[str], turn: "threading.Lock") -> None:
        """Wait until no other thread has any of the names, and have them until `turn` is released."""
        me = threading.get_ident()

        def try_to_take() -> bool:
            with self._changing:
                holders = {name: held for name, held in self._holders.items() if held[1].locked()}
                is_free = all(holders[name][0] == me for name in names if name in holders)
                self._holders = dict.fromkeys(names if is_free else (), (me, turn)) | holders
            return is_free

        wait_until(try_to_take, math.inf)  # Waiting on the other's lock would make an ended turn look alive.
