"""What native code and child processes do to files in the watched directories, as inotify tells it."""

import collections
import contextlib
import os
import select
import stat
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..._process import THREAD_PREFIX, collection_paused, in_forked_child, lasting_state, once

try:
    from inotify_simple import INotify, flags
except ImportError:  # It is installed only on Linux.
    INotify = None

# Looking for directories to watch must not hold up an evaluation.
_MOST_WATCHES = 1000
_MOST_ENTRIES_IN_A_TREE = 5000
_LINKS_OF_A_LEAF = 2  # A directory with this link count has no subdirectory.
_BATCH_SECONDS = 0.01  # The kernel queues 16,384 events, and merges repeats while they wait.
_KEY = "inotify"
_READING, _WRITING = ("OPEN", "ACCESS", "CLOSE_NOWRITE"), ("MODIFY", "CREATE", "MOVED_TO")


@dataclass(slots=True)
class Use:
    """What happened to one file. A mapped file is read with no event, so opening it counts as reading it."""

    events: set[str] = field(default_factory=set)
    was_written_first: bool = False
    changed_after_reading: bool = False

    def add(self, event: str) -> None:
        if event in _WRITING and not self.was_written_first:
            self.was_written_first = self.events <= {"OPEN"}
            # HDF5 and SQLite write to a file that is open for update even if it is only read. That is no change.
            is_replaced = event == "MOVED_TO" or "CLOSE_NOWRITE" in self.events
            self.changed_after_reading |= is_replaced and not self.was_written_first
        self.events.add(event)

    @property
    def was_written(self) -> bool:
        return not self.events.isdisjoint(_WRITING)

    @property
    def was_read(self) -> bool:
        """A writer may read back what it wrote, so a file that was written first needs another reader."""
        return "CLOSE_NOWRITE" in self.events or (bool(self.events) and not self.was_written_first)


class _Notifier:
    """The process's one inotify instance. A user has few of them, and closing one takes milliseconds."""

    def __init__(self, inotify: Any) -> None:
        self.inotify = inotify
        self.lock = threading.RLock()
        self.followers: list[NativeReads] = []
        self.watches: set[int] = set()
        self.events = {int(flags[name]): name for name in (*_READING, *_WRITING)}
        threading.Thread(target=self._keep_draining, name=f"{THREAD_PREFIX}files", daemon=True).start()

    def drain(self) -> None:
        with self.lock:
            for number, mask, _, name in self.inotify.read(timeout=0):
                for follower in self.followers:
                    follower.hear(number, mask, name)

    def _keep_draining(self) -> None:
        """Between evaluations there are no watches, so this sleeps."""
        poller = select.poll()
        poller.register(self.inotify, select.POLLIN)
        while poller.poll()[0][1] == select.POLLIN:
            time.sleep(_BATCH_SECONDS)
            with collection_paused():  # A collection would run the user's finalizers on this thread.
                self.drain()


def _open_notifier() -> _Notifier | None:
    """None where the system has no inotify, or the user's instances are used up."""
    if INotify is None:
        return None
    with contextlib.suppress(OSError), contextlib.ExitStack() as unless_it_works:
        inotify = unless_it_works.enter_context(INotify(nonblocking=True))
        # A sandbox's kernel may accept the calls and report nothing.
        number = inotify.add_watch(os.path.dirname(os.__file__), flags.OPEN)
        os.close(os.open(os.__file__, os.O_RDONLY))
        if inotify.read(timeout=0):
            inotify.rm_watch(number)
            unless_it_works.pop_all()
            once("inotify at fork", lambda: in_forked_child(_leave_to_parent))
            return _Notifier(inotify)
    return None


def _leave_to_parent() -> None:
    """A child that read from the shared queue would take the parent's events."""
    if (inherited := lasting_state().pop(_KEY, None)) is not None:
        inherited.inotify.close()


def sees_native_reads() -> bool:
    return once(_KEY, _open_notifier) is not None


class NativeReads:
    def __init__(self, notifier: _Notifier, is_ignored: Callable[[str], bool]) -> None:
        self.files: dict[str, Use] = collections.defaultdict(Use)
        self.listed: set[str] = set()
        self.watched: set[str] = set()
        self.partly_watched: list[str] = []  # Trees that were too large.
        self.has_lost_events = False
        self._notifier = notifier
        self._is_ignored = is_ignored
        self._paths: dict[int, str] = {}
        self._walked: set[str] = set()

    def hear(self, number: int, mask: int, name: str) -> None:
        if number < 0:
            self.has_lost_events = True
        elif (path := self._paths.get(number)) is None:
            return
        elif (event := self._notifier.events.get(mask)) is not None:
            self.files[_within(path, name) if name else path].add(event)
        elif not name and mask == flags.OPEN | flags.ISDIR and path in self._walked:
            self.listed.add(path)  # Only within the trees: a file browser lists the working directory.

    @contextlib.contextmanager
    def held_still(self) -> Iterator[None]:
        """It has heard all that has happened, and hears no more meanwhile."""
        with self._notifier.lock:
            self._notifier.drain()
            yield

    def watch(self, path: str) -> bool:
        """Watch a file, or the files directly in a directory. False if that is not possible."""
        if path not in self.watched and len(self.watched) < _MOST_WATCHES:
            with self._notifier.lock, contextlib.suppress(OSError):
                number = self._notifier.inotify.add_watch(path, sum(self._notifier.events))
                self._notifier.watches.add(number)
                self._paths.setdefault(number, path)  # Two paths to one file share a number.
                self.watched.add(path)
        return path in self.watched

    def watch_tree(self, root: str) -> None:
        if root in self._walked:
            return
        with self._notifier.lock:
            self._notifier.drain()
            listed = set(self.listed)
            if not self._walk(root):
                self.partly_watched.append(root)
            self._notifier.drain()
            self.listed = listed  # Those listings were not the evaluation's.

    def _walk(self, root: str) -> bool:
        """Nearest first. False if part of the tree is left unwatched."""
        queue, entries_left = collections.deque([root]), _MOST_ENTRIES_IN_A_TREE
        while queue:
            self._walked.add(directory := queue.popleft())
            if not self.watch(directory):
                return False
            with contextlib.suppress(OSError), os.scandir(directory) as entries:
                for entry in entries:
                    if (entries_left := entries_left - 1) < 0:
                        if os.stat(directory).st_nlink == _LINKS_OF_A_LEAF:
                            break
                        return False
                    path = _within(directory, entry.name)
                    if os.path.isdir(path) if entry.is_symlink() else entry.is_dir():
                        if entry.name[0] != "." and path not in self._walked and not self._is_ignored(path):
                            queue.append(path)
                    elif entry.is_symlink():  # A read through a link is reported where the file really is.
                        self.watch(path)
        return True


def _within(directory: str, name: str) -> str:
    return name if directory == "." else f"{directory.rstrip('/')}/{name}"


def open_files() -> Iterator[str]:
    """The real paths of the regular files that this process has open for reading."""
    with contextlib.suppress(OSError), os.scandir("/proc/self/fd") as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                path = os.readlink(entry.path)
                if path[0] == "/" and entry.is_file() and os.lstat(entry.path).st_mode & stat.S_IRUSR:
                    yield path


def mapped_files() -> set[str]:
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as lines:
        return {os.fsdecode(line[line.find(b"/") : -1]) for line in lines}
    return set()


@contextlib.contextmanager
def following(is_ignored: Callable[[str], bool]) -> Iterator[NativeReads | None]:
    """None without inotify. Evaluations may overlap and share watches, so the watches last until the last one ends."""
    if (notifier := once(_KEY, _open_notifier)) is None:
        yield None
        return
    reads = NativeReads(notifier, is_ignored)
    try:
        with notifier.lock:
            notifier.drain()
            notifier.followers.append(reads)
        yield reads
    finally:
        with notifier.lock:
            try:
                notifier.drain()
            finally:
                notifier.followers = [other for other in notifier.followers if other is not reads]
            while notifier.watches and not notifier.followers:
                with contextlib.suppress(OSError):  # It went with its file.
                    notifier.inotify.rm_watch(notifier.watches.pop())
            notifier.drain()
