"""What a running kernel has imported, and under which environment variables."""

import contextlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from .installed import caller, is_installed, library_of, package_of

Variables = dict[str, str | None]  # Those that differ from the kernel's first environment. None is a deleted one.
DIRECTORY = "the working directory"  # Libraries read it as they do a variable, so it is treated as one.
_ON_BEHALF_OF_THE_USER = ("IPython.core.extensions", "IPython.core.magics.extension", "IPython.core.shellapp")


class Step(NamedTuple):
    """An import of an installed module that was not part of importing another."""

    module: str
    importer: str  # The installed module that asked for it, or "" if the user's code did.
    variables: Variables
    notebook_variables: Variables  # Those of them that the notebook set.


def importer() -> str:
    name = library_of(caller())
    return "" if name in _ON_BEHALF_OF_THE_USER else name


def _directory() -> str | None:
    with contextlib.suppress(OSError):
        return os.getcwd()
    return None


class Environment:
    """Follows the variables, and who sets them.

    Those that libraries set for themselves come and go with the work that a kernel does, and after a restart it does
    less. They must not be taken for an edit to the notebook.
    """

    def __init__(self) -> None:
        self.before_notebook_sets: Callable[[str, str | None], None] = lambda name, value: None
        self.first: Variables = {**os.environ, DIRECTORY: _directory()}
        self._changed: Variables = {}
        self._set_by_notebook: set[str] = {DIRECTORY}
        self._is_applying = False
        putenv, unsetenv = os.putenv, os.unsetenv

        def put(name: Any, value: Any, /) -> None:
            self._change(os.fsdecode(name), os.fsdecode(value), lambda: putenv(name, value))

        def unset(name: Any, /) -> None:
            self._change(os.fsdecode(name), None, lambda: unsetenv(name))

        os.putenv, os.unsetenv = put, unset  # `os.environ` calls these.

    def _change(self, name: str, value: str | None, change: Callable[[], None]) -> None:
        frame = caller()
        # `%env` and `load_dotenv` are libraries too, but pass on a name that their own code does not spell.
        spelled = (*frame.f_code.co_consts, *map(frame.f_globals.get, frame.f_code.co_names))
        is_librarys = library_of(frame) and name in (text for text in spelled if type(text) is str)
        if self._is_applying or is_librarys or _is_importing_library():
            self._set_by_notebook.discard(name)
        else:
            self.before_notebook_sets(name, value)
            self._set_by_notebook.add(name)
        change()
        self._changed[name] = value

    def variables(self) -> Variables:
        now = self._changed | {DIRECTORY: _directory()}
        return {name: value for name, value in now.items() if value != self.first.get(name)}

    def notebook_variables(self) -> Variables:
        return {name: value for name, value in self.variables().items() if name in self._set_by_notebook}

    def apply(self, variables: Variables) -> None:
        """Set them as a library would."""
        self._is_applying = True
        try:
            for name, value in variables.items():
                if name == DIRECTORY:
                    os.chdir(value or "")
                elif value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
        finally:
            self._is_applying = False

    def reset(self) -> None:
        self.apply({name: self.first.get(name) for name in self.variables()})


def _is_importing_library() -> bool:
    return any(f.f_code.co_name == "<module>" and library_of(f) for f, _ in traceback.walk_stack(sys._getframe()))


class ImportLog:
    """A finder for `sys.meta_path` that finds nothing, and notes what it is asked for."""

    def __init__(self, environment: Environment, kernels_own: set[str]) -> None:
        self._environment = environment
        self._kernels_own = kernels_own
        self._sought: dict[str, Step] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name not in sys.modules and package_of(name) not in self._kernels_own and not _is_importing_library():
            self._sought.pop(name, None)  # An earlier search only asked whether it exists.
            variables = self._environment.variables(), self._environment.notebook_variables()
            self._sought[name] = Step(name, importer(), *variables)

    def take_new_steps(self) -> list[Step]:
        steps = [self._sought.pop(name, None) for name in list(self._sought) if name in sys.modules]
        return [step for step in steps if step is not None and _is_installed_module(step.module)]


def _is_installed_module(name: str) -> bool:
    file = inspect.getattr_static(sys.modules.get(name), "__file__", None)  # A lazy module must stay lazy.
    return isinstance(file, str) and is_installed(file)
