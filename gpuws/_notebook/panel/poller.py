"""The thread that keeps the panel moving during a cell, and between cells.

It takes a cheap reading often, and a whole snapshot only when an array or a variable has come or gone,
or some time has passed. Snapshots are paid for from a small share of the time that goes by, so a workspace that is
large or restless makes the panel slower, and not the cell.
"""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..._process import THREAD_PREFIX, collection_paused
from ..._units import MiB
from ..._workspace.reports.timeline import Timeline
from ..._workspace.runtime import Runtime
from ..notebook import Notebook

# A tick takes the GIL from the running cell, so ticks are rare. But a change must show within 0.5 s, which has to fit
# two ticks and a snapshot.
_BUSY_TICK_SECONDS = 0.18
_IDLE_TICK_SECONDS = 0.5
_BUSY_ROUTINE_SECONDS = 0.25
_IDLE_ROUTINE_SECONDS = 0.95
_ROUTINE_SHARE = 0.004
_CHANGE_SHARE = 0.01
_MOST_SAVED_SECONDS = 0.5
_ATTENTION_SECONDS = 120.0
_STOP_SECONDS = 2.0
_SWITCH_SECONDS = 0.0005
_ROUNDING_SECONDS = 1e-7  # Python truncates an interval to microseconds, so a round trip could lose one.


class _Reading(NamedTuple):
    version: int
    names: int
    other_bytes: int


@contextlib.contextmanager
def _prompt_turns() -> Iterator[None]:
    """Shorten the wait for the GIL.

    A snapshot gives it up at each of dozens of system and driver calls. Behind a pure-Python loop,
    getting it back takes a whole switch interval each time: 0.4 s in all, at the usual 5 ms.
    """
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
    shortened = sys.getswitchinterval()
    try:
        yield
    finally:
        if sys.getswitchinterval() == shortened:  # Otherwise the user has set one meanwhile.
            sys.setswitchinterval(usual + _ROUNDING_SECONDS)


class Poller:
    def __init__(self, runtime: Runtime, notebook: Notebook, timeline: Timeline, publish: Callable[[], object]) -> None:
        self._backend = runtime.backend
        self._store = runtime.store
        self._session = runtime.session
        self._measure = runtime.accountant.usage
        self._notebook = notebook
        self._timeline = timeline
        self._publish = publish
        self._stopped = False
        self._woken = threading.Event()
        self._wanted_at = self._published_at = time.monotonic()
        self._reading = _Reading(-1, 0, 0)
        self._cost = 0.0  # Of the last routine snapshot, in processor time.
        self._saved = _MOST_SAVED_SECONDS
        self._thread = threading.Thread(target=self._run, name=f"{THREAD_PREFIX}panel", daemon=True)
        with contextlib.suppress(RuntimeError):  # With no thread, the panel still follows every cell.
            self._thread.start()

    def wake(self) -> None:
        """A cell has begun or ended, or a browser has said that it is looking."""
        self._wanted_at = time.monotonic()
        self._woken.set()

    def note_published(self) -> None:
        """Another thread is about to send a snapshot, so this one need not repeat it."""
        self._saved, self._published_at = self._savings(), time.monotonic()
        self._reading = self._read(self._reading.other_bytes)

    def stop(self) -> None:
        self._stopped = True
        self._woken.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        self._backend().enter_background_thread()
        while not self._stopped:
            woken = self._woken.wait(self._pause())
            self._woken.clear()
            if not woken and not self._stopped:
                # Some front ends refuse messages from a thread. Any other failure happens again when the cell ends, and
                # is reported there.
                with contextlib.suppress(Exception), collection_paused():
                    self._tick()

    def _pause(self) -> float | None:
        if self._notebook.is_busy:
            return _BUSY_TICK_SECONDS
        # A server takes any message for activity, and would never cull a kernel that nobody is watching.
        return _IDLE_TICK_SECONDS if time.monotonic() < self._wanted_at + _ATTENTION_SECONDS else None

    def _read(self, other_bytes: int) -> _Reading:
        return _Reading(self._store.version, len(self._session.namespace or ()), other_bytes)

    def _savings(self) -> float:
        return min(self._saved + (time.monotonic() - self._published_at) * _CHANGE_SHARE, _MOST_SAVED_SECONDS)

    def _tick(self) -> None:
        busy = self._notebook.is_busy
        usage = self._measure() if busy else None
        if usage is not None:
            self._timeline.sample(usage)
        reading = self._read(usage.other if usage else self._reading.other_bytes)
        waited, saved = time.monotonic() - self._published_at, self._savings()
        routine = _BUSY_ROUTINE_SECONDS if busy else _IDLE_ROUTINE_SECONDS
        # Temporary arrays change the byte count all the time, so that alone brings no early snapshot.
        moved = abs(reading.other_bytes - self._reading.other_bytes) >= MiB and waited >= routine
        changed = (reading.version, reading.names) != (self._reading.version, self._reading.names)
        if ((changed or moved) and saved > 0) or waited >= max(routine, self._cost / _ROUTINE_SHARE):
            started = time.thread_time()
            try:
                with _prompt_turns():
                    self._publish()
            finally:
                cost = time.thread_time() - started
                # Only a snapshot with no change sets the pace, since one with changes costs more than usual.
                self._cost = self._cost if changed else cost
                self._reading, self._saved, self._published_at = reading, saved - cost, time.monotonic()
