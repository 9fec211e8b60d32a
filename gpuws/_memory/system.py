"""What the operating system has given this process, and will still give it: RAM, mappings, descriptors."""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from .._errors import OutOfMemory
from .._units import MiB, format_size

if sys.platform != "win32":
    import resource

_SPARE_DESCRIPTORS = 64
_NO_LIMIT = 1 << 60
_RAM_CHECK_BYTES = 32 * MiB  # Reading the limits costs more than making a smaller array.
_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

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


def _read(path: Path | str) -> str:
    # This makes fewer system calls than `open`. After each one, a thread must wait for the GIL again.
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


def available_ram(membership: Path = _MEMBERSHIP, mount: Path = _MOUNT) -> int:
    """Bytes that can be taken without swapping and without passing a cgroup's limit."""
    return max(min([int(load_psutil().virtual_memory().available), *_cgroup_rooms(membership, mount)]), 0)


def total_ram() -> int:
    """The most that this process could ever have."""
    limits = (int(_read(directory / files[0])) for directory, files in _limited_cgroups(_MEMBERSHIP, _MOUNT))
    return min([machine_ram(), *limits])


def machine_ram() -> int:
    if sys.platform == "linux":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(load_psutil().virtual_memory().total)


def load_psutil() -> Any:
    """It is slow to import, and not needed for loading the extension."""
    import psutil

    return psutil


def require_ram(nbytes: int) -> None:
    # Linux grants any request and kills the process later, so the check has to come first.
    if nbytes >= _RAM_CHECK_BYTES and nbytes > (available := available_ram()):
        raise OutOfMemory(f"{format_size(nbytes)} is more than the {format_size(available)} of RAM available.")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def libc() -> ctypes.CDLL:
    """For what Python's mmap cannot do: map at a given address, do without a second descriptor, lock."""
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.restype = ctypes.c_void_p
    library.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    for function in (library.munmap, library.mlock, library.munlock):
        function.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return library


def access_to(address: int, nbytes: int) -> Literal["none", "read", "write"]:
    """What this process may do with all of a range. Only Linux tells; elsewhere it is taken on trust."""
    if sys.platform != "linux":
        return "write"
    end, writable = address + nbytes, True
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions = line.split(maxsplit=2)[:2]
        low, high = (int(bound, 16) for bound in span.split(b"-"))
        if low <= address < high and permissions.startswith(b"r"):
            address, writable = high, writable and b"w" in permissions
            if address >= end:
                return "write" if writable else "read"
    return "none"


def absolute_path(path: str) -> str:
    """`os.path.abspath` is wrong about ".." after a link. Later links stay, as they may be pointed elsewhere."""
    parts = Path(path).parts if ".." in path else ()
    cut = max((number for number, part in enumerate(parts, 1) if part == ".."), default=0)
    return os.path.abspath(Path(os.path.realpath(Path(*parts[:cut])), *parts[cut:]) if cut else path)


def file_version(facts: os.stat_result) -> tuple[int, int, int]:
    return facts.st_ino, facts.st_size, facts.st_mtime_ns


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


def read_and_close(descriptor: int) -> bytes:
    """Read a whole file without using the position, which other processes that hold the descriptor share."""
    try:
        with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as contents:
            return contents[:]
    finally:
        os.close(descriptor)


def return_free_heap() -> None:
    """glibc keeps what small allocations have freed, such as a model's tensors, until it is asked."""
    if trim := getattr(ctypes.pythonapi, "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def private_ram() -> int:
    """The resident memory that this process shares with no other."""
    if sys.platform != "linux":
        return int(load_psutil().Process().memory_info().rss)
    _, resident, shared, *_ = _read("/proc/self/statm").split()  # This runs for every cell, and psutil is slower.
    return (int(resident) - int(shared)) * mmap.PAGESIZE
