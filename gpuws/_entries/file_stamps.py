"""Stamps that tell when a file, a directory's listing or a whole tree has changed.

A record maps keys to stamps, and the end of a key says what it covers:

    data/x.npy       the file's size and modification time, and what it is a link to; or only whether it is there
    data/            the names in the directory
    data/*/          those names, and the stamps of those files
    data/**/         the same, at any depth
    data/*.npy//     the paths that match the pattern

A directory's stamp ends with the suffixes of the names that count. If it has none, all names count.
"""

import glob
import os
import pathlib
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping

import xxhash

LISTING, FILES, TREE, PATTERN = "/", "/*/", "/**/", "//"
ABSENT, A_FILE, A_DIRECTORY = "absent", "a file", "a directory"
UNSTEADY = "changed while it was read"  # It equals no stamp, so the next run rebuilds.
BY_PATHLIB = "pathlib"  # It is among the suffixes of a pattern whose `**` does not follow links.
SQLITE_LOG = "-wal"
NOTEBOOK = ".ipynb"  # Saving the notebook must change nothing.

_UNSEEN = "unseen"  # An earlier release stored this where inotify had lost events. It cannot be compared.
_LINK = " -> "
_NEVER_DATA = frozenset({".git", ".ipynb_checkpoints", "__pycache__", ".DS_Store", ".virtual_documents"})


def file_stamp(path: str) -> str | None:
    try:
        return _size_and_time(os.stat(path))
    except (OSError, ValueError):
        return None


def _size_and_time(facts: os.stat_result) -> str | None:
    return f"{facts.st_size} {facts.st_mtime_ns}" if stat.S_ISREG(facts.st_mode) else None


def presence(path: str) -> str:
    try:
        return A_DIRECTORY if stat.S_ISDIR(os.stat(path).st_mode) else A_FILE
    except (OSError, ValueError):
        return ABSENT


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(text))


def is_hub_reference(path: str) -> bool:
    """Hugging Face's cache says in such a file which revision a branch is at, and often writes it again unchanged."""
    return "/refs/" in path and "/models--" in path


class Stamper:
    """Stamps many paths at one moment. It resolves each directory once."""

    def __init__(self) -> None:
        self.newest_change = 0  # Of the files that it has stamped, in nanoseconds.
        self._directories: dict[str, tuple[str, bool]] = {}

    def file(self, path: str) -> str | None:
        """None unless it is a regular file."""
        try:
            facts = os.lstat(path)
            if is_link := stat.S_ISLNK(facts.st_mode):
                facts = os.stat(path)
            if (stamp := _size_and_time(facts)) is None:
                return None
            if is_hub_reference(path):
                with open(path, errors="replace") as file:
                    return _digest(file.read(100))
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
            if kind == PATTERN:
                names = sorted(_matches(directory, suffixes))
            elif kind == TREE:
                names = sorted(f"{name} {self.file(path)}" for name, path in _tree(directory, suffixes))
            else:
                names = sorted(name for name in os.listdir(directory) if name[0] != "." and _counts(name, suffixes))
            if kind == FILES:  # Stored stamps of this kind leave out the links.
                names = [f"{name} {str(self.file(f'{directory}/{name}')).partition(_LINK)[0]}" for name in names]
        except (OSError, ValueError):
            return None
        return "/".join([_digest("/".join(names)), *sorted(suffixes)])

    def again(self, key: str, earlier: str) -> str:
        """The present stamp, of the same sort as the earlier one."""
        if key.endswith("/"):
            return self.directory(key, earlier.split("/")[1:]) or ABSENT
        if key.endswith(SQLITE_LOG) and _is_empty(earlier) and _is_empty(self.file(key) or ABSENT):
            return earlier  # A mere reader makes an empty log, and the last to leave deletes it.
        return presence(key) if earlier in (ABSENT, A_FILE, A_DIRECTORY) else self.file(key) or ABSENT


def _is_empty(stamp: str) -> bool:
    return stamp == ABSENT or stamp.startswith("0 ")


def suffix_of(path: str) -> str:
    """As `os.path.splitext` gives it, which is slow enough to matter for a data set's names."""
    stem, dot, ending = path.rpartition("/")[2].lstrip(".").rpartition(".")
    return dot + ending if stem else ""


def _counts(name: str, suffixes: Collection[str]) -> bool:
    if name in _NEVER_DATA:
        return False
    return suffix_of(name) in suffixes if suffixes else not name.endswith(NOTEBOOK)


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


def _matches(pattern: str, suffixes: Collection[str]) -> Iterator[str]:
    root = pathlib.Path(root_of_pattern(pattern))
    if BY_PATHLIB in suffixes:
        paths: Iterable[str] = map(str, root.glob(str(pathlib.Path(pattern).relative_to(root))))
    else:
        paths = glob.iglob(pattern, recursive=True)
    suffixes = set(suffixes) - {BY_PATHLIB}
    return (path for path in paths if _counts(path, suffixes) and _NEVER_DATA.isdisjoint(path.split(os.sep)))


def root_of_pattern(pattern: str) -> str:
    """The directory under which all its matches lie."""
    root = os.path.dirname(pattern)
    while glob.has_magic(root):
        root = os.path.dirname(root)
    return root or "."


def key_for(directory: str, kind: str) -> str:
    return directory.rstrip("/") + kind


def split(key: str) -> tuple[str, str]:
    """The directory or pattern, and the kind, of a key that is not a file's."""
    kind = next(kind for kind in (PATTERN, TREE, FILES, LISTING) if key.endswith(kind))
    return key.removesuffix(kind) or "/", kind


def paths_of(keys: Iterable[str]) -> list[str]:
    return [split(key)[0] if key.endswith("/") else key for key in keys]


def _label(key: str) -> str:
    if not key.endswith("/"):
        name = os.path.basename(key).removesuffix(SQLITE_LOG)
        return "the revision in Hugging Face's cache" if is_hub_reference(key) else name
    path, kind = split(key)
    directory = key_for(root_of_pattern(path) if kind == PATTERN else path, "/")
    return f"{'a file' if kind in (FILES, TREE) else 'the list of files'} in {directory}"


def changed(recorded: Mapping[str, str]) -> list[str]:
    """A label for each thing that is no longer as it was. That includes a file that is gone."""
    again = Stamper().again
    return [_label(key) for key, stamp in recorded.items() if stamp != _UNSEEN and again(key, stamp) != stamp]


def for_other_machine(recorded: Mapping[str, str]) -> dict[str, str]:
    """Copies have other times and links, so what is here now stands for what was read, unless a size differs."""
    stamper, stamps = Stamper(), dict(recorded)
    for key, stamp in recorded.items():
        if stamp not in (ABSENT, A_FILE, A_DIRECTORY, UNSTEADY, _UNSEEN):
            now = stamper.again(key, stamp)
            if now != ABSENT and (key.endswith("/") or now.partition(" ")[0] == stamp.partition(" ")[0]):
                stamps[key] = now
    return stamps
