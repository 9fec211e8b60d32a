"""How much RAM and how many descriptors the operating system will still give this process."""

import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

if sys.platform != "win32":
    import resource

_SPARE_DESCRIPTORS = 64

# For each cgroup version: the limit, the usage, and the memory.stat rows of cache that can be evicted.
_V2_FILES = ("memory.max", "memory.current", ("inactive_file", "active_file"))
_V1_FILES = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))


def _cgroup_rooms(membership: Path, mount: Path) -> Iterator[int]:
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, usage_file, cache_rows = _V1_FILES if controllers else _V2_FILES
        relative = Path(group.lstrip("/"))
        for level in (relative, *relative.parents):  # Any ancestor's limit binds too.
            directory = mount / ("memory" if controllers else "") / level
            try:
                limit = int((directory / limit_file).read_text())
                usage = int((directory / usage_file).read_text())
                rows = dict(row.split() for row in (directory / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # Not mounted here, or the limit is "max".
                continue
            yield limit - usage + sum(int(rows.get(name, 0)) for name in cache_rows)


def available_ram(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> int:
    """Bytes that can be taken without swapping and without passing a cgroup's limit."""
    rooms = [psutil.virtual_memory().available]
    if membership.exists():
        rooms.extend(_cgroup_rooms(membership, mount))
    return max(min(rooms), 0)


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
