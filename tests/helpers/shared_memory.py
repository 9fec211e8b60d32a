"""What Linux says that certain processes hold of shared memory. Other programs do not disturb this count."""

import contextlib
import os
from pathlib import Path

_NAMES = ("/memfd:", "/dev/shm/", "/dev/zero (deleted)")  # The last is an anonymous shared mapping.


def processes_naming(text):
    """The processes that were started with `text` in their environment or arguments. This finds orphans too."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if any(os.fsencode(text) in Path(f"/proc/{pid}/{part}").read_bytes() for part in ("environ", "cmdline")):
                found.append(int(pid))
    return found


def held_by(pids):
    """The bytes of every piece of shared memory that one of these has open or mapped, each counted once."""
    sizes = {}
    for pid in pids:
        with contextlib.suppress(OSError):  # The process has ended.
            for inode, size in (*_mapped(pid), *_open(pid)):
                sizes[inode] = max(size, sizes.get(inode, 0))
    return sum(sizes.values())


def _mapped(pid):
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        if any(name in line for name in _NAMES):
            span, _, offset, _, inode, _ = line.split(None, 5)
            start, end = (int(address, 16) for address in span.split("-"))
            size = int(offset, 16) + end - start
            with contextlib.suppress(OSError):  # Only root may ask for the size of the whole file.
                size = os.stat(f"/proc/{pid}/map_files/{start:x}-{end:x}").st_size
            yield int(inode), size


def _open(pid):
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):  # The descriptor has been closed.
            if os.readlink(link).startswith(_NAMES):
                status = link.stat()
                yield status.st_ino, status.st_size
