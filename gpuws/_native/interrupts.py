"""Hearing Ctrl-C while the main thread is blocked in the driver, where Python's handler cannot run."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable

from .._process import THREAD_PREFIX


class InterruptWatch:
    """Python's C-level handler writes each signal's number to a descriptor, which a thread reads."""

    def __init__(self, on_interrupt: Callable[[], None]) -> None:
        self._on_interrupt = on_interrupt
        self._writer: socket.socket | None = None
        self._earlier = -1  # An event loop's own descriptor, which must go on hearing signals.

    def start(self) -> None:
        """Each call takes the descriptor back from whoever has set another."""
        if threading.current_thread() is not threading.main_thread():
            return
        if self._writer is None:
            reader, self._writer = socket.socketpair()
            self._writer.setblocking(False)
            threading.Thread(None, self._listen, f"{THREAD_PREFIX}interrupts", (reader,), daemon=True).start()
        earlier = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        if earlier != self._writer.fileno():
            self._earlier = earlier

    def _listen(self, reader: socket.socket) -> None:
        while numbers := reader.recv(64):
            if signal.SIGINT in numbers:
                self._on_interrupt()
            if self._earlier >= 0:
                with contextlib.suppress(OSError):
                    os.write(self._earlier, numbers)
