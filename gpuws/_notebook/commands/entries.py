"""The commands that report on the workspace, and those that free, keep, restore, refresh or move its entries."""

import itertools
from argparse import Namespace as Arguments

from IPython.display import display

from ..._declarations.results import Outcome
from ..._units import format_list, format_size, printable
from ..._workspace.reports import readers, workspaces
from ..._workspace.reports.doctor import diagnose
from ..._workspace.reports.runs import run_in, shown_titles
from .. import keep_lines, restore_lines, tables
from ..jupyter_kernel import describe_spare
from ..status_lines import MOST_LINES, status_line
from .context import Context


def ls(context: Context, arguments: Arguments) -> None:
    display(tables.as_bundle(context.ws.snapshot()), raw=True)


def ls_workspaces(context: Context, arguments: Arguments) -> None:
    print(workspaces.listing(context.ws.runtime_dir, context.runtime.store.keeper.workspace_name))


def panel(context: Context, arguments: Arguments) -> None:
    context.show_panel(arguments.dock)


def why(context: Context, arguments: Arguments) -> None:
    print(context.ws.why(arguments.name, deep=arguments.deep))


def doctor(context: Context, arguments: Arguments) -> None:
    runtime = context.runtime
    print(diagnose(context.ws, runtime.backend, runtime.store.keeper, runtime.transfers.pinned, describe_spare()))


def trim(context: Context, arguments: Arguments) -> None:
    print(f"gave back {format_size(context.ws.trim())}")


def free(context: Context, arguments: Arguments) -> None:
    _free(context, arguments.names)


def free_all(context: Context, arguments: Arguments) -> None:
    runtime = context.runtime
    runtime.catch_up()
    if any(run_in(entry.title) for entry in runtime.store.checkpoints()):
        runtime.runs.undo_all()
    names = [entry.name for entry in runtime.store.current()]
    if copies := runtime.store.checkpoints():
        runtime.checkpoints.drop(*(each.label for each in runtime.checkpoints.all()))
        print(f"freed {format_list(list(map(printable, shown_titles(entry.title for entry in copies))), 10)}")
    _free(context, names)


def _free(context: Context, names: list[str]) -> None:
    runtime = context.runtime
    runtime.store.refresh()
    entries = runtime.store.free(names, context.namespace)
    runtime.catch_up()
    held = [entry for entry in entries if entry.nbytes()]
    remote = {entry.name: runtime.why.of_leftovers([entry.name]) for entry in entries if entry.spread}
    gone = [printable(entry.name) for entry in entries if not (entry.nbytes() or remote.get(entry.name))]
    if gone or not entries:
        print(f"freed {format_list(gone, 10) or 'nothing'}")
    for explanation in itertools.chain(runtime.why.of_entries(held[:MOST_LINES]), *remote.values()):
        print(explanation)
    if len(held) > MOST_LINES:
        print(f"{len(held) - MOST_LINES} more are still held. %gpu ls lists them.")
    _tell_of_readers(context, names)


def _tell_of_readers(context: Context, names: list[str]) -> None:
    for line in readers.left_behind(context.runtime.store, names)[:MOST_LINES]:
        print(printable(line))


def keep(context: Context, arguments: Arguments) -> None:
    keep_lines.keep(
        context.ws, context.runtime, context.namespace, arguments.names, everything=False, as_object=arguments.object
    )


def keep_all(context: Context, arguments: Arguments) -> None:
    keep_lines.keep(context.ws, context.runtime, context.namespace, [], everything=True, as_object=False)


def unkeep(context: Context, arguments: Arguments) -> None:
    context.ws.unkeep(*arguments.names)
    gone = [name for name in arguments.names if name not in context.ws]
    if still := [name for name in arguments.names if name not in gone]:
        print(f"no longer kept: {format_list(still, 10)}")
    if gone:
        print(f"dropped {format_list(gone, 10)}, which had no variable")


def restore(context: Context, arguments: Arguments) -> None:
    restore_lines.restore(context.ws, context.runtime, context.namespace, arguments.names, arguments.torn)


def refresh(context: Context, arguments: Arguments) -> None:
    is_idle = True
    for step in context.runtime.refresher.refresh(arguments.names, arguments.fresh, context.namespace):
        is_idle = False
        print(status_line(context.runtime.overview, Outcome(step.entry, None, step.status), with_remedy=False))
    if is_idle:
        print("nothing is out of date")


def park(context: Context, arguments: Arguments) -> None:
    _tell_of_move(context, "parked", context.ws.park(*arguments.names), arguments.names)


def unpark(context: Context, arguments: Arguments) -> None:
    _tell_of_move(context, "unparked", context.ws.unpark(*arguments.names), arguments.names)


def park_all(context: Context, arguments: Arguments) -> None:
    park(context, Arguments(names=_own_entries(context)))


def unpark_all(context: Context, arguments: Arguments) -> None:
    unpark(context, Arguments(names=_own_entries(context)))


def _own_entries(context: Context) -> list[str]:
    context.runtime.catch_up()
    return [entry.name for entry in context.runtime.store.current() if not entry.attached]


def _tell_of_move(context: Context, verb: str, moved: list[str], asked: list[str]) -> None:
    wanted = set(asked)
    along = [name for name in moved if name not in wanted]
    own = format_list([name for name in moved if name in wanted], 10) or "nothing"
    has_object = any(entry.is_object for entry in filter(None, map(context.runtime.store.entry, moved)))
    reason = "in the same memory" if has_object else "as small arrays share a block"
    print(f"{verb} {own}" + (f"; also {format_list(along)}, {reason}" if along else ""))
    _tell_of_readers(context, moved)
