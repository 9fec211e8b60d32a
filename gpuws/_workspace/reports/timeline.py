"""What each cell did to the process's memory. The history is bounded, and refers to no array."""

import threading
import time
from collections import deque
from typing import NamedTuple

from ..._process import renew_at_fork
from .accounting import Usage

MOST_CELLS = 200
_MOST_SAMPLES = 32
_CAPTION_LENGTH = 80


class CellRecord(NamedTuple):
    serial: int  # Cell numbers repeat when a cell stays out of the history.
    number: int | None
    caption: str
    before: Usage
    after: Usage  # So far, while it runs.
    samples: tuple[Usage, ...]  # The highest reading in each of some equal stretches of the cell.
    peak: int | None  # None if nothing was sampling.
    seconds: float | None  # None while it runs.


class Timeline:
    """Cells are begun and ended by the thread that runs them. Any thread may add a sample."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        renew_at_fork(self, "_lock", threading.Lock)
        self._finished: deque[CellRecord] = deque(maxlen=MOST_CELLS)
        self._serial = 0
        self._running: tuple[int | None, str, float] | None = None
        self._before: Usage | None = None
        self._latest: Usage | None = None
        self._samples: list[Usage] = []
        self._readings = 0
        # How many readings are merged into one sample.
        self._stride = 1

    def begin(self, number: int | None, source: str, usage: Usage | None) -> None:
        """With no `usage`, the cell starts from the last reading. A cell within a cell is part of it."""
        with self._lock:
            if self._running is None:
                self._running = number, source.lstrip()[:_CAPTION_LENGTH].partition("\n")[0], time.monotonic()
                self._before = self._latest = usage or self._latest
                self._samples, self._readings, self._stride = [], 0, 1
                self._serial += 1

    def sample(self, usage: Usage) -> None:
        with self._lock:
            if self._running is None:
                return
            self._latest = usage
            if self._readings % self._stride:
                self._samples[-1] = max(self._samples[-1], usage, key=sum)
            else:
                if len(self._samples) == _MOST_SAMPLES:
                    pairs = zip(self._samples[::2], self._samples[1::2], strict=True)
                    self._samples = [max(pair, key=sum) for pair in pairs]
                    self._stride *= 2
                self._samples.append(usage)
            self._readings += 1

    def end(self, usage: Usage | None, sampled: bool) -> None:
        with self._lock:
            self._latest = usage
            if record := self._record(sampled, finished=True):
                self._finished.append(record)
            self._running = None

    def records(self) -> list[CellRecord]:
        with self._lock:
            running = self._record(sampled=True, finished=False)
            return [*self._finished, running] if running else list(self._finished)

    def _record(self, sampled: bool, finished: bool) -> CellRecord | None:
        if self._running is None or self._latest is None:
            return None
        number, caption, started = self._running
        before = self._before or Usage(0, self._latest.other)  # The backend started in this cell.
        peak = max(map(sum, (before, self._latest, *self._samples))) if sampled else None
        seconds = time.monotonic() - started if finished else None
        return CellRecord(self._serial, number, caption, before, self._latest, tuple(self._samples), peak, seconds)
