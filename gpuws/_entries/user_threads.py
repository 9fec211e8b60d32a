"""Finding the threads that might touch an array while its address is unmapped."""

import re
import sys
import threading
from collections.abc import Iterator
from types import FrameType

from .._process import THREAD_PREFIX
from .entry import Namespace

_SHELL_PACKAGES = re.compile(r"(ipykernel|IPython|zmq|debugpy|_?pydevd?\w*|prompt_toolkit)(\.|$)")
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


def notebook_frames(namespace: Namespace, thread: threading.Thread | None = None) -> Iterator[FrameType]:
    """The frames of the user's notebook code that a thread (by default this one) is in, innermost first."""
    frame = sys._getframe(1) if thread is None else sys._current_frames().get(thread.ident or 0)
    while frame is not None:
        if frame.f_globals is namespace:
            yield frame
        frame = frame.f_back


def _serves_the_shell(thread: threading.Thread, namespace: Namespace) -> bool:
    if any(notebook_frames(namespace, thread)):  # A subshell, or the one that runs cells.
        return False
    target = getattr(thread, "_target", None)
    modules = (type(thread).__module__, getattr(target, "__module__", None) or "")
    return any(map(_SHELL_PACKAGES.match, modules)) or bool(getattr(thread, "is_pydev_daemon_thread", False))


def other_user_threads(namespace: Namespace | None) -> list[threading.Thread]:
    """The running Python threads, other than this one, that belong to the user or to a library."""
    return [
        thread
        for thread in threading.enumerate()
        if thread is not threading.current_thread()
        and not thread.name.startswith(THREAD_PREFIX)
        and not type(thread).__module__.startswith(_HARMLESS_MODULES)
        and not (namespace is not None and _serves_the_shell(thread, namespace))
        and not _is_idle_worker(thread)
    ]
