"""Threads that run one function side by side, and that are all out of it before the caller goes on."""

import queue
import threading
from collections.abc import Callable

from .._process import THREAD_PREFIX, Flag, uninterrupted

_WATCH_SECONDS = 0.05


class _Shift:
    def __init__(self, work: Callable[[int], None], count: int) -> None:
        self.work: Callable[[int], None] | None = work
        self.errors: list[BaseException] = []
        self.stopped = False
        self.over = Flag()
        self.working = list(range(count))

    def take_part(self, number: int) -> None:
        try:
            assert self.work is not None
            self.work(number)
        except BaseException as error:
            self.errors.append(error)
            self.stopped = True

    def leave(self) -> None:
        if self.working.pop() == 0:
            self.work = None  # An idle thread must keep no array alive.
            self.over.set()


class Crew:
    """Its threads are daemons: those of `concurrent.futures` are joined at exit before anything can stop them."""

    def __init__(self, name: str) -> None:
        self._name = f"{THREAD_PREFIX}{name}"
        self._calls: list[queue.SimpleQueue[_Shift]] = []
        self._shift: _Shift | None = None

    @property
    def is_stopping(self) -> bool:
        """`work` must look at this often."""
        return self._shift is None or self._shift.stopped

    def run(self, work: Callable[[int], None], count: int, watch: Callable[[], None]) -> None:
        """Run `work(0)` to `work(count - 1)`, calling `watch` meanwhile. One call at a time."""
        shift, called = _Shift(work, count), False
        try:
            with uninterrupted():
                while len(self._calls) < count:
                    calls: queue.SimpleQueue[_Shift] = queue.SimpleQueue()
                    threading.Thread(None, _serve, self._name, (calls, len(self._calls)), daemon=True).start()
                    self._calls.append(calls)
                self._shift, called = shift, True
                for calls in self._calls[:count]:
                    calls.put(shift)
            while not shift.over.wait(_WATCH_SECONDS):
                watch()
        finally:
            shift.stopped = True
            with uninterrupted():
                if called:
                    shift.over.wait()
                self._shift = None
                errors, shift.errors = shift.errors[:1], []
        if errors:
            raise errors.pop()


def _serve(calls: "queue.SimpleQueue[_Shift]", number: int) -> None:
    while True:
        shift = calls.get()
        shift.take_part(number)
        shift.leave()
