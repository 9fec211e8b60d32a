"""Attaching another workspace's entry from Python."""

import os
from typing import Any

from .._errors import public
from .._saved.borrowing import checked_request
from .workspace import the_runtime


@public
def attach(name: str, workspace: str | os.PathLike[str], checkpoint: str | None = None) -> Any:
    """Return another workspace's array or object, read-only and with no copy.

    `workspace` is a name or a notebook's path, and `checkpoint` the label of one of its checkpoints. The memory stays
    valid for as long as anything here refers to it, whatever becomes of its owner.
    """
    wanted = checked_request(
        name, os.fspath(workspace) if isinstance(workspace, os.PathLike) else workspace, checkpoint
    )
    runtime = the_runtime()
    entry, value, _, warnings = runtime.attacher().attach(wanted)
    for warning in (*warnings, *([f"out of date: {entry.out_of_date.reason}"] if entry.out_of_date else [])):
        runtime.notices.say(f"{entry.name}: {warning}.")
    return value
