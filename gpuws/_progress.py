"""A progress bar that appears only once the work has taken a while, and leaves nothing behind."""

import sys
import threading
import time
from typing import Any, Self, TextIO

DELAY_SECONDS = 1.0


def _screen() -> TextIO | None:
    """Where someone is watching. A log file gets no bar, nor does the cell that another thread writes under."""
    if threading.current_thread() is not threading.main_thread():
        return None
    if type(sys.stdout).__module__.startswith("ipykernel"):
        return sys.stdout  # A notebook paints stderr red.
    return sys.stderr if sys.stderr is not None and sys.stderr.isatty() else None


def _new_bar(**options: Any) -> Any:
    from tqdm import tqdm  # Most work ends before a bar is due, and need not pay for the import.

    quiet: Any = type("Bar", (tqdm,), {"monitor_interval": 0, "_lock": threading.RLock()})  # No thread or semaphore.
    return quiet(leave=False, **options)


class Progress:
    """With no label, it never shows."""

    def __init__(self, label: str | None, unit: str = "B") -> None:
        self._label = label
        self._unit = unit
        self._due = time.monotonic() + DELAY_SECONDS
        self._bar: Any = None

    def show(self, done: int, total: int | None) -> None:
        if self._bar is not None:
            self._bar.total = total
            self._bar.update(done - self._bar.n)
        elif self._label is not None and time.monotonic() >= self._due and (screen := _screen()):
            scale = {"unit_scale": True, "unit_divisor": 1024} if self._unit == "B" else {}
            self._bar = _new_bar(desc=self._label, total=total, initial=done, unit=self._unit, file=screen, **scale)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
