"""The sockets at which the keeper listens, and making them again when something has removed them."""

import contextlib
import fcntl
import os
import socket

from . import rendezvous
from .protocol import SOCKET_NAME

_LOCK_NAME = "keeper.lock"
_BACKLOG = 128


class Listener:
    """The socket in one private directory. Making it raises `BlockingIOError` if another keeper is there."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        with contextlib.ExitStack() as undo:
            folder = rendezvous.make_private(directory)
            undo.callback(os.close, folder)
            lock = os.open(_LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o600, dir_fd=folder)
            undo.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with contextlib.suppress(OSError):  # systemd's cleaner passes over a directory that is locked.
                fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
            os.fchdir(folder)  # Relative names keep the socket's address short.
            with contextlib.suppress(FileNotFoundError):
                # This process holds the keeper's lock, so a socket that is still here was left by a dead keeper.
                os.unlink(SOCKET_NAME)
            self.socket = undo.enter_context(socket.socket(socket.AF_UNIX))
            self.socket.bind(SOCKET_NAME)
            listen(self.socket)
            self._socket_file = os.stat(SOCKET_NAME)
            self._held = undo.pop_all()

    def is_in_place(self) -> bool:
        try:
            return os.path.samestat(self._socket_file, os.stat(os.path.join(self.directory, SOCKET_NAME)))
        except OSError:
            return False

    def close(self) -> None:
        if self.is_in_place():
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(self.directory, SOCKET_NAME))
        self._held.close()


def listen(listener: socket.socket) -> None:
    """Clients see the id of the process that last called this."""
    listener.listen(_BACKLOG)
    listener.setblocking(False)


def open_first(directories: list[str]) -> Listener | None:
    for directory in rendezvous.usable(directories):
        with contextlib.suppress(OSError, rendezvous.Unavailable):
            return Listener(directory)
    return None


def open_recovery_socket(directories: list[str]) -> socket.socket | None:
    """None if its address is taken. The keeper then works, but stays lost once its directory is."""
    recovery = socket.socket(socket.AF_UNIX)
    try:
        recovery.bind(rendezvous.recovery_address(directories))
    except OSError:
        recovery.close()
        return None
    listen(recovery)
    return recovery
