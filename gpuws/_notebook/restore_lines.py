"""`%gpu restore`."""

from .._declarations.results import Outcome
from .._entries.entry import Namespace
from .._units import as_word, format_list
from .._workspace.runtime import Runtime
from .._workspace.workspace import GPUWorkspace
from .status_lines import MOST_LINES, status_line


def restore(ws: GPUWorkspace, runtime: Runtime, namespace: Namespace, names: list[str], as_crashed: bool) -> None:
    runtime.store.refresh()
    live = {entry.name: entry.is_bound() for entry in runtime.store.require(names) if not entry.is_waiting}
    were_torn = {entry.name for entry in runtime.store.current() if entry.torn}
    restored = ws.restore(*names, torn=as_crashed)
    current = {entry.name: entry for entry in runtime.store.current()}
    for name in list(restored)[:MOST_LINES]:
        is_doubtful = current[name].rescued and not current[name].is_object
        status = "reattached to its variable" + (" (rescued, possibly half-written)" if is_doubtful else "")
        notes = runtime.recovery.notes_for(current[name]) if name not in live or as_crashed else ()
        runtime.store.set_crash_note(current[name], None)
        if name in live:
            status = "already live" if live[name] else "already live, and bound again"
        if name in were_torn and not notes:
            status += "; accepted as it is, possibly torn"
        if current[name].origin.question == "accepted":
            status = "accepted as it is, so its declaration now passes"
        print(status_line(runtime.overview, Outcome(current[name], None, status, notes)))
    if len(restored) > MOST_LINES:
        print(f"and {len(restored) - MOST_LINES} more")
    waiting = [] if names else [name for name, entry in current.items() if entry.is_waiting]
    skipped = [name for name in waiting if name in namespace]
    if torn := [name for name in waiting if current[name].torn and name not in skipped]:
        print(
            f"{format_list(torn)} may be half-written, and so still waiting. "
            f"%gpu restore {' '.join(map(as_word, torn))} accepts that."
        )
    if skipped:
        print(f"still waiting, as the name is in use: {format_list(skipped)}. %gpu restore NAME overwrites it.")
    elif not restored and not waiting:
        print("nothing is waiting")
