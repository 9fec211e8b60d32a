"""Stamps that tell when a file, a directory's listing or a whole tree has changed.

A record maps keys to stamps, and the end of a key says what it covers:

    data/x.npy    the file's size and modification time, and what it is a link to
    data/         the names in the directory
    data/*/       those names, and the stamps of those files
    data/**/      the same, at any depth

A directory's stamp ends with the suffixes of the names that count. If it has none, all names count.
"""

import os
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import xxhash

LISTING, FILES, TREE = "/", "/*/", "/**/"
ABSENT = "absent"
UNSTEADY = "changed while it was read"  # It equals no stamp, so the next run rebuilds.
UNSEEN = "unseen"  # Some of what was read under this directory could not be followed.

_MOST_SUFFIXES = 16
_LINK = " -> "
_NEVER_DATA = frozenset({".git", ".ipynb_checkpoints", "__pycache__", ".DS_Store", ".virtual_documents"})
_ZARR_METADATA = ("zarr.json", ".zarray")
_NOTEBOOK = ".ipynb"  # Saving the notebook must change nothing.


def file_stamp(path: str) -> str | None:
    try:
        facts = os.stat(path)
    except (OSError, ValueError):
        return None
    return _size_and_time(facts)


def _size_and_time(facts: os.stat_result) -> str | None:
    return f"{facts.st_size} {facts.st_mtime_ns}" if stat.S_ISREG(facts.st_mode) else None


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(text))


def is_hub_reference(path: str) -> bool:
    """Hugging Face's cache says in such a file which revision a branch is at, and often writes it again unchanged."""
    return "/refs/" in path and "/models--" in path


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)  # It may be a named pipe.


class Stamper:
    """Stamps many paths at one moment. It resolves each directory once."""

    def __init__(self) -> None:
        self.newest_change = 0  # Of the files that it has stamped, in nanoseconds.
        self._directories: dict[str, tuple[str, bool]] = {}

    def file(self, path: str) -> str | None:
        """None unless it is a regular file."""
        try:
            if is_hub_reference(path):
                with open(path, errors="replace", opener=_open_without_waiting) as file:
                    return _digest(file.read(100))
            facts = os.lstat(path)
            if is_link := stat.S_ISLNK(facts.st_mode):
                facts = os.stat(path)
            if (stamp := _size_and_time(facts)) is None:
                return None
            self.newest_change = max(self.newest_change, facts.st_mtime_ns)
            if is_link:
                return stamp + self._link_to(os.path.realpath(path))
            directory, slash, name = path.rpartition("/")
            real, has_link = self._resolve(directory + slash)
        except (OSError, ValueError):
            return None
        return stamp + self._link_to(os.path.join(real, name)) if has_link else stamp

    def _link_to(self, target: str) -> str:
        return _LINK + _digest(target)

    def _resolve(self, directory: str) -> tuple[str, bool]:
        if directory not in self._directories:
            real = os.path.realpath(directory)
            self._directories[directory] = real, real != os.path.abspath(directory)
        return self._directories[directory]

    def directory(self, key: str, suffixes: Collection[str] = ()) -> str | None:
        """None if it cannot be listed."""
        directory, kind = split(key)
        try:
            if kind == TREE:
                names = sorted(f"{name} {self.file(path)}" for name, path in _tree(directory, suffixes))
            else:
                names = sorted(name for name in os.listdir(directory) if name[0] != "." and _counts(name, suffixes))
            if kind == FILES:
                names = [f"{name} {self._member(f'{directory}/{name}')}" for name in names]
        except (OSError, ValueError):
            return None
        return "/".join([_digest("/".join(names)), *sorted(suffixes)])

    def _member(self, path: str) -> str | None:
        """Without the link, as the first release computed it."""
        return (stamp := self.file(path)) and stamp.partition(_LINK)[0]

    def again(self, key: str, earlier: str) -> str | None:
        if key.endswith("/"):
            return self.directory(key, earlier.split("/")[1:])
        now = self.file(key)
        if now is None and earlier == ABSENT and os.path.lexists(key):
            return "a directory" if os.path.isdir(key) else None
        # The first release did not record links, and a file may be replaced by a link to itself.
        return now if now is None or _LINK in earlier else now.partition(_LINK)[0]


def suffix_of(path: str) -> str:
    """As `os.path.splitext` gives it, which is slow enough to matter for a data set's names."""
    stem, dot, ending = path.rpartition("/")[2].lstrip(".").rpartition(".")
    return dot + ending if stem else ""


def few(suffixes: Collection[str]) -> Collection[str]:
    """Where names such as `0.17` have countless suffixes, all names count."""
    return suffixes if len(suffixes) <= _MOST_SUFFIXES else ()


def _counts(name: str, suffixes: Collection[str]) -> bool:
    if name in _NEVER_DATA:
        return False
    return suffix_of(name) in suffixes if suffixes else not name.endswith(_NOTEBOOK)


def _tree(root: str, suffixes: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each file's name within the tree, and its path. Links to directories are followed, each directory once."""
    os.scandir(root).close()  # `walk` would take a missing root for an empty one.
    seen = set()
    for directory, inner, names in os.walk(root, followlinks=True):
        facts = os.stat(directory)
        if (facts.st_dev, facts.st_ino) in seen:
            inner.clear()
            continue
        seen.add((facts.st_dev, facts.st_ino))
        inner[:] = sorted(set(inner) - _NEVER_DATA)
        for name in names:
            if _counts(name, suffixes):
                yield f"{directory[len(root) :]}/{name}", os.path.join(directory, name)


def key_for(directory: str, kind: str) -> str:
    return directory.rstrip("/") + kind


def split(key: str) -> tuple[str, str]:
    """The directory and the kind of a directory's key."""
    kind = next(kind for kind in (TREE, FILES, LISTING) if key.endswith(kind))
    return key.removesuffix(kind) or "/", kind


def paths_of(keys: Iterable[str]) -> list[str]:
    return [split(key)[0] if key.endswith("/") else key for key in keys]


def label(key: str) -> str:
    if not key.endswith("/"):
        return "the revision in Hugging Face's cache" if is_hub_reference(key) else os.path.basename(key)
    directory, kind = split(key)
    return f"{'the list of files' if kind == LISTING else 'a file'} in {key_for(directory, '/')}"


class FileChanges(NamedTuple):
    changed: list[str]
    missing: list[str]
    unchecked: list[str]


def compare(recorded: Mapping[str, str]) -> FileChanges:
    found, stamper = FileChanges([], [], []), Stamper()
    for key, stamp in recorded.items():
        if stamp == UNSEEN:
            found.unchecked.append(f"files in {key_for(split(key)[0], '/')}")
        elif ((now := stamper.again(key, stamp)) or ABSENT) != stamp:
            if not key.endswith("/") and (store := _zarr_array_holding(key)):
                found.changed.append(label(key_for(store, TREE)))
            else:
                (found.missing if now is None else found.changed).append(label(key))
    return found


def _zarr_array_holding(path: str) -> str | None:
    """A chunk that is gone is a change and not a missing file, because Zarr deletes one that is filled with zeros."""
    if not path[-1].isdigit():
        return None
    while os.path.basename(path := os.path.dirname(path)):
        if any(os.path.exists(os.path.join(path, name)) for name in _ZARR_METADATA):
            return path
    return None


def for_other_machine(recorded: Mapping[str, str]) -> dict[str, str]:
    """Copies have other times and links, so what is here now stands for what was read, unless a size differs."""
    stamper, stamps = Stamper(), dict(recorded)
    for key, stamp in recorded.items():
        now = None if stamp in (ABSENT, UNSTEADY, UNSEEN) else stamper.again(key, stamp)
        if now is not None and (key.endswith("/") or now.partition(" ")[0] == stamp.partition(" ")[0]):
            stamps[key] = now
    return stamps
