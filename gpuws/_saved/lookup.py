"""Finding what a reader asks for among the keeper's records of another workspace."""

from typing import NamedTuple

from .._entries import descriptions
from .._entries.entry import Entry
from .._entries.ownership import find_workspace
from .._errors import Error, UnknownName, suggestion
from .._keeper.client import HeldWorkspace
from .._keeper.protocol import Message
from .._units import format_list

_CHECKPOINT = "checkpoint"


class Wanted(NamedTuple):
    name: str
    workspace: str  # A name, or a notebook's path.
    checkpoint: str | None


def checked(name: object, workspace: object, checkpoint: object) -> Wanted:
    if not isinstance(name, str) or not name:
        raise Error(f"The name of an entry is text, not {name!r:.60}. Write gpuws.attach('x', 'WORKSPACE').")
    if not isinstance(workspace, str) or not workspace or "\0" in workspace:
        raise Error(f"A workspace is given by its name or its notebook's path, not {workspace!r:.60}.")
    if checkpoint is not None and (not isinstance(checkpoint, str) or not checkpoint):
        raise Error(f"A checkpoint is given by its label, such as 'latest', not {checkpoint!r:.60}.")
    return Wanted(name, workspace, checkpoint)


def workspace_for(wanted: Wanted, workspaces: list[HeldWorkspace]) -> HeldWorkspace:
    try:
        return find_workspace(workspaces, wanted.workspace)
    except Error:
        names = [workspace.name for workspace in workspaces]
        by_file = {name.rpartition("/")[2]: name for name in names}
        nearest = suggestion(wanted.workspace, names) or suggestion(wanted.workspace, by_file)
        known = f"There are: {format_list(names, 10)}." if names else "None has any."
        raise UnknownName(
            f"No workspace called {wanted.workspace:.300} has any entries.{nearest} {known} "
            "A script's can be attached only if it has a name (GPUWS_WORKSPACE)."
        ) from None


def label_of(record: Message) -> str | None:
    """None unless it is a checkpoint's record."""
    outline = descriptions.outline_of(record)
    return outline.name.removeprefix(f"{_CHECKPOINT} ") if outline.dtype == _CHECKPOINT else None


def record_for(wanted: Wanted, workspace: HeldWorkspace) -> Message:
    labels = {label: record for record in workspace.arrays if (label := label_of(record)) is not None}
    if wanted.checkpoint is not None:
        if wanted.checkpoint not in labels:
            known = f"It has: {format_list(list(labels), 10)}." if labels else "%gpu checkpoint takes one there."
            hint = suggestion(wanted.checkpoint, labels)
            raise UnknownName(f"{workspace.name} has no checkpoint {wanted.checkpoint:.100}.{hint} {known}")
        return labels[wanted.checkpoint]
    names = {descriptions.outline_of(record).name: record for record in workspace.arrays if label_of(record) is None}
    if wanted.name not in names:
        raise _unknown(wanted.name, workspace.name, list(names))
    return names[wanted.name]


def entry_for(wanted: Wanted, workspace: str, recorded: Entry) -> Entry:
    """`recorded` is what the record holds: the entry itself, or a checkpoint."""
    if recorded.spread:
        raise Error(
            f"The chunks of {wanted.name} lie on a cluster, so there is nothing here to attach. "
            "Dask's client.publish_dataset shares it with other clients."
        )
    if recorded.checkpoint is None:
        return recorded
    saved = {entry.name: entry for entry in recorded.checkpoint.entries}
    if wanted.name not in saved:
        raise _unknown(wanted.name, f"The checkpoint {wanted.checkpoint} of {workspace}", list(saved))
    return saved[wanted.name]


def _unknown(name: str, where: str, known: list[str]) -> UnknownName:
    has = format_list(known, 10) or "nothing"
    return UnknownName(f"{where} has no {name:.100}.{suggestion(name, known)} It has {has}.")
