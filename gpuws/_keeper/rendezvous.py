"""Finding this user's keeper, and starting it."""

import binascii
import contextlib
import os
import socket
import stat
import subprocess
import sys
from pathlib import Path

from . import protocol


class Unavailable(Exception):
    """There can be no keeper. The message says why."""


def standard_runtime_dirs() -> list[str]:
    """The first exists only while the user is logged in."""
    # Not XDG_RUNTIME_DIR or TMPDIR: they differ between a terminal and a Jupyter service, and both
    # have to find the same keeper.
    return [f"/run/user/{os.geteuid()}", "/tmp"] if sys.platform == "linux" else ["/tmp"]


def default_runtime_dir() -> str:
    *better, last = standard_runtime_dirs()
    return next((directory for directory in better if os.access(directory, os.W_OK)), last)


def keeper_directory(runtime_dir: str) -> str:
    return os.path.join(os.path.abspath(os.path.expanduser(runtime_dir)), f"gpuws-{os.geteuid()}")


def keeper_directories(runtime_dir: str) -> list[str]:
    """Where the keeper may be, best first. The standard places stand for each other, as logins change the default."""
    own, standard = keeper_directory(runtime_dir), list(map(keeper_directory, standard_runtime_dirs()))
    return standard if own in standard else [own]


def usable(directories: list[str]) -> list[str]:
    """Without those of a login that has ended."""
    *better, last = directories
    return [*(directory for directory in better if os.access(os.path.dirname(directory), os.W_OK)), last]


def present_directory(runtime_dir: str) -> str:
    """Where the keeper's socket is, or else where it would go."""
    directories = usable(keeper_directories(runtime_dir))
    return next((d for d in directories if os.path.exists(os.path.join(d, protocol.SOCKET_NAME))), directories[0])


def recovery_address(directories: list[str]) -> bytes:
    """An abstract socket, which no cleaner can remove. Having no permissions either, it carries no messages."""
    return b"\0gpuws-%d-%08x" % (os.geteuid(), binascii.crc32(os.fsencode(directories[-1])))


def make_private(directory: str) -> int:
    """Return a descriptor of the directory, which is made if it is missing."""
    os.makedirs(directory, mode=0o700, exist_ok=True)
    return _open_private(directory)


def _open_private(directory: str) -> int:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    facts = os.fstat(descriptor)
    if facts.st_uid != os.geteuid():
        problem = f"belongs to user {facts.st_uid}"
    elif stat.S_IMODE(facts.st_mode) & 0o077:
        problem = f"is open to other users (mode {stat.S_IMODE(facts.st_mode):04o}, not 0700)"
    else:
        return descriptor
    os.close(descriptor)
    raise Unavailable(f"{directory} {problem}")


def connect(runtime_dir: str) -> socket.socket | None:
    """Connect to the keeper, or return None if none is listening."""
    directories = keeper_directories(runtime_dir)
    for directory in directories:
        try:
            if connection := _connect_in(directory):
                return connection
        except Unavailable:
            if directory == usable(directories)[0]:  # A flaw matters only where a keeper would start.
                raise
    return None


def _connect_in(directory: str) -> socket.socket | None:
    descriptor = connection = None
    try:
        descriptor = _open_private(directory)
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        # Through the descriptor, the address is short and names the very directory that was checked.
        connection.connect(f"/proc/self/fd/{descriptor}/{protocol.SOCKET_NAME}")
        _, uid = protocol.peer_credentials(connection)
        if uid != os.geteuid():
            raise Unavailable(f"the process listening in {directory} belongs to user {uid}")
        connected, connection = connection, None
        return connected
    except (FileNotFoundError, ConnectionRefusedError):
        return None
    except OSError as error:
        raise Unavailable(f"cannot use {directory}: {error.strerror}") from None
    finally:
        protocol.close_descriptor(descriptor)
        if connection is not None:
            connection.close()


def ask_for_recovery(runtime_dir: str) -> socket.socket | None:
    """Ask a keeper that has lost its socket to make a new one. It hangs up once it has. None if no keeper hears."""
    recovery = socket.socket(socket.AF_UNIX)
    recovery.setblocking(False)
    with contextlib.suppress(OSError):
        recovery.connect(recovery_address(keeper_directories(runtime_dir)))
        if protocol.peer_credentials(recovery)[1] == os.geteuid():
            return recovery
    recovery.close()
    return None


def launch(runtime_dir: str) -> "subprocess.Popen[bytes]":
    """Start a process that exits once a keeper is listening, or at once if another holds the lock."""
    directories = keeper_directories(runtime_dir)
    directory = usable(directories)[0]
    try:
        os.close(make_private(directory))
        return subprocess.Popen(
            [sys.executable, "-E", "-S", "-m", "_keeper.server", *directories],
            cwd=Path(__file__).parents[1],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        raise Unavailable(f"cannot use {directory}: {error.strerror}") from None
