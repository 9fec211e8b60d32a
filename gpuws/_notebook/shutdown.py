"""Having a deliberate restart lose nothing, although a cell may be running.

Jupyter interrupts the kernel, and at once asks it to shut down. That request arrives on another thread, while the cell
is still unwinding. SIGTERM follows after 2.5 s, and SIGKILL after 5 s.
"""

import faulthandler
import os
import signal
import sys
import threading
from typing import Any

from .._process import Flag
from .._workspace.runtime import Runtime

_PATIENCE_SECONDS = 4.0


def leave(runtime: Runtime, kernel: Any) -> None:
    """The main thread's event loop does the last recording, since there no cell or task can be halfway through."""
    if not runtime.store.has_kept() or sys.platform != "linux":  # Then nothing is going to wait.
        runtime.leave()
    elif threading.current_thread() is threading.main_thread():  # The cell that called exit() goes on to its end.
        kernel.io_loop.add_callback(_leave_after_recording, runtime)
    else:
        runtime.plugins.native.stop()  # The cell, or the recording, may be waiting for such a kernel.
        try:
            _await_recording(runtime, kernel)
        finally:
            runtime.leave()


def _leave_after_recording(runtime: Runtime) -> None:
    try:
        runtime.record_before_exit()
    finally:
        runtime.leave()


def _await_recording(runtime: Runtime, kernel: Any) -> None:
    recorded = Flag()

    def record() -> None:
        try:
            runtime.record_before_exit()
        finally:
            recorded.set()

    kernel.io_loop.add_callback(record)
    with open(os.devnull, "wb") as nowhere:
        # Only faulthandler can hold SIGTERM off from a thread other than the main one.
        faulthandler.register(signal.SIGTERM, nowhere, all_threads=False)
        try:
            recorded.wait(_PATIENCE_SECONDS)
        finally:
            faulthandler.unregister(signal.SIGTERM)
