"""The files that a run has written. They are not saved with it, so it stands only while they are as it left them."""

import contextlib
import heapq
import os
import pathlib
import sys
import tempfile
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import xxhash

_MOST_FILES = 200  # Whatever wipes a folder of results takes these along.
_TAIL_BYTES = 64 << 10


class Stamp(NamedTuple):
    size: int
    changed_at: float
    tail: str  # A digest of its last bytes, by which a file that has only been added to is known.


def _tail(path: str, size: int) -> str:
    with open(path, "rb") as file:
        file.seek(max(size - _TAIL_BYTES, 0))
        return xxhash.xxh3_64_hexdigest(file.read(min(size, _TAIL_BYTES)))


def _is_result(path: str) -> bool:
    steps = os.path.relpath(path).split(os.sep)
    is_scratch = steps[0] == os.pardir and path.startswith((tempfile.gettempdir() + os.sep, "/dev/shm/"))
    is_hidden = any(step.startswith(".") and step != os.pardir for step in steps)
    return not (is_scratch or is_hidden) and os.path.isfile(path)


def being_overwritten() -> set[str]:
    """Those that the process has open neither to read nor to append, whichever library opened them."""
    if sys.platform != "linux":
        return set()
    import fcntl

    paths = set()
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # It has been closed meanwhile.
            if fcntl.fcntl(int(number), fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND) == os.O_WRONLY:
                paths.add(os.readlink(f"/proc/self/fd/{number}"))
    return set(filter(_is_result, paths))


def stamps(earlier: Mapping[str, Stamp], written: Iterable[str] = ()) -> dict[str, Stamp]:
    """Of those that there are now, by absolute path."""
    found = {}
    others = heapq.nsmallest(4 * _MOST_FILES, set(written) - earlier.keys())
    for path in [*earlier, *filter(_is_result, others)][:_MOST_FILES]:
        with contextlib.suppress(OSError):
            facts = os.stat(path)
            found[path] = Stamp(facts.st_size, facts.st_mtime, _tail(path, facts.st_size))
    return found


def changed(recorded: Mapping[str, Stamp], own_until: float) -> list[str]:
    """A run that was cut short may itself have written to them after its last save, until `own_until`."""
    return [path for path, stamp in recorded.items() if not _stands(path, stamp, own_until)]


def _stands(path: str, old: Stamp, own_until: float) -> bool:
    try:
        facts = os.stat(path)
        if (facts.st_size, facts.st_mtime) == old[:2] or facts.st_mtime <= own_until:
            return True
        return (facts.st_size > old.size or old.size <= _TAIL_BYTES) and _tail(path, old.size) == old.tail
    except OSError:  # Training deletes its older checkpoints, and the folder's time tells when.
        return next(folder for folder in pathlib.Path(path).parents if folder.exists()).stat().st_mtime <= own_until
