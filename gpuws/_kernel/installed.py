"""Telling installed libraries from the user's code, of which editable installs are part."""

import functools
import os
import site
import sys
import sysconfig
from pathlib import Path
from types import FrameType

_GPUWS = os.path.dirname(os.path.dirname(__file__))
_LIBRARY_FOLDERS = [_GPUWS, sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
_LIBRARY_PREFIXES = tuple(os.path.realpath(folder) + os.sep for folder in _LIBRARY_FOLDERS)
_METADATA = (".dist-info", ".egg-info", ".egg-link", ".pth")


def package_of(module: str) -> str:
    return module.partition(".")[0]


def metadata_in(folder: str) -> list[str]:
    """What installers have left there. It changes when a package is installed or removed."""
    try:
        return sorted(os.path.join(folder, name) for name in os.listdir(folder) if name.endswith(_METADATA))
    except OSError:
        return []


@functools.cache
def _installed_by(metadata: str) -> set[str]:
    """The files and folders that a wheel put beside its metadata."""
    try:
        return {line.partition(",")[0].partition("/")[0] for line in Path(metadata, "RECORD").read_text().splitlines()}
    except (OSError, ValueError):
        return set()


@functools.cache
def _was_installed(folder: str, name: str) -> bool:
    return any(name in _installed_by(metadata) for metadata in metadata_in(folder))


@functools.cache
def is_installed(file: str) -> bool:
    """Whether it lies among Python's libraries, or pip put it where it is, as with `--target`."""
    if os.path.realpath(file).startswith(_LIBRARY_PREFIXES):
        return True
    folders = [os.path.join(folder, "") for folder in map(os.path.abspath, filter(None, sys.path))]
    return any(_was_installed(f, file.removeprefix(f).partition(os.sep)[0]) for f in folders if file.startswith(f))


def library_of(frame: FrameType) -> str:
    """The name of the installed module whose code this is, or "" for the user's code."""
    name, file = frame.f_globals.get("__name__"), frame.f_globals.get("__file__")
    return name if isinstance(name, str) and name != "__main__" and isinstance(file, str) and is_installed(file) else ""


def caller() -> FrameType:
    """The nearest frame that is neither this package's nor the standard library's."""
    frame = sys._getframe(1)
    while frame.f_back is not None:
        package = package_of(str(frame.f_globals.get("__name__")))
        if package != __package__ and package not in sys.stdlib_module_names:
            break
        frame = frame.f_back
    return frame
