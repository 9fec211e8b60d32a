"""The commands that copy entries and bring the copies back: checkpoints, dumps and saved files."""

from argparse import Namespace as Arguments

from ..._data.loading import path_text
from ..._declarations.results import Outcome
from ..._entries import torn
from ..._errors import Error
from ..._saved.checkpoints import checked_label
from ..._saved.saver import EARLIER
from ..._units import format_list, format_size, printable
from ..._workspace import files
from ..._workspace.reports import plain_text
from ..._workspace.reports.runs import shown_titles
from ..._workspace.reports.snapshot import describe_checkpoint
from .. import callers
from ..status_lines import MOST_LINES, status_line
from .context import Context


def _report(arguments: Arguments, text: str) -> None:
    if not arguments.quiet:
        print(printable(text))


def checkpoint(context: Context, arguments: Arguments) -> None:
    entry, refusal = context.runtime.checkpoints.take(arguments.names, checked_label(arguments.label))
    if refusal is not None:
        context.runtime.notices.say(printable(f"no checkpoint was taken: {refusal}."))
        return
    info = describe_checkpoint(entry)
    spoilt = f"; {format_list(info.non_finite, 3)} has NaN or infinite values" if info.non_finite else ""
    _report(arguments, f"{plain_text.checkpoint_text(info)}{spoilt}")


def rollback(context: Context, arguments: Arguments) -> None:
    source, returned = context.runtime.checkpoints.roll_back(arguments.names, arguments.label)
    context.runtime.catch_up()
    names = format_list([entry.name for entry, _ in returned], 10)
    _report(arguments, f"rolled {names} and the random state back to checkpoint {source.label}")


def free_checkpoint(context: Context, arguments: Arguments) -> None:
    checkpoints, label = context.runtime.checkpoints, arguments.checkpoint
    checkpoints.drop(checkpoints.require(label).label)
    context.runtime.catch_up()
    earlier = f"; {label}{EARLIER} is still there" if checkpoints.find(label + EARLIER) else ""
    _report(arguments, f"freed checkpoint {label}{earlier}")


def dump(context: Context, arguments: Arguments) -> None:
    directory = path_text(arguments.to)
    names, nbytes = context.runtime.dumps.dump(directory, arguments.names)
    _report(arguments, f"dumped {format_list(shown_titles(names), 10)} ({format_size(nbytes)}) to {directory}")


def restore_dump(context: Context, arguments: Arguments) -> None:
    runtime = context.runtime
    restored = runtime.restore_dump(path_text(arguments.from_), arguments.names, arguments.trust)
    for entry, _ in restored.entries[:MOST_LINES]:
        notices = (torn.notice(runtime.store, entry),) if entry.torn else ()
        _report(arguments, status_line(runtime.overview, Outcome(entry, None, "loaded from the dump", notices)))
    if len(restored.entries) > MOST_LINES:
        _report(arguments, f"and {len(restored.entries) - MOST_LINES} more")
    for title in shown_titles(f"checkpoint {label}" for label in restored.labels):
        _report(arguments, f"loaded {title}")
    if restored.is_from_other_machine:
        _report(
            arguments, "The dump is from another machine, so the files that its declarations read are compared by size."
        )


def save(context: Context, arguments: Arguments) -> None:
    store, namespace = context.runtime.store, context.namespace
    name, path = arguments.name, path_text(arguments.path)
    if callers.is_inside_function(namespace):
        raise Error(f"%gpu cannot see a function's variables. Write: gpuws.save({path!r}, {name})")
    store.refresh()
    entry = store.entry(name) if name in namespace else store.require([name])[0]
    if entry is not None and entry.is_object and (name not in namespace or entry.is_bound()):
        nbytes = files.save_buffers(path, entry, arguments.compress)
    else:
        value = namespace[name] if entry is None or name in namespace else store.value_of(entry)
        nbytes = files.save_as(path, name, value, arguments.compress)
    _report(arguments, f"saved {name} ({format_size(nbytes)}) to {path}")
