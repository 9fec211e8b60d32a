"""Carrying out the `%gpu` lines that declare: an assignment, a `build` cell, or `load`."""

from contextlib import ExitStack
from types import ModuleType
from typing import Any

from .._api import files
from .._api.runtime import Runtime
from .._api.workspace import GPUWorkspace
from .._declare.declaration import Declaration, paths_to_watch
from .._declare.recipe import Recipe
from .._errors import Error
from .._files import loading
from . import callers, status_lines
from .file_lines import FileLine
from .parsing import Flags


class Declarations:
    def __init__(self, shell: Any, ws: GPUWorkspace, runtime: Runtime, package: ModuleType) -> None:
        self._shell = shell
        self._ws = ws
        self._runtime = runtime
        self._package = package

    def declare(self, source: Recipe, flags: Flags, quiet: bool) -> None:
        namespace = self._shell.user_ns
        self._require_top_level(source.names[0])
        self._bind_what_it_steps_from(source)
        defaults = {"xp": self._runtime.backend().xp, "gpuws": self._package}
        self._carry_out(source.declaration(namespace, defaults), flags, quiet)

    def load(self, line: FileLine) -> None:
        self._require_top_level(line.name)
        path = loading.path_text(line.path)
        text = f"load {line.name} {path!r}" + ("" if line.key is None else f" --key {line.key!r}")
        with ExitStack() as stack:

            def evaluate() -> list[Any]:
                found = stack.enter_context(loading.opened(path, line.key, line.name, as_tensors=line.flags.as_object))
                return [files.load_tensors(line.name, found) if line.flags.as_object else found]

            self._carry_out(Declaration((line.name,), text, "__main__", evaluate=evaluate), line.flags, line.quiet)

    def _require_top_level(self, name: str) -> None:
        if callers.is_inside_function(self._shell.user_ns):
            raise Error(
                f"%gpu cannot bind a name inside a function or class. Declare it at the top level, or write: "
                f"{name} = gpuws.workspace().declare({name!r}, lambda: ...)"
            )

    def _bind_what_it_steps_from(self, source: Recipe) -> None:
        """`%gpu u = step(u)` goes on from a kept `u`, even one that has no variable yet after a restart."""
        for name in source.reads.globals.intersection(source.names):
            if name not in self._shell.user_ns and name in self._ws and self._runtime.store.require([name])[0].kept:
                self._ws.restore(name)

    def _carry_out(self, declaration: Declaration, flags: Flags, quiet: bool) -> None:
        namespace = self._shell.user_ns
        declaration = declaration._replace(
            keep=flags.keep or flags.once,
            once=flags.once,
            fresh=flags.fresh,
            device=flags.device,
            watch=paths_to_watch(flags.watch),
            namespace=namespace,
            in_loop=any(map(callers.is_in_loop, callers.notebook_frames(namespace))),
            as_object=flags.as_object,
            on_cluster=flags.on_cluster,
        )
        status_lines.show(self._runtime.overview, self._runtime.declarer.declare(declaration), quiet)
