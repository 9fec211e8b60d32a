"""Shared libraries that take arrays as arguments, and that load their new code after a rebuild."""

import ctypes
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._data.loading import path_text
from .._errors import Error, public
from .._memory import foreign
from .._memory.system import absolute_path, file_version
from .._process import renew_at_fork, uninterrupted
from . import handles
from .images import Image
from .state import Native, native


class MissingFunction(Error, AttributeError):
    pass


def _checked_integer(value: int, ctype: Any) -> int:
    """ctypes would wrap it round in silence."""
    if getattr(ctype, "_type_", None) in tuple("bBhHiIlLqQ") and ctype(value).value != value:
        raise Error(f"{value} does not fit {ctype.__name__}. Widen the parameter.")
    return value


def _converted(value: Any, ctype: Any) -> Any:
    if (view := handles.view_of(value.array if foreign.is_handle(value) else value)) is not None:
        pointer = handles.pointer_to(view)
        if ctype is None or ctype is ctypes.c_void_p or isinstance(pointer, ctype):
            return pointer
        if issubclass(ctype, ctypes._Pointer) and issubclass(ctype._type_, ctypes.Structure):
            return ctypes.cast(pointer, ctype)
        if hasattr(ctype, "_dtype_") and isinstance(view, np.ndarray):  # NumPy's ndpointer checks it.
            return view
        raise Error(f"an array of {view.dtype} is not a {ctype.__name__}. Convert it, or change argtypes.")
    if ctype is not None:
        return _checked_integer(int(value), ctype) if isinstance(value, int | np.integer) else value
    if isinstance(value, int | np.integer | np.bool_):  # Registers and stack slots hold narrower integers alike.
        ctype = ctypes.c_int64 if value < 0 else ctypes.c_uint64
        return ctype(_checked_integer(int(value), ctype))
    if isinstance(value, np.float32 | np.float64):
        return (ctypes.c_float if value.itemsize == 4 else ctypes.c_double)(float(value))
    if isinstance(value, float):
        raise Error("C may want a float or a double. Pass np.float32(x) or np.float64(x), or set argtypes.")
    return value


class Function:
    """`argtypes`, `restype` and `errcheck` are as in ctypes, and outlast a rebuild."""

    def __init__(self, library: "Library", name: str) -> None:
        self.__name__ = name
        self.argtypes: Sequence[Any] | None = None
        self.restype: Any = ctypes.c_int
        self.errcheck: Any = None
        self._library = library

    @public
    def __call__(self, *given: Any) -> Any:
        name, converted, argtypes = self.__name__, [], self.argtypes
        if argtypes is not None and len(given) != len(argtypes):
            raise Error(f"{name} has {len(argtypes)} argtypes, and was given {len(given)} arguments.")
        for position, value in enumerate(given):
            try:
                converted.append(_converted(value, None if argtypes is None else argtypes[position]))
            except Error as error:
                raise Error(f"{name}, argument {position + 1}: {error}") from None
        image = None
        try:
            with uninterrupted():
                image = self._library._acquire()
            function = self._library._function_of(image, name)
            function.argtypes, function.restype = argtypes, self.restype
            result = function(*converted)
        except ctypes.ArgumentError as error:
            raise Error(f"{name}, {error}. Pass an array, a number or a ctypes value that suits argtypes.") from None
        finally:
            if image is not None:
                self._library._release(image)
        return result if self.errcheck is None else self.errcheck(result, self, given)

    def __repr__(self) -> str:
        return f"<Function {self.__name__} of {self._library._path}>"


class Library:
    """Each attribute is one of the library's C functions, so its own names all start with an underscore."""

    def __init__(self, state: Native, path: str) -> None:
        self._state = state
        self._path = path
        self._cleanup = "gpuws_cleanup"
        self._lock = threading.RLock()
        renew_at_fork(self, "_lock")
        self._leased = threading.local()
        self._newest = Image(path)
        self._images = [self._newest]  # Those that have not been cleaned up.

    def _acquire(self) -> Image:
        """The code to call: the newest on disk, unless this thread is freeing what older code allocated."""
        with self._lock:
            image: Image | None = getattr(self._leased, "image", None)
            replaced = None
            if image is None and not self._is_current():
                replaced, self._newest = self._newest, Image(self._path)
                self._images.append(self._newest)
            image = image or self._newest
            image.users += 1
        if replaced is not None:
            self._release(replaced)
        return image

    def _is_current(self) -> bool:
        try:
            return file_version(os.stat(self._path)) == self._newest.version
        except OSError:
            return False

    def _release(self, image: Image) -> None:
        with self._lock:
            image.users -= 1
            is_unused = not image.users
        if is_unused:
            self._state.idle.add(lambda: self._retire(image))

    def _retire(self, image: Image) -> None:
        if self._clean_up(image):
            self._state.idle.add(image.unload)  # After whatever work the clean-up has queued.

    def _clean_up(self, image: Image) -> bool:
        if image not in self._images:
            return False
        self._images.remove(image)
        if (function := image.own_function(self._cleanup)) is not None:
            function.argtypes, function.restype = (), None
            function()
        return True

    def _leave(self) -> None:
        for image in list(self._images):
            self._clean_up(image)

    def _function_of(self, image: Image, name: str) -> Any:
        if (function := image.function(name)) is None:
            raise MissingFunction(f'{self._path} has no function {name}. In C++, declare it extern "C".')
        return function

    @public
    def __getattr__(self, name: str) -> Function:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    @public
    def __getitem__(self, name: str) -> Function:
        # No reload happens here, since in `adopt(lib.make(), free=lib.destroy)` both functions must come from one
        # build.
        if self._newest.function(name) is None:
            with uninterrupted():
                image = self._acquire()
                try:
                    self._function_of(image, name)
                finally:
                    self._release(image)
        function: Function = (
            Function(self, name) if name[0] == "_" else vars(self).setdefault(name, Function(self, name))
        )
        return function

    def __repr__(self) -> str:
        return f"<Library {self._path}>"


class LibraryLease:
    """Keeps loaded the code that a `free` function may call, and makes its calls reach that code. Enter it once."""

    def __init__(self, state: Native, free: object) -> None:
        own: list[Any] = [each for each in state.libraries.values() if each is getattr(free, "_library", None)]
        self._held: list[tuple[Library, Image]] = []
        for library in own or list(state.libraries.values()):
            with library._lock:
                library._newest.users += 1
                self._held.append((library, library._newest))

    def __enter__(self) -> None:
        for library, image in self._held:
            library._leased.image = image

    def __exit__(self, *_: object) -> None:
        for library, image in self._held:
            library._leased.image = None
            library._release(image)


@public
def library(path: str | os.PathLike[str], cleanup: str | None = None) -> Library:
    """Load a shared library; for a path that is loaded already, return the same object.

    Its `void gpuws_cleanup(void)`, or the function that `cleanup` names, runs once for each build: when its code
    is dropped, or at exit.
    """
    state, absolute = native(), absolute_path(path_text(path))
    with state.lock:
        if absolute not in state.libraries:
            state.libraries[absolute] = Library(state, absolute)
        found: Library = state.libraries[absolute]
        found._cleanup = cleanup or found._cleanup
        return found
