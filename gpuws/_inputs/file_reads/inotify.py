"""The process's one inotify instance. A user has few of them, and closing one takes milliseconds."""

import contextlib
import ctypes
import os
import select
import struct
import threading
import time
from collections.abc import Callable, Iterator

from ..._process import THREAD_PREFIX, collection_paused, in_forked_child, lasting_state, once

ACCESS, MODIFY, CLOSE_WRITE, CLOSE_NOWRITE, OPEN, MOVED_TO, CREATE = 0x1, 0x2, 0x8, 0x10, 0x20, 0x80, 0x100
OVERFLOW, IS_DIRECTORY = 0x4000, 0x40000000

_WANTED = ACCESS | MODIFY | CLOSE_WRITE | CLOSE_NOWRITE | OPEN | MOVED_TO | CREATE
_HEADER = struct.Struct("iIII")
_BATCH_SECONDS = 0.01  # The kernel queues 16,384 events, and merges repeats while they wait.
_KEY = "inotify"

Listener = Callable[[int, int, str], None]  # The watch's number, the event's flags, and a name in the directory.


class Inotify:
    def __init__(self, libc: ctypes.CDLL, descriptor: int) -> None:
        self.lock = threading.RLock()  # Held while listeners are called.
        self.descriptor = descriptor
        self._libc = libc
        self._listeners: list[Listener] = []
        self._watches: set[int] = set()
        self._buffer = ctypes.create_string_buffer(1 << 16)
        threading.Thread(target=self._keep_draining, name=f"{THREAD_PREFIX}files", daemon=True).start()

    @contextlib.contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """Evaluations may overlap and share watches, so the watches last until the last listener has left."""
        try:
            with self.lock:
                self.drain()
                self._listeners.append(listener)
            yield
        finally:
            with self.lock:
                try:
                    self.drain()
                finally:
                    self._listeners = [other for other in self._listeners if other != listener]
                while self._watches and not self._listeners:
                    self._libc.inotify_rm_watch(self.descriptor, self._watches.pop())
                self.drain()

    def add(self, path: str) -> int | None:
        """The watch's number, which two paths to one file share. None if the system refuses."""
        number: int = self._libc.inotify_add_watch(self.descriptor, os.fsencode(path), _WANTED)
        if number < 0:
            return None
        self._watches.add(number)
        return number

    def drain(self) -> None:
        with self.lock:
            while events := self._read():
                position = 0
                while position < len(events) and self._listeners:
                    number, flags, _, length = _HEADER.unpack_from(events, position)
                    position += _HEADER.size + length
                    name = os.fsdecode(events[position - length : position].rstrip(b"\0"))
                    for listener in self._listeners:
                        listener(number, flags, name)

    def _read(self) -> bytes:
        # Through PyDLL the GIL is kept. Otherwise each read would wait for it behind a busy evaluation.
        length = self._libc.read(self.descriptor, self._buffer, ctypes.c_size_t(len(self._buffer)))
        return bytes(memoryview(self._buffer)[:length]) if length > 0 else b""

    def _keep_draining(self) -> None:
        """Between evaluations there are no watches, so this sleeps."""
        poller = select.poll()
        poller.register(self.descriptor, select.POLLIN)
        while poller.poll()[0][1] == select.POLLIN:
            time.sleep(_BATCH_SECONDS)
            with collection_paused():  # A collection would run the user's finalizers on this thread.
                self.drain()


def _open() -> Inotify | None:
    try:
        libc = ctypes.PyDLL(None)
        descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    except (AttributeError, OSError, TypeError):  # This is not Linux.
        return None
    if descriptor < 0:
        return None
    if not _reports_reads(libc, descriptor):
        os.close(descriptor)
        return None
    once("inotify at fork", lambda: in_forked_child(_leave_to_parent))
    return Inotify(libc, descriptor)


def _reports_reads(libc: ctypes.CDLL, descriptor: int) -> bool:
    """A sandbox's kernel may accept the calls and report nothing."""
    path = os.path.dirname(os.__file__)
    if (number := libc.inotify_add_watch(descriptor, os.fsencode(path), OPEN)) < 0:
        return False
    try:
        os.close(os.open(os.__file__, os.O_RDONLY))
        return bool(os.read(descriptor, 1 << 16))
    except OSError:
        return False
    finally:
        libc.inotify_rm_watch(descriptor, number)


def _leave_to_parent() -> None:
    """A child that read from the shared queue would take the parent's events."""
    if (inherited := lasting_state().pop(_KEY, None)) is not None:
        os.close(inherited.descriptor)


def instance() -> Inotify | None:
    """None where the system has no inotify, or the user's instances are used up."""
    return once(_KEY, _open)


def is_available() -> bool:
    return instance() is not None
