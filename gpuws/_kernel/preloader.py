"""A spare's imports: doing them unseen, and telling whether a fresh kernel would still get the same."""

import builtins
import contextlib
import functools
import io
import logging
import os
import site
import sys
import warnings
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from typing import Any, NoReturn

from .gate import Gate, Preloaded, cuda_state, origin_of
from .import_log import Environment, Step
from .installed import is_installed, metadata_in, package_of


def _stamp(path: str) -> tuple[int, ...] | None:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


class _NotingOpen:
    """Stands in for `open`. A library may keep it in a class, where a function would become a method."""

    def __init__(self) -> None:
        functools.update_wrapper(self, open)
        self.plain = open
        self.modes: dict[str, str] | None = {}

    def __call__(self, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if self.modes is not None and isinstance(file, str | os.PathLike):
            self.modes.setdefault(os.path.abspath(os.fsdecode(file)), mode)
        return self.plain(file, mode, *arguments, **options)


class Preloader:
    def __init__(self, app: Any, environment: Environment, gate: Gate, give_up: Callable[[str], NoReturn]) -> None:
        self._app, self._environment, self._gate, self._give_up = app, environment, gate, give_up
        self._left_out: list[str] = []
        self._open = _NotingOpen()
        self._origins: dict[str, str | None] = {}
        self._directory = os.getcwd()
        self._folders = [*filter(None, sys.path), site.getusersitepackages()]
        self._packages = list(map(metadata_in, self._folders))
        files = [getattr(module, "__file__", None) for module in list(sys.modules.values())]
        for folder in app.config_file_paths:
            files += [f"{folder}/ipython{app}_config.{kind}" for app in ("", "_kernel") for kind in ("py", "json")]
        self._stamps = {file: _stamp(file) for file in files if isinstance(file, str)}

    def is_current(self) -> bool:
        return (
            os.path.samefile(self._directory, os.curdir)
            and self._packages == list(map(metadata_in, self._folders))
            and all(_stamp(file) == stamp for file, stamp in self._stamps.items())
            and all(origin_of(name) == origin for name, origin in self._origins.items() if origin)
        )

    def preload(self, step: Step, left_out: list[str], kernels_own: set[str]) -> None:
        self._left_out, preloaded, before = left_out, Preloaded(step), set(sys.modules)
        had_started_cuda, _ = cuda_state()
        self._environment.apply(step.variables)
        variables = self._environment.variables()
        with self._watching(preloaded), self._holding_back_output(preloaded):
            __import__(step.module)
        preloaded.variables_set = dict(self._environment.variables().items() - variables.items())
        self._environment.reset()
        has_started_cuda, has_context = cuda_state()
        if has_context:
            self._give_up(f"{step.module} makes a CUDA context")
        preloaded.started_cuda = has_started_cuda and not had_started_cuda
        new = [name for name in list(sys.modules) if name not in before and package_of(name) not in kernels_own]
        preloaded.origins = {name: origin_of(name) for name in new}
        self._origins |= preloaded.origins
        self._gate.add(preloaded)

    @contextlib.contextmanager
    def _watching(self, preloaded: Preloaded) -> Iterator[None]:
        """Note the modules, variables and files that an import reads. People edit a settings file, and restart."""
        plain_environ: Any = type(os.environ)

        class NotingEnviron(plain_environ):  # type: ignore[misc]
            def __getitem__(self, name: str) -> Any:
                preloaded.variables_read.add(name)
                return super().__getitem__(name)

        os.environ.__class__ = NotingEnviron
        modes: dict[str, str] = {}
        self._gate.recording, self._open.modes = preloaded, modes
        builtins.open = io.open = self._open
        sys.meta_path.insert(0, self)
        yield
        sys.meta_path.remove(self)
        os.environ.__class__ = plain_environ
        builtins.open = io.open = self._open.plain
        self._gate.recording = self._open.modes = None
        for file, mode in modes.items():
            if "r" in mode and not file.startswith(("/proc/", "/sys/")) and os.path.dirname(file) != "/dev":
                self._stamps.setdefault(file, _stamp(file))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """As a finder, it stamps each module, and sees to it that none of the user's is run."""
        finders = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is not None and spec.has_location and spec.origin:
            was_generated = "w" in (self._open.modes or {}).get(spec.origin, "")
            if name in self._left_out or not (was_generated or is_installed(spec.origin)):
                spec.loader = self  # type: ignore[assignment]  # A library may ask whether it exists.
            else:
                self._stamps[spec.origin] = _stamp(spec.origin)
        return spec

    def create_module(self, spec: ModuleSpec) -> NoReturn:
        self._give_up(f"it may not import {spec.name}, which is the user's or is left out")

    exec_module = create_module

    @contextlib.contextmanager
    def _holding_back_output(self, preloaded: Preloaded) -> Iterator[None]:
        """The streams stay in place, since handlers and progress bars keep the one that they find."""
        app, session, outputs = self._app, self._app.session, preloaded.outputs

        def send(stream: Any, message: Any, content: Any = None, **options: Any) -> None:
            kind, content = (
                (message, content) if isinstance(message, str) else (message["msg_type"], message["content"])
            )
            if kind == "stream":
                outputs.append(lambda: getattr(sys, content["name"]).write(content["text"]))
            else:
                outputs.append(
                    lambda: session.send(stream, kind, content, **options | {"parent": app.shell.get_parent()})
                )

        def show_warning(*warning: Any) -> None:
            outputs.append(lambda: warnings.warn_explicit(*warning[:4]))  # The notebook's filters then have their say.

        handlers, plain_show_warning = logging.root.handlers[:], warnings.showwarning
        session.send, warnings.showwarning = send, show_warning  # type: ignore[assignment]
        yield
        sys.stdout.flush()
        sys.stderr.flush()
        del session.send
        if warnings.showwarning is show_warning:
            warnings.showwarning = plain_show_warning
        preloaded.root_handlers = [handler for handler in logging.root.handlers if handler not in handlers]
        logging.root.handlers[:] = handlers
