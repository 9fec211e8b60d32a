"""The set-up, and how to mend it."""

import os
import platform
import sys
from collections.abc import Iterator
from importlib import metadata

from ... import _library_internals as library_internals
from ..._data.pinned import PinnedMemory
from ..._declarations import file_reads
from ..._entries.keeper_link import KeeperLink
from ..._entries.settings import WorkspaceSettings
from ..._errors import Error
from ..._keeper import client, rendezvous
from ..._memory import selection, system
from ..._memory.backend import Backend
from ..._memory.selection import LazyBackend
from ..._units import format_size
from . import plain_text

_PACKAGES = (
    "gpuws",
    "numpy",
    "cupy-cuda12x",
    "cupy-cuda13x",
    "cupy",
    "cuda-bindings",
    "ipython",
    "ipykernel",
    "anywidget",
)
_NO_INOTIFY = (
    "there is no inotify, so what native code reads is seen only for HDF5, Arrow and paths that are spelled out. "
    "Use --watch, or on Linux raise fs.inotify.max_user_instances."
)
_POOL_LIMIT = "CUPY_GPU_MEMORY_LIMIT caps only CuPy's pool, and declarations pass it. GPUWS_CAPACITY caps them."
_FEW_DESCRIPTORS = 1024


def _versions() -> str:
    found = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        try:
            found.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            continue
    return ", ".join(found)


def _parking(backend: Backend, directory: str) -> str:
    try:
        if reason := backend.why_no_parking():
            return f"off, as {reason}"
    except Error as error:
        return f"unknown. {error}"
    room, place = backend.parking_room(directory)
    return f"{format_size(room)} to spare in {place}"


def _backend_rows(settings: WorkspaceSettings, lazy: LazyBackend) -> Iterator[tuple[str, str]]:
    try:
        backend = lazy()
    except Error as error:
        yield "backend", f"none. {error}"
        return
    reason = f", as {lazy.fallback_reason}" if lazy.fallback_reason else ""
    yield "backend", f"{backend.name}{reason}"
    for device, card in enumerate(backend.cards):
        state = backend.state(device)
        name = f"{state.name}, {card}" if backend.name == "cuda" else state.name
        yield (
            f"device {device}",
            f"{name}, {format_size(state.free_bytes)} free of {format_size(state.total_bytes)}",
        )
        yield from ((f"  {name}", answer) for name, answer in backend.findings(device))
    if error_name := backend.fatal_error():
        yield "context", f"unusable after a fatal CUDA error ({error_name}). Restart the kernel."
    if backend.shareable:
        yield "blocks", "shareable"
        yield "parking", _parking(backend, settings.park_dir)
    else:
        cause = "this system or driver has no shareable memory" if settings.shareable else "`shareable` is off"
        yield "blocks", f"plain allocations, as {cause}. Entries cannot survive a restart, be parked or be attached."


def _keeper_rows(settings: WorkspaceSettings, keeper: KeeperLink) -> Iterator[tuple[str, str]]:
    if sys.platform != "linux":
        yield "keeper", "needs Linux, so entries end with their process"
        return
    remedy = "GPUWS_RUNTIME_DIR chooses another place for it."
    try:
        pid, workspaces = client.survey(settings.runtime_dir)
    except rendezvous.Unavailable as error:
        yield "keeper", f"out of reach: {error}. {remedy}"
    else:
        directory = rendezvous.present_directory(settings.runtime_dir)
        if pid is not None:
            count = sum(len(workspace.arrays) for workspace in workspaces)
            yield "keeper", f"process {pid} in {directory}, holding {count} {'entry' if count == 1 else 'entries'}"
        elif keeper.problem:
            yield "keeper", f"could not start: {keeper.problem}. {remedy}"
        else:
            yield "keeper", f"not running; it starts in {directory} with the first entry"
    if name := keeper.workspace_name:
        yield "workspace", f"{name}; entries wait {settings.linger:g} s after a restart"
    elif not settings.linger:
        yield "workspace", "entries end with this process, as `linger` is 0"
    elif settings.shareable:
        yield "workspace", "has no name here, so entries end with this process. GPUWS_WORKSPACE gives it one."


def diagnose(
    settings: WorkspaceSettings,
    backend: LazyBackend,
    keeper: KeeperLink,
    pinned: PinnedMemory,
    spare: str | None = None,
) -> str:
    version, limit = selection.driver_version(), system.descriptor_limit()
    rows = [
        ("versions", _versions()),
        ("driver", "none" if version is None else f"CUDA {version[0]}.{version[1]}"),
    ]
    rows += [*_backend_rows(settings, backend), *_keeper_rows(settings, keeper)]
    if spare:
        rows.append(("spare", spare))
    rows.append(("capacity", format_size(settings.capacity) if settings.capacity else "no limit"))
    if os.environ.get("CUPY_GPU_MEMORY_LIMIT") and not settings.capacity:
        rows.append(("limit", _POOL_LIMIT))
    pinned_limit = settings.pinned_limit
    of_limit = "" if pinned_limit is None else f" of at most {format_size(pinned_limit)}"
    rows.append(("pinned", format_size(pinned.locks.nbytes) + of_limit))
    if not file_reads.sees_native_reads():
        rows.append(("files", _NO_INOTIFY))
    problems = filter(None, map(library_internals.problem_with, library_internals.RELIANCES))
    rows += [("library", f"{problem}. Upgrade gpuws, or use another release of the library.") for problem in problems]
    if limit is not None and limit < _FEW_DESCRIPTORS:
        rows.append(("descriptors", f"at most {limit}; a large array may take one. Raise `ulimit -n` for more."))
    return plain_text.aligned(rows)
