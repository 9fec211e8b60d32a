"""Finding the threads that might touch an array while its address is unmapped."""

import sys
import threading

from .._process import THREAD_PREFIX
from .frontend import Frontend

_HARMLESS_MODULES = ("tqdm.",)
_SERVING_LOOPS = ("zarr_io", "fsspecIO")  # Event loops that stay for good, and work only while a caller waits.


def _is_idle_worker(thread: threading.Thread) -> bool:
    """A pool's worker that waits for a task does nothing until some other thread gives it one."""
    frame = sys._current_frames().get(thread.ident or 0)
    if frame is None:
        return True
    if thread.name in _SERVING_LOOPS:
        return frame.f_globals.get("__name__") == "selectors"
    return frame.f_code.co_name == "_worker" and frame.f_globals.get("__name__") == "concurrent.futures.thread"


def other_user_threads(frontend: Frontend) -> list[threading.Thread]:
    """The running Python threads, other than this one, that belong to the user or to a library."""
    return [
        thread
        for thread in threading.enumerate()
        if thread is not threading.current_thread()
        and not thread.name.startswith(THREAD_PREFIX)
        and not type(thread).__module__.startswith(_HARMLESS_MODULES)
        and not frontend.owns_thread(thread)
        and not _is_idle_worker(thread)
    ]
