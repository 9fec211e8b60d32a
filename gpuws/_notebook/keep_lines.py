"""`%gpu keep`."""

from .._api.runtime import Runtime
from .._api.workspace import GPUWorkspace
from .._store.entry import Namespace
from .._units import format_list, printable
from .status_lines import status_line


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
    _take_in(runtime, namespace, ordinary, as_object)
    _mark_kept(ws, marked)


def _keep_all(ws: GPUWorkspace, runtime: Runtime, namespace: Namespace) -> None:
    marked = [
        entry.name
        for entry in runtime.store.current()
        if not (entry.is_waiting or entry.has_lost_name() or entry.attached)
    ]
    selection = runtime.keeping.select_all(namespace)
    _take_in(runtime, namespace, selection.objects, as_object=True)
    _take_in(runtime, namespace, selection.arrays, as_object=False)
    _mark_kept(ws, [name for name in marked if name not in (*selection.objects, *selection.arrays)])
    for name, reason in selection.skipped.items():
        print(f"skipped {name}: {printable(reason)}")
    if not (marked or any(selection)):
        print("no variable holds device memory")


def _take_in(runtime: Runtime, namespace: Namespace, names: list[str], as_object: bool) -> None:
    for outcome in runtime.keeping.keep(names, namespace, as_object):
        print(status_line(runtime.overview, outcome))


def _mark_kept(ws: GPUWorkspace, names: list[str]) -> None:
    if names:
        ws.keep(*names)
        print(f"kept {format_list(names, 10)}")
