"""`%%gpu resume`, and the commands that take the names of runs as well as those of entries."""

from argparse import Namespace as Arguments

from . import entries
from .context import Context


def resume(context: Context, arguments: Arguments) -> object:
    from .. import resume_cells  # Only a notebook with runs pays for importing this.

    return resume_cells.run(context.shell, context.runtime.runs, arguments.name, arguments.body, arguments.fresh)


def _split(context: Context, names: list[str]) -> tuple[list[str], list[str]]:
    """The runs and the entries. An unknown name refuses them all."""
    runs = [name for name in dict.fromkeys(names) if name in context.runtime.runs.names()]
    others = [name for name in names if name not in runs or name in context.ws]
    if runs:
        context.runtime.store.require(others)
    return runs, others


def free(context: Context, arguments: Arguments) -> None:
    runs, arguments.names = _split(context, arguments.names)
    for name in runs:
        print(context.runtime.runs.free(name))
    if arguments.names:
        entries.free(context, arguments)


def restore(context: Context, arguments: Arguments) -> None:
    runs, arguments.names = _split(context, arguments.names)
    if arguments.torn or arguments.names or not runs:
        entries.restore(context, arguments)
    for name in runs:
        print(context.runtime.runs.accept(name))
