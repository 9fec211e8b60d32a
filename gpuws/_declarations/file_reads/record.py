"""Turning what a watch saw into the stamps that an entry records."""

import collections
import contextlib
import fnmatch
import glob
import itertools
import os
import time
from collections.abc import Iterable, Iterator

from ..._entries import file_stamps
from ..._entries.file_stamps import (
    ABSENT,
    FILES,
    LISTING,
    PATTERN,
    SQLITE_LOG,
    TREE,
    UNSTEADY,
    Stamper,
    key_for,
    suffix_of,
)
from ..._errors import Error
from . import native_reads
from .native_reads import Use
from .watch import FileWatch, paths_among

_MOST_KEYS = 1000  # A record of each file in a large data set would be too much for the keeper.
_MANY_IN_A_DIRECTORY = 100
_MOST_SUFFIXES = 16  # Names such as `0.17` have countless suffixes, and then all names count.
_MOST_UNSTEADY = 16
# inotify does not say who opened a file, and editors, terminals and child processes open these. SQLite's readers write
# to the last.
_NOT_READ_AS_DATA = (".ipynb", ".py", ".pyc", ".so", ".log", ".out", "-shm")
_NO_RESULTS = (*_NOT_READ_AS_DATA, SQLITE_LOG, "-journal")
_CLOCK_TICK_SECONDS = 0.01

Directories = dict[str, set[str]]  # For each key, the suffixes of the names that count. No suffixes means all.


def stamps_of(watch: FileWatch, texts: Iterable[str], without_written: bool) -> dict[str, str]:
    """Of what has been read so far. `texts` are those in the code and its inputs."""
    with watch.so_far() as seen:
        return _stamps(seen, texts, without_written)


@contextlib.contextmanager
def written_paths(watch: FileWatch) -> Iterator[set[str]]:
    """The absolute paths written so far, but for logs. Within the block, Python may read them unseen."""
    with watch.so_far() as seen:
        uses = seen.native.files.items() if seen.native else ()
        natively = {seen.absolute(path) for path, use in uses if use.was_written and not path.endswith(_NO_RESULTS)}
        natively -= set(map(seen.absolute, seen.opened))  # A write to one of these was another program's.
        written = {*itertools.filterfalse(seen.is_ignored, natively), *map(seen.absolute, seen.written | seen.updated)}
        yield written - set(map(seen.absolute, seen.logs))


def _stamps(watch: FileWatch, texts: Iterable[str], without_written: bool) -> dict[str, str]:
    stamper = Stamper()
    uses = {watch.absolute(path): use for path, use in watch.native.files.items()} if watch.native else {}
    read_natively = _read_natively(watch, uses)
    files = _files(watch, stamper, uses, [*watch.used, *_named_files(watch, uses, texts), *read_natively])
    directories = _directories(watch, files, read_natively)
    if without_written:
        _leave_out_written(watch, uses, files, directories)
    unsteady = [path for path, stamp in files.items() if stamp == UNSTEADY][:_MOST_UNSTEADY]
    _gather_into_directories(files, directories)
    stamps = files | dict.fromkeys(unsteady, UNSTEADY)
    for key, suffixes in directories.items():
        stamps[key] = stamper.directory(key, suffixes if len(suffixes) <= _MOST_SUFFIXES else ()) or ABSENT
    _outlast_the_tick(stamper)
    return dict(sorted(stamps.items()))


def watched_stamps(paths: Iterable[str]) -> dict[str, str]:
    """For `--watch`. Call before the evaluation, so that a change during it is noticed next time."""
    stamper, stamps = Stamper(), {}
    for path in paths:
        key = key_for(path, TREE) if os.path.isdir(path) else path
        if (stamp := stamper.directory(key) if key.endswith("/") else stamper.file(key)) is None:
            raise Error(f"There is no file or directory {path!r} to watch. Check the path, or make it first.")
        stamps[key] = stamp
    _outlast_the_tick(stamper)
    return stamps


def _outlast_the_tick(stamper: Stamper) -> None:
    """File times advance in ticks, and a second write within the same tick would leave the same stamp."""
    age = time.time() - stamper.newest_change / 1e9
    if 0 <= age < _CLOCK_TICK_SECONDS:
        time.sleep(_CLOCK_TICK_SECONDS - age)


def _read_natively(watch: FileWatch, uses: dict[str, Use]) -> list[str]:
    """What inotify saw read, but for Python's own reads."""
    if watch.native is None or not uses:
        return []
    by_python = set(map(watch.absolute, [*watch.opened, *watch.opened_by_machinery]))
    return [
        path
        for path, use in watch.native.files.items()
        if use.was_read and watch.absolute(path) not in by_python
        if not (os.path.basename(path)[0] == "." or path.endswith(_NOT_READ_AS_DATA) or watch.is_ignored(path))
    ]


def _named_files(watch: FileWatch, uses: dict[str, Use], texts: Iterable[str]) -> list[str]:
    """A file that is named counts unless it was surely not read. A config also names the files that training writes."""
    watched = set(map(watch.absolute, watch.native.watched)) if watch.native else set()
    counted: list[str] = []
    untouched: list[str] = []
    for path in paths_among(texts) - watch.opened.keys():
        if (os.path.isfile(path) or path.endswith(SQLITE_LOG)) and not watch.is_ignored(path):
            real = os.path.realpath(path)
            is_untouched = os.path.dirname(real) in watched and real not in uses and not path.endswith(SQLITE_LOG)
            (untouched if is_untouched else counted).append(path)
    # A buffer or a mapping from an earlier cell is read with no event.
    held = {*native_reads.open_files(), *native_reads.mapped_files()} if untouched else set()
    return counted + [path for path in untouched if os.path.realpath(path) in held]


def _files(watch: FileWatch, stamper: Stamper, uses: dict[str, Use], maybe_read: list[str]) -> dict[str, str]:
    """What the evaluation wrote counts only if it went on to read it, and then as it is now."""
    written = {*map(watch.absolute, watch.written), *(path for path, use in uses.items() if use.was_written_first)}
    stamps = {
        path: found
        for path, found in watch.looked_for.items()
        if watch.absolute(path) not in written and (found == ABSENT or os.path.lexists(path))
    }
    for path in maybe_read:
        use = uses.get(absolute := watch.absolute(path), Use())
        if path.endswith(SQLITE_LOG):
            stamps[path] = stamper.file(path) or ABSENT
        elif (absolute not in written or use.was_read) and (now := stamper.file(path)) is not None:
            stamps[path] = UNSTEADY if use.changed_after_reading else now
    for path, before in watch.opened.items():
        if (now := stamper.file(path)) is not None:
            stamps[path] = now if before in (now, None) else UNSTEADY
        elif before is None and watch.absolute(path) not in written and not os.path.lexists(path):
            stamps[path] = ABSENT  # As a chunk of a Zarr array is, until it is first written.
    return stamps


def _leave_out_written(watch: FileWatch, uses: dict[str, Use], files: dict[str, str], directories: Directories) -> None:
    """With the listings that such a file is in, as a Trainer lists its checkpoints."""
    written = set(map(watch.absolute, watch.written | watch.updated))
    only_read = set(map(watch.absolute, watch.opened)) - written  # A write to one of these was another program's.
    written |= {path for path, use in uses.items() if use.was_written and path not in only_read}
    written |= {path.removesuffix(SQLITE_LOG) for path in written}
    for path in [path for path in files if watch.absolute(path.removesuffix(SQLITE_LOG)) in written]:
        del files[path]
    steps = {step for path in written for _, step in _ancestors(path)}
    for key, suffixes in list(directories.items()):
        place, kind = file_stamps.split(key)
        pattern = watch.absolute(place) if kind == PATTERN else f"{glob.escape(watch.absolute(place))}/*"
        types = suffixes - {file_stamps.BY_PATHLIB}
        if any(not types or suffix_of(step) in types for step in fnmatch.filter(steps, pattern)):
            del directories[key]


def _parent(path: str) -> str:
    directory, slash, _ = path.rpartition("/")  # `os.path.dirname` is slow enough to matter for a data set.
    return directory or slash or "."


def _ancestors(path: str) -> Iterator[tuple[str, str]]:
    """Each directory on the way to a path, nearest first, with the step that is taken from it."""
    while os.path.basename(path) not in ("", ".", ".."):
        yield _parent(path), path
        path = _parent(path)


def _suffixes_followed(paths: Iterable[str]) -> Directories:
    """For each directory, the types of the names in it that led to one of these files."""
    followed: Directories = collections.defaultdict(set)
    for path in paths:
        for directory, step in _ancestors(path):
            if suffix_of(step) in followed[directory]:
                break
            followed[directory].add(suffix_of(step))
    return dict(followed)


def _directories(watch: FileWatch, files: dict[str, str], read_natively: list[str]) -> Directories:
    found: Directories = {key_for(root, TREE): set() for root in watch.trees}
    if (native := watch.native) is not None:
        # Another process may have listed a directory, so that counts only if native code went on to read there.
        followed = _suffixes_followed(read_natively)
        found |= {key_for(directory, LISTING): followed[directory] for directory in native.listed & followed.keys()}
        found |= {key_for(root, TREE): set() for root in native.partly_watched if root in followed}
        if native.has_lost_events:
            found |= {key_for(directory, FILES): set() for directory in filter(os.path.isdir, native.watched)}
    listings = {key_for(directory, LISTING): directory for directory in watch.listed}
    listings |= {key_for(pattern, PATTERN): pattern for pattern in watch.patterns}
    # All sorts of files come and go beside a notebook, so of everything there, only the types that were read count.
    everything_here = set(map(watch.absolute, (".", "*", "*.*", "**", "**/*")))
    for key, path in listings.items():
        found[key] = _types_read(watch, files, read_natively) if watch.absolute(path) in everything_here else set()
        if watch.patterns.get(path):
            found[key].add(file_stamps.BY_PATHLIB)
    return found


def _types_read(watch: FileWatch, files: dict[str, str], read_natively: list[str]) -> set[str]:
    """The suffixes of the files that were read, and of the names in the working directory that led to them."""
    read = [path for path in (*watch.opened, *watch.used, *read_natively) if files.get(path, ABSENT) != ABSENT]
    return _suffixes_followed(map(watch.absolute, read)).get(watch.absolute("."), set()).union(map(suffix_of, read))


def _gather_into_directories(files: dict[str, str], directories: Directories) -> None:
    """While there are too many keys, let a directory that has many stand for them, deepest first."""
    if len(files) + len(directories) <= _MOST_KEYS:
        return
    below: dict[str, list[str]] = collections.defaultdict(list)
    for key in (*files, *directories):
        below[_parent(_place_of(key))].append(key)
    roots = {*below, *(directory for root in below for directory, _ in _ancestors(root))}
    for root in sorted(roots, key=lambda root: (root == ".", -len(root), root)):
        keys = below[root]
        is_bounded = os.path.basename(root) not in ("", "..")  # Never the whole file system, or all that lies above.
        if is_bounded and len(keys) > _MANY_IN_A_DIRECTORY and len(files) + len(directories) > _MOST_KEYS:
            keys = [_gather(root, keys, files, directories)]
        if is_bounded and root != ".":
            below[_parent(root)] += keys


def _place_of(key: str) -> str:
    if not key.endswith("/"):
        return key
    path, kind = file_stamps.split(key)
    return file_stamps.root_of_pattern(path) if kind == PATTERN else path


def _gather(root: str, keys: list[str], files: dict[str, str], directories: Directories) -> str:
    paths = [key for key in keys if key in files and key.rpartition("/")[2][0] != "."]
    inner = {key: directories.pop(key) for key in dict.fromkeys(keys) if key in directories}
    is_flat = not inner and all(_parent(path) == root for path in paths)
    has_all_names = any(not suffixes or key.endswith(PATTERN) for key, suffixes in inner.items())
    for path in paths:
        del files[path]
    key = key_for(root, FILES if is_flat else TREE)
    is_whole = has_all_names or directories.get(key) == set()
    directories[key] = set() if is_whole else set(map(suffix_of, paths)).union(*inner.values())
    return key
