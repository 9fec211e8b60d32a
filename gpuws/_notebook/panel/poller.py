"""The thread that keeps the panel moving during a cell, and between cells.

It takes a cheap reading often, and a whole snapshot only when that reading has moved or some time has
passed. Snapshots are paid for from a small share of the time that goes by, so a workspace that is
large or restless makes the panel slower, and not the cell.
"""

import contextlib
import threading
import time
from collections.abc import Callable

from ..._core.timeline import Timeline, measure
from ..._core.workspace import GPUWorkspace
from ..._process import THREAD_PREFIX
from ..._units import MiB
from ..notebook import Notebook

_BUSY_TICK_SECONDS = 0.1
_IDLE_TICK_SECONDS = 0.5
_ROUTINE_SECONDS = 1.0  # For what the reading misses: other processes, caches, utilisation.
_ROUTINE_SHARE = 0.003
_CHANGE_SHARE = 0.01
_MOST_SAVED_SECONDS = 0.5
_ATTENTION_SECONDS = 120.0
_STOP_SECONDS = 2.0


class Poller:
    def __init__(self, ws: GPUWorkspace, notebook: Notebook, timeline: Timeline, publish: Callable[[], object]) -> None:
        self._ws = ws
        self._notebook = notebook
        self._timeline = timeline
        self._publish = publish
        self._stopped = False
        self._woken = threading.Event()
        self._wanted_at = self._published_at = time.monotonic()
        self._reading: object = None
        self._cost = 0.0
        self._saved = _MOST_SAVED_SECONDS
        self._thread = threading.Thread(target=self._run, name=f"{THREAD_PREFIX}panel", daemon=True)
        with contextlib.suppress(RuntimeError):  # With no thread, the panel still follows every cell.
            self._thread.start()

    def wake(self) -> None:
        """A cell has begun or ended, or a browser has said that it is looking."""
        self._wanted_at = time.monotonic()
        self._woken.set()

    def stop(self) -> None:
        self._stopped = True
        self._woken.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        self._ws._storage.backend.enter_background_thread()
        while not self._stopped:
            woken = self._woken.wait(self._pause())
            self._woken.clear()
            if not woken and not self._stopped:
                # Some front ends refuse a thread's messages. Any other failure recurs after the cell, and is told.
                with contextlib.suppress(Exception):
                    self._tick()

    def _pause(self) -> float | None:
        if self._notebook.is_busy:
            return _BUSY_TICK_SECONDS
        # A server takes any message for activity, and would never cull a kernel that nobody is watching.
        return _IDLE_TICK_SECONDS if time.monotonic() < self._wanted_at + _ATTENTION_SECONDS else None

    def _tick(self) -> None:
        storage = self._ws._storage
        usage = measure(storage, self._ws._ladder.hook)
        if usage is not None:
            self._timeline.sample(usage)
        names = len(self._notebook.namespace or ())
        reading = storage.ledger.version, names, usage and (usage.workspace, usage.other // MiB)
        waited = time.monotonic() - self._published_at
        saved = min(self._saved + waited * _CHANGE_SHARE, _MOST_SAVED_SECONDS)
        changed = reading != self._reading and saved > 0
        if changed or waited >= max(_ROUTINE_SECONDS, self._cost / _ROUTINE_SHARE):
            started = time.thread_time()
            try:
                self._publish()
            finally:
                self._cost = time.thread_time() - started
                self._reading, self._saved, self._published_at = reading, saved - self._cost, time.monotonic()
