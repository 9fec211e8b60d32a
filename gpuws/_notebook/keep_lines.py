"""`%gpu keep`."""

from .._entries.entry import Entry, Namespace
from .._units import format_list, format_size, plural, printable
from .._workspace.runtime import Runtime
from .._workspace.workspace import GPUWorkspace
from .status_lines import MOST_LINES, status_line

_MOST_NAMES = 10


def keep(
    ws: GPUWorkspace, runtime: Runtime, namespace: Namespace, given: list[str], everything: bool, as_object: bool
) -> None:
    runtime.store.refresh()  # A sweep now would say that the workspace still holds what is about to be replaced.
    if everything:
        _keep_all(ws, runtime, namespace)
        return
    names = list(dict.fromkeys(given))
    ordinary = [
        name
        for name in names
        if name in namespace and not ((entry := runtime.store.entry(name)) and entry.is_exactly(namespace[name]))
    ]
    marked = [name for name in names if name not in ordinary]
    runtime.store.require(marked)  # Nothing changes if any name or value is refused.
    for outcome in runtime.keeping.keep(ordinary, namespace, as_object):
        print(status_line(runtime.overview, outcome))
    if marked:
        ws.keep(*marked)
        print(f"kept {format_list(marked, _MOST_NAMES)}")


def _keep_all(ws: GPUWorkspace, runtime: Runtime, namespace: Namespace) -> None:
    store, session = runtime.store, runtime.keeping.keep_session(namespace)
    taken, skipped = {outcome.entry for outcome in session.taken}, dict(session.skipped)
    live = [entry for entry in store.current() if not (entry.is_waiting or entry.has_lost_name())]
    ws.keep(*(entry.name for entry in live if not entry.attached and entry not in taken))
    for entry in live:
        if entry.attached:
            skipped[entry.name] = f"it is attached from {entry.attached.place}"
        elif entry.unrecorded:
            skipped[entry.name] = f"it is kept only as last recorded, since {entry.unrecorded}"
    kept = sorted((entry for entry in live if entry.name not in skipped), key=Entry.nbytes, reverse=True)
    _show_kept(runtime, kept)
    if session.replaced:
        print(f"these take the place of earlier kept values: {format_list(session.replaced, _MOST_NAMES)}")
    for outcome in session.taken:
        if outcome.warnings:
            print(status_line(runtime.overview, outcome))
    for name, reason in list(skipped.items())[:MOST_LINES]:
        print(f"skipped {name}: {printable(reason)}")
    if rest := list(skipped)[MOST_LINES:]:
        print(f"also skipped: {format_list(rest, len(rest))}. %gpu keep NAME says why.")
    if session.definitions:
        print(f"functions and classes are left to their cells: {format_list(session.definitions)}")


def _show_kept(runtime: Runtime, entries: list[Entry]) -> None:
    if not entries:
        print("there is no variable to keep")
        return
    names, size = [entry.name for entry in entries], format_size(sum(map(Entry.nbytes, entries)))
    print(f"kept {plural(len(names), 'variable')} ({size}): {format_list(names, _MOST_NAMES)}")
    at_risk: dict[str, list[str]] = {}
    for entry in entries:
        if reason := runtime.store.keeper.risk_to(entry):
            at_risk.setdefault(reason, []).append(entry.name)
    for reason, names in at_risk.items():
        print(f"lost at a restart, as {printable(reason)}: {format_list(names)}")
