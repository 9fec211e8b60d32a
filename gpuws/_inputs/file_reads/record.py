"""Turning what a watch saw into the stamps that an entry records."""

import os
import re
import time
from collections.abc import Iterable, Iterator

from ..._errors import Error
from ..file_stamps import ABSENT, FILES, LISTING, TREE, UNSEEN, UNSTEADY, Stamper, few, key_for, suffix_of
from .watch import Watch, paths_among, tidy

_MOST_KEYS = 1000  # A record of each file in a large data set would be too much for the keeper.
_MOST_NAMED_ONE_BY_ONE = 16
_LIKE_A_FILE = re.compile(r"[^./]\.[A-Za-z]\w{0,11}$")
# inotify does not say who opened a file, and editors, terminals and child processes open these.
_OTHERS_READ = (".ipynb", ".py", ".pyc", ".so", ".log", ".out")
_CLOCK_TICK_SECONDS = 0.01


def stamps_of(watch: Watch, texts: Iterable[str]) -> dict[str, str]:
    """Call after the evaluation. `texts` are those in the code and its inputs."""
    stamper = Stamper()
    files = _files(watch, stamper, texts)
    directories = _listings(watch, files)
    directories |= {key_for(root, TREE): set() for root in (*_wholly_read(watch), *watch.read_elsewhere)}
    unsteady = [path for path, stamp in files.items() if stamp == UNSTEADY][:_MOST_NAMED_ONE_BY_ONE]
    _gather_into_directories(files, directories)
    stamps = files | dict.fromkeys(unsteady, UNSTEADY)
    for key, suffixes in directories.items():
        if (stamp := stamper.directory(key, few(suffixes))) is not None:
            stamps[key] = stamp
    if watch.native is not None and watch.native.has_lost_events:
        stamps[key_for(".", TREE)] = UNSEEN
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


def _files(watch: Watch, stamper: Stamper, texts: Iterable[str]) -> dict[str, str]:
    """The files that were read, named or looked for."""
    uses = {} if watch.native is None else watch.native.files
    use_of = {watch.absolute(path): use for path, use in uses.items()}
    written = set(map(watch.absolute, watch.written))
    written |= {path for path, use in use_of.items() if use.was_written_first}
    stamps: dict[str, str] = {}
    seen = set(map(watch.absolute, watch.opened_by_machinery))

    for path, before in watch.opened.items():
        seen.add(absolute := watch.absolute(path))
        now = stamper.file(path)
        if before is None and now is None:
            if absolute not in written and not os.path.lexists(path):
                stamps[path] = ABSENT  # As a chunk of a Zarr array is, until it is first written.
        elif now is not None:
            stamps[path] = now if before in (now, None) else UNSTEADY

    # A file that is only named may have been read where nothing was watched, or only asked for its size.
    named = {path: watch.named.get(path) for path in paths_among(texts) if not watch.is_ignored(path)}
    absent = []  # Only named ones. Libraries also encode what is no path, such as a child's environment.
    for path, before in (named | watch.handed_over).items():
        absolute = watch.absolute(path)
        use = use_of.get(absolute)
        if path in stamps or (absolute in written and not (use and use.was_read)):
            continue
        if (now := stamper.file(path)) is not None:
            seen.add(absolute)
            is_steady = not use.changed_after_reading if use else before in (now, None) or watch.native is None
            stamps[path] = now if is_steady else UNSTEADY
        elif path in named and _LIKE_A_FILE.search(path) and not os.path.lexists(path):
            absent.append(path)
    # The code may have looked for such a file, and would do otherwise if it were there.
    stamps |= dict.fromkeys(absent if len(absent) <= _MOST_NAMED_ONE_BY_ONE else (), ABSENT)

    for path, use in uses.items():
        absolute, name = watch.absolute(path), os.path.basename(path)
        if absolute in seen or not use.was_read or name[0] == "." or name.endswith(_OTHERS_READ):
            continue
        if not watch.is_ignored(path) and (now := stamper.file(path)) is not None:
            seen.add(absolute)
            stamps[tidy(path)] = UNSTEADY if use.changed_after_reading else now
    return stamps


def _parent(path: str) -> str:
    return os.path.dirname(path) or "."


def _ancestors(path: str) -> Iterator[tuple[str, str]]:
    """Each directory on the way to a path, nearest first, with the step that is taken from it."""
    while os.path.basename(path) not in ("", ".", ".."):
        yield _parent(path), path
        path = _parent(path)


def _listings(watch: Watch, files: dict[str, str]) -> dict[str, set[str]]:
    """The directories whose names matter, each with the suffixes of those names. No suffixes means all."""
    natively = set() if watch.native is None else watch.native.listed
    if not (watch.listed or watch.globbed or natively):
        return {}
    followed: dict[str, set[str]] = {}
    for path in files:
        for directory, step in _ancestors(path):
            if suffix_of(step) in (suffixes := followed.setdefault(directory, set())):
                break
            suffixes.add(suffix_of(step))
    # Another process may have listed these, so they count only if the evaluation went on to read there.
    listings = {directory: followed[directory] for directory in natively & followed.keys()}
    patterns = {suffix for suffix in watch.glob_suffixes if suffix is not None}
    for directory in watch.globbed:
        listings[directory] = set() if None in watch.glob_suffixes else patterns | followed.get(directory, set())
    listings |= {directory: set() for directory in watch.listed}
    for directory in listings.keys() & followed.keys():
        if watch.absolute(directory) == watch.absolute("."):  # All sorts of files come and go beside a notebook.
            listings[directory] = listings[directory] or followed[directory]
    return {key_for(directory, LISTING): suffixes for directory, suffixes in listings.items()}


def _wholly_read(watch: Watch) -> list[str]:
    """The trees in which native code was at work, and inotify cannot say on which files."""
    if (native := watch.native) is None:
        return sorted(watch.handed_directories)
    by_python = watch.opened.keys() | watch.written | watch.listed | watch.globbed
    used = (native.files.keys() | native.listed) - by_python
    doubtful = native.trees if native.has_lost_events else native.partly_watched
    return [root for root in doubtful if any(f"{path}/".startswith(f"{root}/") for path in used)]


def _gather_into_directories(files: dict[str, str], directories: dict[str, set[str]]) -> None:
    """Until there are few enough keys, replace the largest group of them by its directory, deepest first."""
    depth = max((key.count("/") for key in (*files, *directories)), default=0)
    while len(files) + len(directories) > _MOST_KEYS and depth >= 0:
        groups: dict[str, list[str]] = {}
        for key in (*files, *directories):
            steps = key.split("/")
            if len(steps) > depth and (root := _root_at(steps, depth)) is not None:
                groups.setdefault(root, []).append(key)
        for root, keys in sorted(groups.items(), key=lambda group: -len(group[1])):
            if len(keys) > 1 and len(files) + len(directories) > _MOST_KEYS:
                _gather(root, keys, files, directories)
        depth -= 1


def _root_at(steps: list[str], depth: int) -> str | None:
    """None where that would be the whole file system, or a directory above the working one."""
    if depth == 0:
        return None if steps[0] in ("", "..") else "."
    return None if steps[depth - 1] in ("", "..") else "/".join(steps[:depth])


def _gather(root: str, keys: list[str], files: dict[str, str], directories: dict[str, set[str]]) -> None:
    paths = [key for key in keys if key in files and os.path.basename(key)[0] != "."]
    inner = [key for key in keys if key in directories and key != key_for(root, LISTING)]
    is_flat = not inner and all(_parent(path) == root for path in paths)
    kinds = [directories.pop(key) for key in inner]
    suffixes = set(map(suffix_of, paths)).union(*kinds) if all(kinds) else set()
    for path in paths:
        del files[path]
    directories[key_for(root, FILES if is_flat else TREE)] = suffixes
