"""Loading and unloading. What was installed is remembered on the shell, where any reload can find it."""

from contextlib import ExitStack
from types import ModuleType
from typing import Any

from traitlets.config import Config

from .._errors import Error
from .._workspace.workspace import GPUWorkspace, the_runtime, the_workspace
from . import name_errors
from .commands.completion import make_matcher
from .commands.context import Context
from .commands.continuation import join_declarations
from .commands.magics import make_magic
from .notebook import Notebook
from .panel import Panels

_INSTALLED = "_gpuws_installed"


def _apply_config(shell: Any, ws: GPUWorkspace) -> None:
    """Take the settings from a profile or an earlier %config, without undoing later ones on a reload."""
    seen = ws.config.get("GPUWorkspace", {})
    for name, value in shell.config.get("GPUWorkspace", {}).items():
        if name not in seen or seen[name] != value:
            try:
                ws.update_config(Config({"GPUWorkspace": {name: value}}))
            except Error as error:
                print(f"gpuws: {error}")


def _remove_magic(shell: Any) -> None:
    for magics in shell.magics_manager.magics.values():
        magics.pop("gpu", None)
    vars(shell.magics_manager.user_magics).pop("gpu", None)


def load(shell: Any, package: ModuleType) -> None:
    unload(shell)
    ws, runtime = the_workspace(), the_runtime()
    _apply_config(shell, ws)
    package.workspace()  # It joins the kernel.
    with ExitStack() as undo:
        notebook = Notebook(shell, runtime)
        notebook.open()
        undo.callback(notebook.close)
        panels = Panels(shell, ws, runtime, notebook)
        undo.callback(panels.close)
        context = Context(shell, ws, runtime, package, panels.show)
        shell.register_magic_function(make_magic(context), "line_cell", "gpu")
        undo.callback(_remove_magic, shell)

        def explain_name_error(result: Any) -> None:
            notebook.guarded(name_errors.explain_after_cell, runtime.store, result)

        shell.events.register("post_run_cell", explain_name_error)
        undo.callback(shell.events.unregister, "post_run_cell", explain_name_error)
        for members, member in (
            (shell.configurables, ws),
            (shell.input_transformer_manager.line_transforms, join_declarations),
            (shell.Completer.custom_matchers, make_matcher(context)),
        ):
            members.append(member)
            undo.callback(_discard, members, member)
        setattr(shell, _INSTALLED, undo.pop_all())


def _discard(members: list[Any], member: object) -> None:
    members[:] = [other for other in members if other is not member]


def unload(shell: Any) -> None:
    """Arrays stay valid, and kept ones stay kept."""
    installed = vars(shell).pop(_INSTALLED, None)
    if installed is not None:
        installed.close()
