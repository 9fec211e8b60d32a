"""Following one evaluation: the paths that Python code opens and lists, and those that it hands to native code."""

import contextlib
import glob
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from ..._process import identity, in_forked_child, lasting_state, once
from ..file_stamps import Stamper, suffix_of
from ..stand_ins import listening
from . import native_reads
from .native_reads import NativeReads
from .not_data import NotData

_OPENING = frozenset({"open", "sqlite3.connect"})
_LISTING = frozenset({"os.listdir", "os.scandir"})
_GLOBBING = frozenset({"glob.glob", "pathlib.Path.glob", "pathlib.Path.rglob"})
_EVENTS = _OPENING | _LISTING | _GLOBBING
_GLOB_MODULES = ("glob.", "pathlib.")
_LONGEST_PATH = 4096

# A path's last step before native code: h5py encodes it, and Arrow, Polars and xarray expand it.
_HANDING_OVER = (
    ("os", "fsencode"),
    (os.path.__name__, "expanduser"),
    ("h5py._hl.compat", "fsencode"),  # Its own reference, in older releases.
    ("pyarrow", "memory_map"),  # It does neither.
)

# What these read is code or a compiler's cache, never the user's data.
_MACHINERY = (
    "importlib.",
    "_frozen_importlib",
    "zipimport.",
    "pkgutil.",
    "linecache.",
    "ctypes.util.",
    "cupy.cuda.",
    "cupy._environment.",
    "cuda.pathfinder.",
    "jedi.",
    "numba.",
    "triton.",
    "torch._dynamo.",
    "torch._inductor.",
    "jax._src.",
)


class Watch:
    """A relative path stays relative, because after %cd the same line means another file."""

    def __init__(self, outermost: FrameType) -> None:
        self.opened: dict[str, str | None] = {}  # Each with its stamp from just before it was first read.
        self.handed_over: dict[str, str | None] = {}  # The same. Native code may have read or written these.
        self.named: dict[str, str | None] = {}  # The same, from before the evaluation.
        self.handed_directories: set[str] = set()
        self.read_elsewhere: set[str] = set()  # Directories that processes on other machines may read.
        self.written: set[str] = set()
        self.listed: set[str] = set()
        self.globbed: set[str] = set()
        self.glob_suffixes: set[str | None] = set()  # None for a pattern that any suffix matches.
        self.opened_by_machinery: set[str] = set()
        self.native: NativeReads | None = None
        self.not_data = NotData()
        self.stamper = Stamper()
        self._outermost = identity(outermost)  # Holding the frame would tie its arrays up in a cycle.
        self._directory = _working_directory() or "/"
        self._tried: set[str] = set()  # The directories that it has watched or decided not to.
        self._busy_threads: set[int] = set()

    def absolute(self, path: str) -> str:
        return os.path.normpath(path if path[:1] == "/" else f"{self._directory.rstrip('/')}/{path}")

    def is_ignored(self, path: str) -> bool:
        return self.not_data.covers(self.absolute(path))

    def prepare(self, texts: Iterable[str], has_handles: bool) -> None:
        """`texts` are those in the code and its inputs, any of which may be a path or the start of one."""
        self.not_data.allow(self._directory)
        self._watch_directory(".")
        directories: set[str] = set()
        for path in paths_among(texts):
            self.named[path] = self.stamper.file(path)
            if self.named[path] is not None:
                self.not_data.allow(self.absolute(path))
                self._watch_directory(os.path.dirname(path))
            else:  # In f"{root}/images/{n}.png", the root may be the working directory.
                directories.update(*((each, os.path.dirname(each)) for each in (path, path.lstrip("/"))))
        for directory in sorted(filter(os.path.isdir, directories)):
            self.not_data.allow(self.absolute(directory))
            self._watch_tree(directory)
        if has_handles and self.native is not None:
            self.native.watch_open_files()

    def _watch_directory(self, directory: str) -> None:
        if directory in self._tried:
            return
        self._tried.add(directory)
        is_shared = directory != "." and self.not_data.is_too_wide(self.absolute(directory))
        if self.native is not None and not is_shared and not self.is_ignored(directory):
            self.native.watch(directory or ".")

    def _is_narrow(self, directory: str) -> bool:
        absolute = self.absolute(directory)
        is_above = f"{self._directory}/".startswith(f"{absolute}/")
        return not (is_above or self.not_data.is_too_wide(absolute) or self.not_data.covers(absolute))

    def _watch_tree(self, directory: str) -> None:
        if self.native is not None and self._is_narrow(directory):
            self.native.watch_tree(directory)

    def notice(self, event: str, args: tuple[Any, ...], frame: FrameType | None) -> None:
        """It is called on any thread, just before the thing is done."""
        if (thread := threading.get_ident()) in self._busy_threads:
            return
        self._busy_threads.add(thread)  # Stamping and watching raise events of their own.
        try:
            if event in _GLOBBING:
                self._notice_pattern(os.fsdecode(args[-1 if event.startswith("pathlib") else 0]), event)
            elif (path := self._path_in("." if args[0] is None else args[0])) is None:
                pass
            elif self._is_in_machinery(frame):
                self.opened_by_machinery.add(path)
            elif event in _LISTING:
                (self.globbed if frame is not None and _is_globbing(frame) else self.listed).add(path)
                self._watch_directory(path)
            elif event == "open":
                self._notice_open(path, args[2])
            else:
                self._notice_handing_over(path)
        finally:
            self._busy_threads.discard(thread)

    def count_as_read(self, texts: Iterable[str]) -> None:
        for path in paths_among(texts):
            if os.path.isdir(path):
                self.read_elsewhere.update([path] if self._is_narrow(path) else [])
            elif os.path.isfile(path) and not self.is_ignored(path) and not path.endswith((".py", ".ipynb")):
                self.opened.setdefault(path, self.stamper.file(path))

    def hand_over(self, path: object) -> None:
        caller = sys._getframe(2)  # Past the stand-in.
        if path is not None and _module_of(caller) != "subprocess.":  # It encodes every directory in PATH.
            self.notice("hand over", (path,), caller)

    def _path_in(self, argument: object) -> str | None:
        if not isinstance(argument, str | bytes | os.PathLike) or not _may_be_path(path := os.fsdecode(argument)):
            return None
        if not os.path.isabs(path) and (here := _working_directory()) != self._directory:
            path = os.path.join(here or "", path)
        return None if self.is_ignored(path) else tidy(path)

    def _is_in_machinery(self, frame: FrameType | None) -> bool:
        while frame is not None and identity(frame) != self._outermost:
            if _module_of(frame).startswith(_MACHINERY):
                return True
            frame = frame.f_back
        return False

    def _notice_pattern(self, pattern: str, event: str) -> None:
        suffix = suffix_of("x" + os.path.basename(pattern))
        self.glob_suffixes.add(None if not suffix or glob.has_magic(suffix) else suffix)
        if event.endswith("rglob") or glob.has_magic(os.path.dirname(pattern)):
            self.glob_suffixes.add("")  # Subdirectories.

    def _notice_open(self, path: str, flags: int) -> None:
        if flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            self.written.add(path)
        elif path not in self.opened:
            self.opened[path] = self.stamper.file(path)
            self._watch_directory(os.path.dirname(path))

    def _notice_handing_over(self, path: str) -> None:
        if path in self.handed_over or path in self.handed_directories:
            return
        if not os.path.isdir(path):
            self.handed_over[path] = self.stamper.file(path)
            self._watch_directory(os.path.dirname(path))
            if self.native is not None:
                self.native.watch(path)
        elif self._is_narrow(path) or self.absolute(path) == self._directory:
            self.handed_directories.add(path)
            if self.native is not None:
                self.native.watch_tree(path)


def _module_of(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."


def _is_globbing(frame: FrameType) -> bool:
    return _module_of(frame).startswith(_GLOB_MODULES) and frame.f_code.co_name != "iterdir"


def _may_be_path(text: str) -> bool:
    return 0 < len(text) <= _LONGEST_PATH and "\0" not in text and "://" not in text


def paths_among(texts: Iterable[str]) -> set[str]:
    return {tidy(os.path.expanduser(text)) for text in texts if _may_be_path(text)}


def tidy(path: str) -> str:
    """After a link, ".." does not undo the step before it."""
    return path if ".." in path.split(os.sep) else os.path.normpath(path)


def _working_directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # It has been deleted.
        return None


def _install_hook() -> list[Watch]:
    watches: list[Watch] = []
    events, get_frame = _EVENTS, sys._getframe

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if watches and event in events:
            for watch in tuple(watches):
                watch.notice(event, args, get_frame().f_back)

    sys.addaudithook(hook)  # It cannot be removed, hence one for the life of the process.
    in_forked_child(watches.clear)
    return watches


def is_watching() -> bool:
    """Whether a declaration is being evaluated, on any thread."""
    return bool(lasting_state().get("file read watches"))


def count_as_read(texts: Iterable[str]) -> None:
    """Within an evaluation: any of these may name a file or a directory that other processes will read for it."""
    for watch in once("file read watches", _install_hook)[-1:]:
        watch.count_as_read(texts)


@contextlib.contextmanager
def watching(outermost: FrameType, texts: Iterable[str], has_handles: bool) -> Iterator[Watch]:
    """Surround an evaluation. `has_handles` says that one of its inputs may be a file that is already open."""
    watches = once("file read watches", _install_hook)
    watch = Watch(outermost)
    with contextlib.ExitStack() as stack:
        watch.native = stack.enter_context(native_reads.following(watch.is_ignored))
        watch.prepare(texts, has_handles)
        for module_name, name in _HANDING_OVER:
            if hasattr(module := sys.modules.get(module_name), name) and module is not None:
                stack.enter_context(listening(module, name, watch.hand_over))
        try:
            watches.append(watch)
            yield watch
        finally:
            watches[:] = [other for other in watches if other is not watch]
