"""Knowing a notebook's file by what it is, and not by what it is called. Nothing is written to it.

Jupyter and VS Code save in place, so a file keeps its inode through saves, renames and moves, and a copy has another. A
new file may be given a deleted one's inode, so the time of birth counts too.
"""

import contextlib
import ctypes
import os
import struct
import sys
import time
import weakref
from typing import NamedTuple

from .._memory import system

_AT_EMPTY_PATH, _AT_STATX_DONT_SYNC = 0x1000, 0x4000
_STATX_INO, _STATX_BTIME = 0x100, 0x800
_STATX = struct.Struct("=I28xQ40xqI164x")  # The mask, the inode, and the birth in seconds and nanoseconds.
_REPLACING_SECONDS = 2.0  # A file that comes later than this after a deletion is another notebook.
_HANDLE = struct.Struct("=Ii128s")  # Its length, its type and its bytes.


class _Birth(NamedTuple):
    inode: int
    nanoseconds: int


def _birth(descriptor: int, flags: int = 0) -> _Birth | None:
    answer, statx = ctypes.create_string_buffer(_STATX.size), getattr(system.libc(), "statx", None)
    if statx is None or statx(descriptor, b"", _AT_EMPTY_PATH | flags, _STATX_INO | _STATX_BTIME, answer):
        return None
    mask, inode, seconds, nanoseconds = _STATX.unpack(answer.raw)
    return _Birth(inode, seconds * 10**9 + nanoseconds) if mask & _STATX_BTIME and seconds else None


def _identity(descriptor: int, flags: int = 0) -> str | None:
    """It leaves out the device's number, which a reboot may change."""
    if birth := _birth(descriptor, flags):
        return f"inode {birth.inode} born {birth.nanoseconds}"
    # NFS may record no birth, but its handles tell apart the files that have had one inode.
    handle = ctypes.create_string_buffer(_HANDLE.pack(128, 0, b""), _HANDLE.size)
    if system.libc().name_to_handle_at(descriptor, b"", handle, ctypes.byref(ctypes.c_int()), _AT_EMPTY_PATH):
        return None
    length, _, contents = _HANDLE.unpack(handle.raw)
    return f"handle {contents[:length].hex()}"


class NotebookFile:
    """Follows the file that is now at `path`. `identity` is None if there is none, or its file system cannot tell."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.identity: str | None = None
        self._descriptor: int | None = None
        self._real_path = ""
        self._missing_since: float | None = None
        self._close: weakref.finalize[[int], NotebookFile] | None = None
        self._open()

    def _open(self) -> None:
        if sys.platform == "linux" and os.path.isabs(self.path):
            with contextlib.suppress(OSError, ValueError):
                descriptor = os.open(self.path, os.O_PATH)
                self.forget()
                self._descriptor, self._close = descriptor, weakref.finalize(self, os.close, descriptor)
                self._close.atexit = False  # gpuws's own exit handler still needs it.
                self._real_path = os.readlink(f"/proc/self/fd/{descriptor}")
                self.identity, self._missing_since = _identity(descriptor), None

    def forget(self) -> None:
        """The file at `path` is not, or no longer, the notebook."""
        close, self._close, self._descriptor, self.identity = self._close, None, None, None
        if close is not None:
            close()

    def is_newer_than(self, moment: float) -> bool:
        if self._descriptor is None:
            return False
        birth = _birth(self._descriptor)
        return (birth.nanoseconds / 1e9 if birth else os.fstat(self._descriptor).st_ctime) > moment

    def follow(self) -> None:
        """Notice a rename, or that git or an editor has put a new file in its place. Asks only the system's cache."""
        if self._descriptor is None or self.identity is None:
            return
        now = os.readlink(f"/proc/self/fd/{self._descriptor}")
        if os.path.splitext(now)[1] != os.path.splitext(self._real_path)[1]:  # It is "(deleted)", or now a backup.
            self._missing_since = self._missing_since or time.monotonic()
            if time.monotonic() < self._missing_since + _REPLACING_SECONDS:
                self._open()
            return
        self._missing_since = None
        if now != self._real_path:
            self.path = self._real_path = now
        self.identity = _identity(self._descriptor, _AT_STATX_DONT_SYNC)  # In a container, the first save changes it.
