"""The thread that gives memory back during a long cell, and keeps an eye on the keeper."""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable

from .._memory.selection import LazyBackend
from .._process import THREAD_PREFIX, collection_paused

Chore = Callable[[], None]

_TICK_SECONDS = 0.25
_HURRIED_SECONDS = 0.02
_BATCH_SECONDS = 0.005


class Housekeeper:
    """Runs each of its `routine` chores a few times a second. One that fails does not stop the others."""

    def __init__(self, backend: LazyBackend, say_once: Callable[[str], None]) -> None:
        self.routine: list[Chore] = []
        self._backend = backend
        self._say_once = say_once
        self._queued: deque[Chore] = deque()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()  # Its `put` is safe in a finalizer.
        self._thread: threading.Thread | None = None
        self._is_hurried = False
        self._is_stopped = False

    def start(self) -> None:
        if self._thread is None and not self._is_stopped:
            self._thread = threading.Thread(target=self._run, name=f"{THREAD_PREFIX}housekeeping", daemon=True)
            self._thread.start()

    def wake(self) -> None:
        self._wakeups.put(None)

    def hurry(self) -> None:
        """Called from a chore: have the next round come soon."""
        self._is_hurried = True

    def later(self, chore: Chore) -> None:
        """Have something slow done once, on the housekeeping thread."""
        self._queued.append(chore)
        self.wake()

    def finish_queued(self) -> None:
        """Do on the calling thread whatever was left for later."""
        with contextlib.suppress(IndexError):
            while True:
                self._attempt(self._queued.popleft())

    def stop(self, seconds: float) -> None:
        self._is_stopped = True
        self.wake()
        if self._thread is not None:
            self._thread.join(seconds)

    def forget_thread(self) -> None:
        """In a forked child, where the thread is gone and the queued chores are the parent's."""
        self._thread, self._wakeups = None, queue.SimpleQueue()
        self._queued.clear()

    def _run(self) -> None:
        is_prepared = False
        while self._pause():
            with collection_paused():  # A collection would run the user's finalizers on this thread.
                if self._backend.started is not None and not is_prepared:
                    self._attempt(self._backend.started.enter_background_thread)
                    is_prepared = True
                self.finish_queued()
                for chore in self.routine:
                    self._attempt(chore)

    def _pause(self) -> bool:
        """Sleep until the next round, and say whether there is to be one."""
        seconds, self._is_hurried = _HURRIED_SECONDS if self._is_hurried else _TICK_SECONDS, False
        try:
            self._wakeups.get(timeout=seconds)
            time.sleep(_BATCH_SECONDS)  # Drops come in bursts.
            while True:
                self._wakeups.get_nowait()
        except queue.Empty:
            return not self._is_stopped

    def _attempt(self, chore: Chore) -> None:
        try:
            chore()
        except Exception as error:
            if not self._backend.fatal_error():  # After one, every driver call fails, and the user has been told.
                self._say_once(f"housekeeping failed ({type(error).__name__}: {error}). Please report this.")
