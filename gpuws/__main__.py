"""The command line: see, dump and free the memory that waits with the keeper."""

import argparse
import json
import logging
import os
import re
import sys
from typing import Any

from ._api.workspace import the_runtime
from ._checkpoints import night_notes
from ._checkpoints.waiting import BorrowedWorkspace
from ._errors import Error, suggestion
from ._files.loading import path_text
from ._keeper import client
from ._keeper.client import HeldWorkspace
from ._keeper.protocol import Message
from ._keeper.rendezvous import Unavailable
from ._memory.backend import wait_until
from ._report import doctor, plain_text
from ._store import descriptions, lending
from ._store.ownership import find_workspace
from ._store.settings import WorkspaceSettings
from ._units import format_list, format_moment, format_size, printable

_KERNEL_PATIENCE_SECONDS = 3.0
_ARRAY_DTYPE = re.compile(r"bool|(u?int|b?float|complex)\d\w*")


def _survey(settings: WorkspaceSettings) -> list[HeldWorkspace]:
    return client.survey(settings.runtime_dir)[1]


def _array_facts(blocks: dict[str, Message], record: Message) -> dict[str, Any]:
    own = [blocks[block_id] for block_id in record["blocks"] if block_id in blocks]
    outline = descriptions.outline_of(record)
    facts = {key: record[key] for key in ("nbytes", "kept", "rescued", "waiting", "expires")}
    parked, cards = all(block["parked"] for block in own), sorted({block["card"] for block in own})
    return {
        "name": outline.name,
        **facts,
        "shape": outline.shape,
        "dtype": outline.dtype,
        "parked": parked,
        "cards": cards,
    }


def _workspace_facts(workspace: HeldWorkspace) -> dict[str, Any]:
    blocks = workspace.memory_blocks()
    loans = [{"name": loan.name, "by": loan.reader} for loan in map(lending.loan_from, workspace.loans)]
    return {
        "name": workspace.name,
        "pid": workspace.pid,
        "device_bytes": sum(block["size"] for block in blocks.values() if not block["parked"]),
        "parked_bytes": sum(block["size"] for block in blocks.values() if block["parked"]),
        "arrays": [_array_facts(blocks, record) for record in workspace.arrays],
        **({"attached": loans} if loans else {}),
    }


def _name_of(record: Message) -> str:
    return descriptions.outline_of(record).name


def _shape_text(shape: list[int] | None, dtype: str) -> str:
    """For anything but an array the keeper has only a count of parts, which would read as an array's length."""
    return "?" if shape is None else str(tuple(shape)) if _ARRAY_DTYPE.fullmatch(dtype) else ""


def _row(array: dict[str, Any]) -> tuple[str, ...]:
    notes = ["waiting" if array["waiting"] else "in use"]
    notes += [word for word in ("kept", "rescued", "parked") if array[word]]
    notes += [f"until {format_moment(array['expires'])}"] if array["expires"] else []
    shape = _shape_text(array["shape"], array["dtype"])
    return "", array["name"], shape, array["dtype"] or "?", format_size(array["nbytes"]), ", ".join(notes)


def _ls(settings: WorkspaceSettings, arguments: argparse.Namespace) -> None:
    workspaces = [_workspace_facts(workspace) for workspace in _survey(settings)]
    notes = night_notes.notes(settings)
    if arguments.json:
        dumps = [{key: value for key, value in note._asdict().items() if key != "paths"} for note in notes]
        print(json.dumps({"workspaces": workspaces, **({"dumps": dumps} if dumps else {})}, indent=2))
        return
    if not workspaces:
        print("No workspace holds anything.")
    for facts in workspaces:
        user = "no process has it open" if facts["pid"] is None else f"open in process {facts['pid']}"
        print(f"{printable(facts['name'])}: {format_size(facts['device_bytes'])}, {user}")
        print(plain_text.aligned([_row(array) for array in facts["arrays"]], right=4))
        for loan in facts.get("attached", ()):
            print(printable(f"  {loan['name']} is attached by {loan['by']}"))
    for note in notes:
        print("\n".join(printable(f"{note.workspace}: {line}") for line in note.text().splitlines()))


def _chosen(workspaces: list[HeldWorkspace], arguments: argparse.Namespace) -> dict[str, list[str]]:
    """The waiting arrays that the arguments name, for each workspace."""
    if arguments.all == bool(arguments.workspace):
        raise Error("Say what to free: gpuws free WORKSPACE [NAME ...], or gpuws free --all.")
    waiting = {w.name: [_name_of(array) for array in w.arrays if array["waiting"]] for w in workspaces}
    if arguments.all:
        return {name: arrays for name, arrays in waiting.items() if arrays}
    workspace = find_workspace(workspaces, arguments.workspace)
    present = list(map(_name_of, workspace.arrays))
    for name in arguments.names:
        if name not in present:
            raise Error(f"{workspace.name} has nothing called {name}.{suggestion(name, present)} gpuws ls lists them.")
    in_use = [name for name in arguments.names or present if name not in waiting[workspace.name]]
    if in_use and (arguments.names or not waiting[workspace.name]):
        raise Error(f"Process {workspace.pid} is using {format_list(in_use)}. Use %gpu free there.")
    return {workspace.name: arguments.names or waiting[workspace.name]}


def _free(settings: WorkspaceSettings, arguments: argparse.Namespace) -> None:
    chosen = _chosen(_survey(settings), arguments)
    wanted = {(workspace, name) for workspace, names in chosen.items() for name in names}

    def records() -> dict[str, list[Message]]:
        return {w.name: [a for a in w.arrays if (w.name, _name_of(a)) in wanted] for w in _survey(settings)}

    def left() -> list[str]:
        return [_name_of(record) for found in records().values() for record in found]

    for workspace, found in records().items():
        if keys := [record["name"] for record in found]:
            client.ask_once(settings.runtime_dir, {"op": "free", "workspace": workspace, "names": keys})
    if not wait_until(lambda: not left(), _KERNEL_PATIENCE_SECONDS):
        raise Error(f"The kernel that has {format_list(left())} open has not let go yet. Try %gpu free there.")
    for workspace, names in chosen.items():
        print(printable(f"Freed {format_list(names)} in {workspace}."))
    if not chosen:
        print("Nothing is waiting.")


def _dump_waiting(settings: WorkspaceSettings, arguments: argparse.Namespace) -> tuple[list[str], list[str]]:
    """Return what was dumped, and what is from a later release and could not be."""
    workspace = BorrowedWorkspace(settings.runtime_dir, arguments.workspace)
    os.environ["GPUWS_BACKEND"] = workspace.choose_backend()
    runtime = the_runtime()
    saved = workspace.dump(path_text(arguments.to), runtime.backend(), runtime.transfers, arguments.overnight)
    return saved, workspace.waiting.unreadable


def _dump(settings: WorkspaceSettings, arguments: argparse.Namespace) -> None:
    later = "it was left by a later gpuws"
    if arguments.overnight:  # The keeper reads this, and takes any other last line for the cause of a failure.
        night_notes.notes(settings)  # Dumps whose time is up make room.
        saved, unreadable = _dump_waiting(settings, arguments)
        print(json.dumps({"saved": saved, "lost": unreadable, "reason": later if unreadable else None}))
        return
    saved, unreadable = _dump_waiting(settings, arguments)
    if not saved:
        raise Error(f"Nothing is waiting in {arguments.workspace}. If its kernel is running, use %gpu dump there.")
    print(printable(f"Dumped {format_list(saved, 10)} to {arguments.to}."))
    if unreadable:
        raise Error(f"{format_list(unreadable)} was not dumped, as {later}. Upgrade gpuws.")


def _doctor(settings: WorkspaceSettings, arguments: argparse.Namespace) -> None:
    logging.getLogger("gpuws").disabled = True  # The report says it all.
    runtime = the_runtime()
    print(doctor.diagnose(settings, runtime.backend, runtime.store.keeper, runtime.transfers.pinned))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpuws", description=__doc__)
    parser.set_defaults(run=_ls, json=False)
    commands = parser.add_subparsers()
    ls = commands.add_parser("ls", help="list every workspace, and what it holds")
    ls.add_argument("--json", action="store_true", help="print JSON")
    free = commands.add_parser("free", help="free what is waiting for a kernel")
    free.add_argument("workspace", nargs="?", help="a workspace's name as ls shows it, or a notebook's path")
    free.add_argument("names", nargs="*", help="the entries to free (by default all that are waiting there)")
    free.add_argument("--all", action="store_true", help="free the waiting entries of every workspace")
    free.set_defaults(run=_free)
    dump = commands.add_parser("dump", help="write a workspace's waiting entries and checkpoints to a folder")
    dump.add_argument("workspace", help="a workspace's name as ls shows it, or a notebook's path")
    dump.add_argument("--to", required=True, metavar="DIR", help="the folder")
    dump.add_argument("--overnight", action="store_true", help=argparse.SUPPRESS)
    dump.set_defaults(run=_dump)
    commands.add_parser("doctor", help="check the set-up").set_defaults(run=_doctor)
    arguments = parser.parse_args(argv)
    try:
        arguments.run(WorkspaceSettings(), arguments)
    except (Error, Unavailable) as error:
        print(f"gpuws: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
