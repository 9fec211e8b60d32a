"""Transfers that go on while the caller does something else."""

import math
import queue
import threading
from collections.abc import Callable

from .._errors import public
from .._memory.backend import Array, wait_until
from .._memory.bus import Fence
from .._process import THREAD_PREFIX, Flag, uninterrupted
from .mover import Mover


class Transfer:
    """A copy in progress. It keeps both arrays alive until it is done, even if it is dropped."""

    def __init__(self, work: Callable[[], object], target: Array, device: int, after: Fence) -> None:
        self._work: Callable[[], object] | None = work
        self._target = target
        self._device = device
        self._after = after
        self._error: BaseException | None = None
        self._over = Flag()

    @property
    def done(self) -> bool:
        return self._over.is_set

    @public
    def result(self, timeout: float | None = None) -> Array:
        """Wait, and return the target. After a `TimeoutError` or Ctrl-C the copy goes on."""
        if not self._over.wait(timeout):
            raise TimeoutError(f"The transfer is still under way after {timeout} s. Call result() again.")
        if self._error is not None:
            raise self._error
        return self._target

    def __repr__(self) -> str:
        return f"<Transfer: {'failed' if self._error else 'done' if self.done else 'under way'}>"


class Background:
    """One thread for each direction runs its transfers in the order given."""

    def __init__(self, mover: Mover) -> None:
        self._mover = mover
        self._lines: dict[bool, queue.SimpleQueue[Transfer]] = {}
        self._unfinished: set[Transfer] = set()

    def start(self, work: Callable[[], object], target: Array, device: int, is_upload: bool) -> Transfer:
        """`work` runs on `device` once the work now on the caller's current stream there is over."""
        transfer = Transfer(work, target, device, self._mover.backend.bus.stream_fence())
        with uninterrupted():
            new: queue.SimpleQueue[Transfer] = queue.SimpleQueue()
            if self._lines.setdefault(is_upload, new) is new:
                threading.Thread(target=self._serve, args=(new,), name=f"{THREAD_PREFIX}transfer", daemon=True).start()
            self._unfinished.add(transfer)
            self._lines[is_upload].put(transfer)
        return transfer

    def _serve(self, line: "queue.SimpleQueue[Transfer]") -> None:
        while True:
            self._carry_out(line.get()).set()  # By then this thread holds neither array.

    def _carry_out(self, transfer: Transfer) -> Flag:
        try:
            assert transfer._work is not None
            self._mover.backend.bus.work_aside(transfer._device)
            self._mover.wait_for(transfer._after.passed)
            transfer._work()
        except BaseException as error:
            transfer._error = error.with_traceback(None)
        transfer._work = None
        self._unfinished.discard(transfer)
        return transfer._over

    def wait(self, seconds: float = math.inf) -> bool:
        """Say whether every transfer has ended within that time."""
        return wait_until(lambda: not self._unfinished, seconds)
