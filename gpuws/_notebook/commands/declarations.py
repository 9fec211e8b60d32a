"""The commands that bind a name: an assignment, `build`, `load`, `attach` and `kernel`."""

import os
from argparse import Namespace as Arguments
from collections.abc import Container
from contextlib import ExitStack
from typing import Any

from ..._data import loading
from ..._declarations import recipe
from ..._declarations.declaration import Declaration, paths_to_watch
from ..._declarations.results import Outcome, with_notes
from ..._entries.entry import Entry
from ..._entries.user_threads import notebook_frames
from ..._errors import Error
from ..._saved.borrowing import checked_request
from ..._units import is_name
from ..._workspace import files
from .. import callers, status_lines
from .context import Context


def assign(context: Context, arguments: Arguments) -> None:
    _declare_from(context, recipe.from_assignment(arguments.rest), arguments)


def build(context: Context, arguments: Arguments) -> None:
    body = context.shell.transform_cell(arguments.body)
    _declare_from(context, recipe.from_body(tuple(arguments.names), body), arguments)


def _declare_from(context: Context, source: recipe.Recipe, arguments: Arguments) -> None:
    _require_top_level(context, source.names[0])
    _bind_what_it_steps_from(context, source)
    defaults = {"xp": context.runtime.backend().xp, "gpuws": context.package}
    declaration = source.declaration(context.namespace, defaults)
    # One that builds on its own name, as when it wraps a model, takes that as the runs above it have left it.
    own_inputs = source.reads.globals.intersection(source.names)
    outcomes = _declare(context, declaration, arguments, arguments.object, arguments.cluster, own_inputs)
    status_lines.show(context.runtime.overview, outcomes, arguments.quiet)


def load(context: Context, arguments: Arguments) -> None:
    name, path, key = arguments.name, loading.path_text(arguments.path), arguments.key
    if name == "_":
        raise Error("A declaration needs a name other than _, which discards a value.")
    _require_top_level(context, name)
    text = f"load {name} {path!r}" + ("" if key is None else f" --key {key!r}")
    notes: list[str] = []
    with ExitStack() as stack:

        def evaluate() -> list[Any]:
            file = path
            if os.path.isdir(path):
                file = loading.checkpoint_in(path)
                notes[:] = [f"from {file}"]
            found = stack.enter_context(loading.opened(file, key, name, as_tensors=arguments.torch))
            return [files.load_tensors(name, found) if arguments.torch else found]

        declaration = Declaration((name,), text, "__main__", evaluate=evaluate)
        (outcome,) = _declare(context, declaration, arguments, as_object=arguments.torch)
    outcome = outcome._replace(status=with_notes(outcome.status, notes))
    status_lines.show(context.runtime.overview, [outcome], arguments.quiet)


def _require_top_level(context: Context, name: str) -> None:
    if callers.is_inside_function(context.namespace):
        raise Error(
            f"%gpu cannot bind a name inside a function or class. Declare it at the top level, or write: "
            f"{name} = gpuws.workspace().declare({name!r}, lambda: ...)"
        )


def _bind_what_it_steps_from(context: Context, source: recipe.Recipe) -> None:
    """`%gpu u = step(u)` goes on from a kept `u`, even one that has no variable yet after a restart."""
    for name in source.reads.globals.intersection(source.names):
        if name not in context.namespace and name in context.ws and context.runtime.store.require([name])[0].kept:
            context.ws.restore(name)


def _declare(
    context: Context,
    declaration: Declaration,
    arguments: Arguments,
    as_object: bool,
    on_cluster: bool = False,
    own_inputs: Container[str] = (),
) -> list[Outcome]:
    namespace = context.namespace
    declaration = declaration._replace(
        keep=arguments.keep or arguments.once,
        once=arguments.once,
        fresh=arguments.fresh,
        device=arguments.device,
        watch=paths_to_watch(arguments.watch),
        namespace=namespace,
        in_loop=any(map(callers.is_in_loop, notebook_frames(namespace))),
        as_object=as_object,
        on_cluster=on_cluster,
    )
    notes = context.runtime.hand_back(names := [name for name in declaration.names if name not in own_inputs])
    outcomes = context.runtime.declarer.declare(declaration)
    if context.runtime.is_in_run():
        _refuse_modified(context, [each.entry for each in outcomes if each.entry.name in names])
    return [
        outcome._replace(status=with_notes(outcome.status, [notes[outcome.entry.name]]))
        if outcome.entry.name in notes and not outcome.status.startswith("rebuilt")
        else outcome
        for outcome in outcomes
    ]


def _refuse_modified(context: Context, entries: list[Entry]) -> None:
    """A run can only undo its changes to what it found when it began."""
    for name in (entry.name for entry in entries if context.runtime.contents.is_modified(entry)):
        raise Error(
            f"{name} has been changed since it was declared, so this run would not give the numbers of a clean one. "
            f"Move its declaration to a cell above, and discard those changes with %gpu free {name}."
        )


def attach(context: Context, arguments: Arguments) -> None:
    runtime, variable = context.runtime, arguments.as_ or arguments.name
    if not is_name(variable):
        raise Error(f"{variable!r:.60} cannot be a variable's name. Give one that can with --as.")
    wanted = checked_request(arguments.name, arguments.from_, arguments.checkpoint)
    if callers.is_inside_function(context.namespace):
        call = f"gpuws.attach({wanted.name!r}, {wanted.workspace!r})"
        raise Error(f"%gpu cannot bind a name inside a function or class. Write: {variable} = {call}")
    runtime.store.refresh()
    outcome = runtime.attacher().attach(wanted, variable, context.namespace)
    status_lines.show(runtime.overview, [outcome], arguments.quiet)


def kernel(context: Context, arguments: Arguments) -> None:
    from . import kernel_cells  # Only a notebook with kernels pays for importing the compiler.

    kernel_cells.run(context.namespace, arguments.rest, arguments.body)
