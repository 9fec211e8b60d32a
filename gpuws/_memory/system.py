"""How much RAM and how many descriptors the operating system will still give this process."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

if sys.platform != "win32":
    import resource

_SPARE_DESCRIPTORS = 64
_NO_LIMIT = 1 << 60

_Files = tuple[str, str, tuple[str, str]]

# For each cgroup version: the limit, the usage, and the memory.stat rows of cache that can be evicted.
_V2_FILES = ("memory.max", "memory.current", ("inactive_file", "active_file"))
_V1_FILES = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))


@functools.cache
def _limited_cgroups(membership: Path, mount: Path) -> list[tuple[Path, _Files]]:
    """This process's cgroup and its ancestors, where they have a memory limit."""
    found = []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files, relative = _V1_FILES if controllers else _V2_FILES, Path(group.lstrip("/"))
        for level in (relative, *relative.parents):
            directory = mount / ("memory" if controllers else "") / level
            with contextlib.suppress(OSError, ValueError):  # Not mounted here, or the limit is "max".
                if int(_read(directory / files[0])) < _NO_LIMIT:
                    found.append((directory, files))
    return found


def _read(path: Path) -> str:
    # Fewer system calls than `open`. Each costs a thread its turn behind a busy interpreter.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 1 << 16).decode()
    finally:
        os.close(descriptor)


def _cgroup_rooms(membership: Path, mount: Path) -> Iterator[int]:
    for directory, (limit_file, usage_file, cache_rows) in _limited_cgroups(membership, mount):
        with contextlib.suppress(OSError, ValueError):
            rows = dict(row.split() for row in _read(directory / "memory.stat").splitlines())
            evictable = sum(int(rows.get(name, 0)) for name in cache_rows)
            yield int(_read(directory / limit_file)) - int(_read(directory / usage_file)) + evictable


def available_ram(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> int:
    """Bytes that can be taken without swapping and without passing a cgroup's limit."""
    return max(min([psutil.virtual_memory().available, *_cgroup_rooms(membership, mount)]), 0)


def descriptor_limit() -> int | None:
    if sys.platform == "win32":
        return None
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def can_spare(descriptor: int) -> bool:
    """Whether holding on to a new descriptor leaves enough for the user's own files."""
    limit = descriptor_limit()
    # The system hands out the lowest free number, so every lower one is taken.
    return limit is None or descriptor < limit - _SPARE_DESCRIPTORS
