"""Following one evaluation: the paths that Python code opens, lists or looks up, and those it hands to native code."""

import contextlib
import copy
import functools
import glob
import os
import re
import sys
import threading
import urllib.parse
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from ..._entries import file_stamps
from ..._entries.file_stamps import NOTEBOOK, SQLITE_LOG, Stamper
from ..._origins import is_library_file, library_class
from ..._process import in_forked_child, lasting_state, once
from ..._values.call_hooks import listening
from . import native_reads
from .native_reads import NativeReads
from .not_data import NotData

_WATCHES = "file read watches"
_LONGEST_PATH = 4096
_WRITING = os.O_WRONLY | os.O_TRUNC | os.O_EXCL
_GLOBS = ("glob.glob/2", "pathlib.Path.glob", "pathlib.Path.rglob")
_QUOTED_PATH = re.compile(r"""['"]([^'"\s/]*/[^'"\s]*)['"]""")
_AUDIT_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "os.mkdir", "os.rename", "sqlite3.connect", *_GLOBS})

# Calls that raise no audit event, and the event that each stands for.
_WRAPPED = (
    ("os", "stat", "look up"),
    ("os", "lstat", "look up"),
    ("os", "access", "look up"),
    # A path's last step before native code: h5py encodes it, and Arrow, Polars and xarray expand it.
    ("os", "fsencode", "hand over"),
    (os.path.__name__, "expanduser", "hand over"),
    ("h5py._hl.compat", "fsencode", "hand over"),  # Its own reference, in older releases.
    ("pyarrow", "memory_map", "hand over"),  # These two do neither.
    ("pyarrow", "OSFile", "hand over"),
)
_ASKS_ONLY_IF_THERE = frozenset({"exists", "lexists", "isfile", "isdir", "islink", "is_file", "is_dir", "is_symlink"})

# Modules and functions whose own use of files says nothing of the user's data. What they call back is another matter.
_MACHINERY = (
    # Finding code.
    "importlib._bootstrap",
    "_frozen_importlib",
    "importlib.metadata.",
    "importlib_metadata.",
    "gpuws._origins.",
    "zipimport.",
    "pkgutil.",
    "linecache.",
    "inspect.",
    "ctypes.util.",
    "jedi.",
    "shutil.which",
    "subprocess.",
    # Preparing a place to write.
    "os.makedirs",
    "pathlib.mkdir",
    "pathlib.resolve",
    "posixpath.realpath",
    "shutil.rmtree",
    "tempfile.",
    # Compilers and their caches.
    "cupy.cuda.",
    "cupy._environment.",
    "cuda.pathfinder.",
    "numba.",
    "triton.",
    "torch._dynamo.",
    "torch._inductor.",
    "jax._src.compiler.",
    "jax._src.compilation_cache.",
)
_LOGGERS = (
    "logging.",
    "mlflow.",
    "tensorboard",
    "wandb.",
    *(
        f"{each}.loggers."
        for each in ("lightning.fabric", "lightning.pytorch", "lightning_fabric", "pytorch_lightning")
    ),
)
_GLOBBING = ("glob.", "pathlib.glob", "pathlib.rglob")  # The pattern stands for all that these list and look up.

_busy_threads: set[int] = set()  # Stamping and watching raise events of their own.


class FileWatch:
    """A relative path stays relative, because after %cd the same line means another file."""

    def __init__(self) -> None:
        self.opened: dict[str, str | None] = {}  # By Python, each with its earlier stamp, unless it is new.
        self.used: set[str] = set()  # Files that were asked for their size, or that native code may have read.
        self.looked_for: dict[str, str] = {}  # Each with whether it was there.
        self.written: set[str] = set()
        self.logs: set[str] = set()  # Those of them that a logger wrote.
        self.updated: set[str] = set()  # Opened for both reading and writing.
        self.listed: set[str] = set()
        self.patterns: dict[str, bool] = {}  # Each with whether pathlib matched it.
        self.trees: set[str] = set()  # Directories of which anything may have been read unseen.
        self.opened_by_machinery: set[str] = set()
        self.native: NativeReads | None = None
        self._not_data = NotData()
        self._stamper = Stamper()
        self._directory = _working_directory() or "/"
        self._tried: set[str] = set()  # The directories that it has watched or decided not to.
        self._datasets: set[int] = set()

    def absolute(self, path: str) -> str:
        return os.path.normpath(path if os.path.isabs(path) else f"{self._directory.rstrip('/')}/{path}")

    def is_ignored(self, path: str) -> bool:
        return self._not_data.covers(self.absolute(path))

    def _is_narrow(self, directory: str) -> bool:
        """Whether a mention of this directory says where the data is."""
        absolute = self.absolute(directory)
        is_above = f"{self._directory}/".startswith(f"{absolute}/")
        return not (is_above or self._not_data.is_too_wide(absolute) or self._not_data.covers(absolute))

    def _watch_directory(self, directory: str) -> None:
        if self.native is not None and directory not in self._tried:
            self._tried.add(directory)
            is_shared = directory != "." and self._not_data.is_too_wide(self.absolute(directory))
            if not is_shared and not self.is_ignored(directory):
                self.native.watch(directory or ".")

    def prepare(self, texts: Iterable[str], has_handles: bool) -> None:
        """`texts` are those in the code and its inputs, any of which may be a path or the start of one."""
        self._not_data.allow(self._directory)
        self._watch_directory(".")
        directories: set[str] = set()
        for path in paths_among(texts):
            if os.path.isfile(path):
                self._not_data.allow(self.absolute(path))
                self._watch_directory(os.path.dirname(path))
            else:  # In f"{root}/images/{n}.png", the root may be the working directory.
                directories.update(*((each, os.path.dirname(each)) for each in (path, path.lstrip("/"))))
        for directory in sorted(filter(os.path.isdir, directories)):
            self._not_data.allow(self.absolute(directory))
            if self.native is not None and self._is_narrow(directory):
                self.native.watch_tree(directory)
        if has_handles and self.native is not None:
            for path in native_reads.open_files():
                if not self.is_ignored(path):
                    self.native.watch(path)

    def notice(self, event: str, *args: Any) -> None:
        """The audit hook or a stand-in calls it, on any thread, just before the thing is done."""
        if (thread := threading.get_ident()) in _busy_threads:
            return
        try:
            _busy_threads.add(thread)
            caller = sys._getframe(1).f_back
            if event in _GLOBS:
                self._notice_pattern(event, args, caller)
            elif event == "read dataset":
                self._notice_dataset(args[0])
            elif event == "read elsewhere":
                self._notice_other_readers(args[0])
            elif (path := self._path_in(_subject(event, args))) is not None:
                self._notice_path(event, path, args, caller)
        finally:
            _busy_threads.discard(thread)

    @contextlib.contextmanager
    def so_far(self) -> Iterator["FileWatch"]:
        """A copy that other threads do not add to. What is done to files meanwhile on this thread is not seen."""
        try:
            _busy_threads.add(threading.get_ident())
            seen = copy.copy(self)
            vars(seen).update((name, copy.copy(part)) for name, part in vars(self).items() if type(part) in (set, dict))
            with self.native.held_still() if self.native else contextlib.nullcontext():
                yield seen
        finally:
            _busy_threads.discard(threading.get_ident())

    def _notice_path(self, event: str, path: str, args: tuple[Any, ...], caller: FrameType | None) -> None:
        if event in ("os.mkdir", "os.rename") or (event == "open" and args[2] & _WRITING):
            self.written.add(path)
            self.logs.update([path] if self._is_called_by(_LOGGERS, caller) else [])
        elif self._is_called_by(_MACHINERY + _GLOBBING, caller):
            if event == "open":
                self.opened_by_machinery.add(path)
        elif event == "open":
            self.updated.update([path] if args[2] & os.O_RDWR else [])
            if path not in self.opened:
                self.opened[path] = None if path in self.written else self._stamper.file(path)
                self._watch_directory(os.path.dirname(path))
        elif event in ("os.listdir", "os.scandir"):
            self.listed.add(path)
            self._watch_directory(path)
        elif event == "look up":
            self._notice_lookup(path, caller)
        else:
            self._notice_handing_over(path)
            if event == "sqlite3.connect":
                self.used.add(path + SQLITE_LOG)

    def _path_in(self, argument: object) -> str | None:
        if not isinstance(argument, str | bytes | os.PathLike) or not _may_be_path(path := os.fsdecode(argument)):
            return None
        if not os.path.isabs(path) and (here := _working_directory()) != self._directory:
            path = os.path.join(here or "", path)
        return None if self.is_ignored(path) else tidy(path)

    def _is_called_by(self, names: tuple[str, ...], frame: FrameType | None) -> bool:
        """Whether one of these lies between the event and the nearest code of the user's."""
        while frame is not None:
            module = str(frame.f_globals.get("__name__")).replace("pathlib._local", "pathlib")
            if f"{module}.{frame.f_code.co_name}".startswith(names):
                return True
            frame = frame.f_back if is_library_file(frame.f_code.co_filename) else None
        return False

    def _notice_pattern(self, event: str, args: tuple[Any, ...], caller: FrameType | None) -> None:
        if by_pathlib := event.startswith("pathlib"):
            root, pattern = args[0], os.path.join("**" if event.endswith("rglob") else "", args[1])
        else:
            pattern, is_recursive, root = os.fsdecode(args[0]), *args[1:3]
            pattern = pattern if is_recursive else pattern.replace("**", "*")
        path = self._path_in(os.path.join(glob.escape(os.fsdecode(root or "")), pattern))
        if path is not None and not self._is_called_by(_MACHINERY, caller):
            self.patterns[path] = by_pathlib
            self._watch_directory(file_stamps.root_of_pattern(path))

    def _notice_lookup(self, path: str, caller: FrameType | None) -> None:
        if path.endswith(NOTEBOOK):
            return
        if path not in self.looked_for:
            found = file_stamps.presence(path)
            if found == file_stamps.A_DIRECTORY and not self._is_narrow(path):
                return
            self.looked_for[path] = found
            self._watch_directory(path if found == file_stamps.A_DIRECTORY else os.path.dirname(path))
        askers = [frame.f_code.co_name for frame in (caller, caller and caller.f_back) if frame is not None]
        if self.native is None or _ASKS_ONLY_IF_THERE.isdisjoint(askers):  # Without inotify, it may be read unseen.
            self.used.add(path)

    def _notice_handing_over(self, path: str) -> None:
        if not os.path.isdir(path):
            self.used.add(path)
            self._watch_directory(os.path.dirname(path))
            if self.native is not None:
                self.native.watch(path)
        elif self._is_narrow(path) or self.absolute(path) == self._directory:
            if self.native is None:
                self.trees.add(path)
            else:
                self.native.watch_tree(path)

    def _notice_dataset(self, dataset: Any) -> None:
        """An HDF5 file may keep its data in others, anywhere. One that is missing reads as a fill value."""
        if (number := dataset.id.id) not in self._datasets:
            self._datasets.add(number)
            for path in filter(None, map(self._path_in, files_behind([dataset]))):
                self.used.add(path)
                self.looked_for.setdefault(path, file_stamps.presence(path))

    def _notice_other_readers(self, texts: Iterable[str]) -> None:
        for path in paths_among(texts):
            if os.path.isdir(path) and self._is_narrow(path):
                self.trees.add(path)
            elif os.path.isfile(path) and not self.is_ignored(path) and not path.endswith((".py", NOTEBOOK)):
                self.used.add(path)


def files_behind(objects: Iterable[Any]) -> set[str]:
    """Those of h5py's objects, which may answer from a buffer, and may have their data in other files."""
    paths = set()
    for value in filter(None, objects):  # One that has been closed is false.
        paths.add(own := value.file.filename)  # Past an external link, this is the other file.
        if isinstance(value, library_class("h5py", "Dataset")):
            names = [name for name, *_ in value.external or ()]
            names += [source.file_name for source in value.virtual_sources()] if value.is_virtual else []
            for name in set(names) - {"."}:  # HDF5 tries both places.
                paths.update((name, os.path.join(os.path.dirname(own), name)))
    return paths


def _subject(event: str, args: tuple[Any, ...]) -> object:
    """The argument that names the file."""
    if event == "sqlite3.connect" and isinstance(args[0], str) and args[0].startswith(("file:", ":memory:")):
        path = urllib.parse.unquote(urllib.parse.urlsplit(args[0]).path)
        return None if path == ":memory:" else path
    if event in ("os.listdir", "os.scandir") and args[0] is None:
        return "."
    return args[1] if event == "os.rename" else args[0]


def _may_be_path(text: str) -> bool:
    return 0 < len(text) <= _LONGEST_PATH and "\0" not in text and "://" not in text


def paths_among(texts: Iterable[str]) -> set[str]:
    """Also those in quotes within a text, as in a query or a command."""
    found = (each for text in texts for each in (text, *_QUOTED_PATH.findall(text[:_LONGEST_PATH])))
    return {tidy(os.path.expanduser(text)) for text in found if _may_be_path(text)}


def tidy(path: str) -> str:
    """After a link, ".." does not undo the step before it."""
    return path if ".." in path.split(os.sep) else os.path.normpath(path)


def _working_directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # It has been deleted.
        return None


def _install_hook() -> list[FileWatch]:
    """An audit hook cannot be removed, so there is one for the life of the process, from its first evaluation."""
    watches: list[FileWatch] = []
    events = _AUDIT_EVENTS

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if watches and event in events:
            for watch in tuple(watches):
                watch.notice(event, *args)

    sys.addaudithook(hook)
    in_forked_child(watches.clear)
    return watches


def is_watching() -> bool:
    """Whether a declaration is being evaluated, on any thread."""
    return bool(lasting_state().get(_WATCHES))


def count_as_read(texts: Iterable[str]) -> None:
    """Within an evaluation: any of these may name a file or a directory that other processes will read for it."""
    for watch in lasting_state().get(_WATCHES, [])[-1:]:
        watch.notice("read elsewhere", texts)


def _calls_to_wrap() -> Iterator[tuple[Any, str, str]]:
    for module_name, name, event in _WRAPPED:
        if hasattr(module := sys.modules.get(module_name), name):
            yield module, name, event
    for name in ("__getitem__", "read_direct"):
        if hasattr(dataset := getattr(sys.modules.get("h5py"), "Dataset", None), name):
            yield dataset, name, "read dataset"


@contextlib.contextmanager
def watching(texts: Iterable[str], has_handles: bool) -> Iterator[FileWatch]:
    """Surround an evaluation. `has_handles` says that one of its inputs may be a file that is already open."""
    watches = once(_WATCHES, _install_hook)
    watch = FileWatch()
    with contextlib.ExitStack() as stack:
        watch.native = stack.enter_context(native_reads.following(watch.is_ignored))
        watch.prepare(texts, has_handles)
        for owner, name, event in _calls_to_wrap():
            stack.enter_context(listening(owner, name, functools.partial(watch.notice, event)))
        try:
            watches.append(watch)
            yield watch
        finally:
            watches[:] = [other for other in watches if other is not watch]
