"""Spacing a cell's automatic checkpoints, so that they stall it for no more than a share of its time."""

import math
import time
from collections.abc import Callable

from .._memory.backend import Backend

_BYTES_PER_SECOND = {"cuda": 40e9, "host": 2e9}  # To guess the first stall. Later ones are measured.
_SHORTEST_STALL = 0.02  # A quicker checkpoint counts as this long, since it also leaves the processor's caches cold.
_MARGIN = 1.1  # For what no clock here shows, such as filling the device's queue again.
_IDLE_WAIT_SECONDS = 5.0  # A kernel that runs until it is told to stop must not hang the loop.
_RETRY_SECONDS = 0.05


class Pace:
    """A loop compares `time.monotonic()` with `due`, and calls `attempt` once that has passed.

    Each stall is earned before it is taken, so a short cell has none.
    """

    def __init__(self, backend: Backend, budget: float, nbytes: int, started: float) -> None:
        self._backend = backend
        self._seconds_per_stalled = _MARGIN / budget if budget else math.inf
        self._paid_until = started  # By then the cell will have run for long enough to pay for the stalls so far.
        self._latest = self._expected = max(nbytes / _BYTES_PER_SECOND[backend.name], _SHORTEST_STALL)
        self._begun = 0.0  # The stalls that went into a checkpoint which is not complete yet.
        self.due = started + self._expected * self._seconds_per_stalled

    def attempt(self, save: Callable[[], object]) -> bool:
        """Call `save` once the device is idle. It returns something true if it has completed a checkpoint.

        The wait is no stall, since the device spends it on the cell's own work.
        """
        start = time.monotonic()
        is_saved = False
        try:
            if self._backend.wait_all_idle(_IDLE_WAIT_SECONDS):
                start = time.monotonic()
                is_saved = bool(save())
            return is_saved
        finally:
            self._charge(time.monotonic() - start, is_saved)

    def _charge(self, stalled: float, is_saved: bool) -> None:
        now, rate = time.monotonic(), self._seconds_per_stalled
        if is_saved:
            whole = max(self._begun + stalled, _SHORTEST_STALL)
            # One slow checkpoint, as when a kernel had to be compiled, says little about the next.
            self._expected, self._latest = min(whole, self._latest), whole
            stalled, self._begun = whole - self._begun, 0.0
        else:
            self._begun += stalled
        # Time that went by unused is not saved up for a burst of checkpoints.
        self._paid_until = max(self._paid_until, now - 2 * self._expected * rate) + stalled * rate
        self.due = max(self._paid_until + self._expected * rate, now + (0 if is_saved else _RETRY_SECONDS))
