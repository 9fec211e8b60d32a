"""The exceptions, and the means to show them without gpuws's own frames."""

import contextlib
import difflib
import functools
import os
import sys
from collections.abc import Callable, Iterable
from traceback import walk_tb
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from ._process import once
from ._units import printable, without_controls

P = ParamSpec("P")
T = TypeVar("T")

_PACKAGE_DIRECTORY = os.path.dirname(__file__) + os.sep


class Error(Exception):
    """gpuws refused something. The message gives the cause and the remedy."""

    __module__ = "gpuws"

    def __str__(self) -> str:
        return without_controls(Exception.__str__(self))  # It may quote a name or a path from anywhere.


if not TYPE_CHECKING:  # An `except` clause written before a reload must still match after it.
    Error = once("Error", lambda: Error)


class OutOfMemory(Error, MemoryError):
    """There is no room, on the device or under `capacity`."""

    __module__ = "gpuws"


if not TYPE_CHECKING:
    OutOfMemory = once("OutOfMemory", lambda: OutOfMemory)


class UnknownName(Error, KeyError):
    """The workspace has no entry of this name."""

    __str__ = Error.__str__  # KeyError would quote the whole message.


def out_of_memory(message: str) -> OutOfMemory:
    """Make an `OutOfMemory` that an `except` for CuPy's own error catches too."""
    cupy_memory = sys.modules.get("cupy.cuda.memory")
    if cupy_memory is None:
        return OutOfMemory(message)

    def combine() -> type[OutOfMemory]:
        members = {
            "__module__": "gpuws",
            "__init__": MemoryError.__init__,
            "__reduce__": lambda error: (out_of_memory, error.args),
        }
        return type("OutOfMemory", (OutOfMemory, cupy_memory.OutOfMemoryError), members)

    return once("CuPy's OutOfMemory", combine)(message)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean ...?" for the nearest choice, or nothing."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {printable(nearest[0])}?" if nearest else ""


def is_own_frame(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE_DIRECTORY)


def _users_frames(traceback: TracebackType | None) -> TracebackType | None:
    kept = []
    while traceback is not None:
        if not is_own_frame(traceback.tb_frame):
            kept.append(traceback)
        traceback = traceback.tb_next
    for link in reversed(kept):
        traceback = TracebackType(traceback, link.tb_frame, link.tb_lasti, link.tb_lineno)
    return traceback


def hide_own_frames(error: BaseException) -> None:
    """Drop gpuws's frames from a refusal or from an error in the user's code.

    Any other exception that gpuws raised itself is a bug, and keeps its frames for the report.
    """
    if isinstance(error, Error):
        error.__context__, error.__suppress_context__ = None, True  # Its frames would keep arrays alive.
    users_frames = _users_frames(error.__traceback__)
    if users_frames is not None or isinstance(error, Error | KeyboardInterrupt):
        # A frame that stays refers to its callers, whose variables would keep half-made arrays alive.
        for frame, _ in walk_tb(error.__traceback__):
            if is_own_frame(frame):
                with contextlib.suppress(RuntimeError):  # It is still running.
                    frame.clear()
        error.__traceback__ = users_frames


def show_message_alone(error: Error) -> Error:
    """Have IPython show no traceback for it."""
    text = f"gpuws.{'OutOfMemory' if isinstance(error, MemoryError) else 'Error'}: {error}"
    vars(error)["_render_traceback_"] = functools.partial(list, [text])
    return error


def public(function: Callable[P, T]) -> Callable[P, T]:
    """Mark an entry point: what it raises shows the caller's frames only."""

    @functools.wraps(function)
    def entry_point(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise  # A bare raise does not add this frame again.

    return entry_point
