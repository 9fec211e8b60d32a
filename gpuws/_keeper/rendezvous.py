"""Finding this user's keeper, and starting it."""

import os
import socket
import stat
import subprocess
import sys
from pathlib import Path

from . import protocol


class Unavailable(Exception):
    """There can be no keeper. The message says why."""


def default_runtime_dir() -> str:
    # Not XDG_RUNTIME_DIR or TMPDIR: they differ between a terminal and a Jupyter service, and both
    # have to find the same keeper.
    standard = f"/run/user/{os.geteuid()}" if sys.platform == "linux" else ""
    return standard if os.access(standard, os.W_OK) else "/tmp"


def keeper_directory(runtime_dir: str) -> str:
    return os.path.join(os.path.abspath(os.path.expanduser(runtime_dir)), f"gpuws-{os.geteuid()}")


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
    directory = keeper_directory(runtime_dir)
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


def launch(runtime_dir: str) -> "subprocess.Popen[bytes]":
    """Start a process that exits once a keeper is listening, or at once if another holds the lock."""
    directory = keeper_directory(runtime_dir)
    try:
        os.makedirs(directory, mode=0o700, exist_ok=True)
        os.close(_open_private(directory))
        return subprocess.Popen(
            [sys.executable, "-E", "-S", "-m", "_keeper.server", directory],
            cwd=Path(__file__).parents[1],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        raise Unavailable(f"cannot use {directory}: {error.strerror}") from None
