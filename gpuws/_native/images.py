"""One build of a shared library in this process, loaded from a private copy.

The loader hands out the old code again for a name or a file that it knows, and a linker that writes
over a loaded file crashes the process. A copy has neither problem.
"""

import _ctypes
import contextlib
import ctypes
import os
import shutil
import sys
import tempfile
from typing import Any

from .._errors import Error
from .._memory.system import file_version, libc

_UNIQUE, _WEAK = 10, 2  # Bindings, in the top half of a symbol's st_info.
_WEAKENED = bytes(_WEAK << 4 | info & 15 if info >> 4 == _UNIQUE else info for info in range(256))


def _prepare(path: str) -> bool:
    """Make a copy fit to load. False if it is an ELF file that ends early, on which the loader would crash."""
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    with open(path, "r+b") as file:
        if file.read(4) != b"\x7fELF":
            return True  # The loader says what it is.
        try:
            elf = ELFFile(file)
            ends = [segment["p_offset"] + segment["p_filesz"] for segment in elf.iter_segments()]
            if max([elf["e_shoff"] + elf["e_shnum"] * elf["e_shentsize"], *ends]) > os.path.getsize(path):
                return False
            # g++ makes the statics of inline functions unique, which would bind every build to the first one's.
            for table in elf.iter_sections("SHT_DYNSYM"):
                symbols = bytearray(table.data())
                infos = slice(4 if elf.elfclass == 64 else 12, None, table["sh_entsize"])
                symbols[infos] = symbols[infos].translate(_WEAKENED)
                file.seek(table["sh_offset"])
                file.write(symbols)
        except (ELFError, OverflowError, ValueError):
            return False
    return True


def _new_file(path: str) -> str:
    """Beside the original if possible, where `$ORIGIN` finds the libraries that it needs."""
    directory, name = os.path.split(os.path.realpath(path))
    try:
        descriptor, copy = tempfile.mkstemp(f"-{name}", ".gpuws-", directory)
    except OSError:
        descriptor, copy = tempfile.mkstemp(f"-{name}", "gpuws-")
    os.close(descriptor)
    return copy


class Image:
    """`users` counts the reasons to keep it loaded: being the newest, calls under way, adopted memory."""

    def __init__(self, path: str) -> None:
        self.users = 1
        self._functions: dict[str, Any] = {}
        copy = None
        try:
            self.version = file_version(os.stat(path))
            if not os.path.isfile(path):
                raise Error(f"Cannot load {path}: it is not a file. Give the path of a shared library.")
            copy = _new_file(path)
            shutil.copyfile(path, copy)
            if file_version(os.stat(path)) != self.version or not _prepare(copy):
                raise Error(f"Cannot load {path}: it is incomplete. Try again when the build has finished.")
            self._library = ctypes.CDLL(copy)
        except OSError as error:
            cause = error.strerror or str(error).replace(f"{copy}: ", "")
            raise Error(f"Cannot load {path}: {cause}. Build it as a shared library, and try again.") from None
        finally:
            if copy is not None:
                with contextlib.suppress(OSError):  # Windows keeps a loaded file.
                    os.unlink(copy)

    def function(self, name: str) -> Any:
        """None if there is no such symbol."""
        if name not in self._functions:
            with contextlib.suppress(AttributeError):
                self._functions[name] = self._library[name]
        return self._functions.get(name)

    def own_function(self, name: str) -> Any:
        """Unlike `function`, this does not take one from a library that this one links."""
        function = self.function(name)
        if function is None or sys.platform != "linux":
            return function
        found = (ctypes.c_char_p * 4)()  # A Dl_info, which starts with the file's name.
        libc().dladdr(function, found)
        return function if found[0] == os.fsencode(self._library._name) else None

    def unload(self) -> None:
        self._functions.clear()
        getattr(_ctypes, "FreeLibrary" if sys.platform == "win32" else "dlclose")(self._library._handle)
