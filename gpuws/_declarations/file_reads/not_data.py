"""The places whose files belong to the system or to a library, and are no input of a declaration."""

import functools
import os
import re
import sys
import tempfile

from ..._entries.file_stamps import is_hub_reference
from ..._origins import installed_elsewhere

_THE_MACHINE = ("/proc/", "/sys/", "/dev/", "/etc/")
_SYSTEM = ("/lib", "/lib64", "/bin", "/sbin", "/usr/local/cuda", "/var/cache", "/var/lib/dpkg")
_IN_A_PREFIX = ("lib", "lib64", "libexec", "bin", "sbin", "share", "include", "etc", "conda-meta")
_IN_THE_HOME = (".cache", ".config", ".cupy", ".nv", ".triton", ".ipython", ".jupyter", ".local/share/jupyter")
_CACHE_VARIABLES = (
    "XDG_CACHE_HOME",
    "CUDA_CACHE_PATH",
    "CUPY_CACHE_DIR",
    "GPUWS_PARK_DIR",
    "HF_HOME",
    "HF_HUB_CACHE",
    "IPYTHONDIR",
    "JAX_COMPILATION_CACHE_DIR",
    "MPLCONFIGDIR",
    "NUMBA_CACHE_DIR",
    "TORCH_HOME",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
)
_ANYWHERE = re.compile("/(site-packages/|dist-packages/|__pycache__/|torchinductor_|models--)")


def _as_prefixes(directories: list[str]) -> tuple[str, ...]:
    return tuple({os.path.join(os.path.normpath(directory), "") for directory in directories} - {"/"})


@functools.lru_cache(maxsize=4)
def _places(home: str, caches: tuple[str | None, ...]) -> tuple[str, ...]:
    prefixes = {sys.prefix, sys.base_prefix, "/usr", "/usr/local"}
    installed = [os.path.join(prefix, name) for prefix in prefixes for name in _IN_A_PREFIX]
    own = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    in_home = [os.path.join(home, name) for name in _IN_THE_HOME]
    return _as_prefixes([*_SYSTEM, *installed, own, *in_home, *filter(None, caches)])


class NotData:
    """Paths are absolute. A data set may lie in a cache, so what the user has named there is data all the same."""

    def __init__(self) -> None:
        self._home = os.environ.get("HOME", "/")
        self._places = _places(self._home, tuple(map(os.environ.get, _CACHE_VARIABLES))) + installed_elsewhere()
        self._named: tuple[str, ...] = ()

    def allow(self, path: str) -> None:
        if self._is_a_librarys(path + "/"):
            self._named += (path + "/",)

    def _is_a_librarys(self, path: str) -> bool:
        return path.startswith(self._places) or _ANYWHERE.search(path) is not None

    def covers(self, path: str) -> bool:
        path += "/"
        if path.startswith(_THE_MACHINE) and not path.startswith("/dev/shm/"):
            return True
        return self._is_a_librarys(path) and not path.startswith(self._named) and not is_hub_reference(path)

    def is_too_wide(self, directory: str) -> bool:
        """Whether a mention of this directory says nothing about where the data is."""
        return directory in ("/", self._home, tempfile.tempdir or "/tmp")
