"""See, dump and free the work that waits, with the keeper or on disk."""

import dataclasses
import json
import logging
import os
import re
import shlex
import sys
from argparse import Namespace as Arguments
from typing import Any

from ._data.loading import path_text
from ._data.transfers import Transfers
from ._entries import descriptions, lending
from ._entries.ownership import find_workspace
from ._entries.settings import WorkspaceSettings
from ._errors import Error, suggestion
from ._keeper import client
from ._keeper.client import HeldWorkspace
from ._keeper.protocol import Message
from ._keeper.rendezvous import Unavailable
from ._memory.backend import Backend, wait_until
from ._notebook.commands import grammar
from ._notebook.commands.grammar import Argument, Command, Value
from ._saved import overnight, waiting
from ._saved.on_disk import Stored, by_note
from ._saved.waiting import BorrowedWorkspace, Workspace
from ._units import format_list, format_moment, format_size, printable
from ._workspace.reports import doctor, plain_text
from ._workspace.reports.runs import RunInfo, describe_runs, run_in, shown_title, shown_titles
from ._workspace.workspace import the_runtime

_KERNEL_PATIENCE_SECONDS = 3.0
_LITERAL = "\0"  # Marks a word that came after `--`, and so is no flag. No real argument can hold it.
_ARRAY_DTYPE = re.compile(r"bool|(u?int|b?float|complex)\d\w*")


def _survey(settings: WorkspaceSettings) -> list[HeldWorkspace]:
    return client.survey(settings.runtime_dir)[1]


def _array_facts(blocks: dict[str, Message], record: Message) -> dict[str, Any]:
    own = [blocks[block_id] for block_id in record["blocks"] if block_id in blocks]
    outline = descriptions.outline_of(record)
    facts = {key: record[key] for key in ("nbytes", "kept", "rescued", "waiting", "expires")}
    parked, cards = all(block["parked"] for block in own), sorted({block["card"] for block in own})
    return {
        "name": shown_title(outline.name),
        **facts,
        "shape": outline.shape,
        "dtype": outline.dtype,
        "parked": parked,
        "cards": cards,
        "directory": None,
    }


def _stored_facts(settings: WorkspaceSettings, stored: Stored) -> dict[str, Any]:
    entry = stored.entry
    shape, dtype = descriptions.shape_and_dtype(entry)
    return {
        "name": shown_title(entry.title),
        "nbytes": entry.nbytes(),
        "kept": entry.kept,
        "rescued": entry.rescued,
        "waiting": True,
        "expires": stored.note.expiry(settings),
        "shape": shape,
        "dtype": dtype,
        "parked": False,
        "cards": [],
        "directory": stored.note.directory,
    }


def _runs_of(settings: WorkspaceSettings, workspace: Workspace) -> tuple[RunInfo, ...]:
    on_disk = {stored.entry for stored in workspace.on_disk}
    copies = waiting.automatic_checkpoints(settings.runtime_dir, workspace)
    return describe_runs(copies, workspace.held.pid, on_disk.__contains__)


def _run_facts(run: RunInfo, workspace: Workspace) -> dict[str, Any]:
    directories = (stored.note.directory for stored in workspace.on_disk if run_in(stored.entry.title) == run.name)
    return {**dataclasses.asdict(run), "directory": next(directories, None), "notes": plain_text.run_notes(run)}


def _workspace_facts(settings: WorkspaceSettings, whole: Workspace) -> dict[str, Any]:
    workspace, runs = whole.held, [_run_facts(run, whole) for run in _runs_of(settings, whole)]
    listed = {run["name"] for run in runs}
    records = [record for record in workspace.arrays if run_in(_name_of(record)) not in listed]
    on_disk = [_stored_facts(settings, stored) for stored in whole.on_disk if run_in(stored.entry.title) not in listed]
    blocks = workspace.memory_blocks()
    loans = [{"name": loan.name, "by": loan.reader} for loan in map(lending.loan_from, workspace.loans)]
    return {
        "name": workspace.name,
        "pid": workspace.pid,
        "device_bytes": sum(block["size"] for block in blocks.values() if not block["parked"]),
        "parked_bytes": sum(block["size"] for block in blocks.values() if block["parked"]),
        "disk_bytes": sum(facts["nbytes"] for facts in (*on_disk, *runs) if facts["directory"]),
        "arrays": [*(_array_facts(blocks, record) for record in records), *on_disk],
        **({"runs": runs} if runs else {}),
        **({"unwritten": workspace.unwritten} if workspace.unwritten else {}),
        **({"attached": loans} if loans else {}),
    }


def _name_of(record: Message) -> str:
    return descriptions.outline_of(record).name


def _shape_text(shape: list[int] | None, dtype: str) -> str:
    """For anything but an array the keeper has only a count of parts, which would read as an array's length."""
    return "?" if shape is None else str(tuple(shape)) if _ARRAY_DTYPE.fullmatch(dtype) else ""


def _row(array: dict[str, Any], is_unwritten: bool) -> tuple[str, ...]:
    notes = ["waiting on disk" if array["directory"] else "waiting" if array["waiting"] else "in use"]
    notes += [word for word in ("kept", "rescued", "parked") if array[word]]
    notes += [f"until {format_moment(array['expires'])}"] if array["expires"] and not is_unwritten else []
    shape = _shape_text(array["shape"], array["dtype"])
    return "", array["name"], shape, array["dtype"] or "?", format_size(array["nbytes"]), ", ".join(notes)


def _run_row(run: dict[str, Any]) -> tuple[str, ...]:
    place = "waiting on disk" if run["on_disk"] else "waiting" if run["waiting"] else "in use"
    return "", run["name"], "", "run", format_size(run["nbytes"]), f"{place}, {run['notes']}"


def _ls(settings: WorkspaceSettings, arguments: Arguments) -> None:
    workspaces = [_workspace_facts(settings, workspace) for workspace in waiting.survey(settings)]
    if arguments.json:
        print(json.dumps({"workspaces": workspaces}, indent=2))
        return
    if not workspaces:
        print("No workspace holds anything.")
    for facts in workspaces:
        everything = [*facts["arrays"], *facts.get("runs", ())]
        folders = {os.path.dirname(each["directory"]): None for each in everything if each["directory"]}
        on_disk = f", and {format_size(facts['disk_bytes'])} in {format_list(list(folders))}" if folders else ""
        user = "no process has it open" if facts["pid"] is None else f"open in process {facts['pid']}"
        user = f", {user}" if any(not each["directory"] for each in everything) or not folders else ""
        print(printable(f"{facts['name']}: {format_size(facts['device_bytes'])}{on_disk}{user}"))
        rows = [_row(array, "unwritten" in facts and not array["directory"]) for array in facts["arrays"]]
        print(plain_text.aligned([*rows, *map(_run_row, facts.get("runs", ()))], right=4))
        for loan in facts.get("attached", ()):
            print(printable(f"  {loan['name']} is attached by {loan['by']}"))
        if reason := facts.get("unwritten"):
            print("  What could not be written to disk stays in memory, and is tried again. The last try said:")
            print(printable(f"  {reason}"))


def _typed(title: str) -> str:
    """The name by which `ls` lists it. All the parts of a run have one."""
    return run_in(title) or shown_title(title)


def _chosen(workspaces: list[Workspace], arguments: Arguments) -> list[tuple[Workspace, list[str]]]:
    """The waiting entries and runs that the arguments name, for each workspace."""

    def waiting_in(workspace: Workspace) -> list[str]:
        used = {_typed(_name_of(array)) for array in workspace.held.arrays if not array["waiting"]}
        titles = (*map(_name_of, workspace.held.arrays), *(stored.entry.title for stored in workspace.on_disk))
        return [name for name in dict.fromkeys(map(_typed, titles)) if name not in used]

    if "all" in arguments:
        return [(workspace, names) for workspace in workspaces if (names := waiting_in(workspace))]
    workspace = waiting.find(workspaces, arguments.workspace)
    held, free = workspace.held, dict.fromkeys(waiting_in(workspace))
    present = dict.fromkeys(_typed(_name_of(array)) for array in held.arrays) | free
    for name in arguments.names:
        if name not in present:
            raise Error(f"{held.name} has nothing called {name}.{suggestion(name, present)} gpuws ls lists them.")
    in_use = [name for name in arguments.names or present if name not in free]
    if in_use and (arguments.names or not free):
        raise Error(f"Process {held.pid} is using {format_list(in_use)}. Use %gpu free there.")
    return [(workspace, arguments.names or list(free))]


def _refuse_to_leave_changes(settings: WorkspaceSettings, workspace: Workspace, names: list[str]) -> None:
    """Only a kernel can take a run's changes out of an entry. Left in it, they would be made a second time."""
    titles = [*map(_name_of, workspace.held.arrays), *(stored.entry.title for stored in workspace.on_disk)]
    for run in (run for run in _runs_of(settings, workspace) if run.name in names):
        if holders := [name for name in run.changes if name in titles and name not in names]:
            line = shlex.join(["gpuws", "free", workspace.held.name, *names, *holders])
            raise Error(
                f"{format_list(holders)} may hold the changes of the run {run.name}, so nothing was freed. In the "
                f"notebook, %gpu free {run.name} takes them out again. To discard it all: {printable(line)}"
            )


def _free(settings: WorkspaceSettings, arguments: Arguments) -> None:
    chosen = _chosen(waiting.survey(settings), arguments)
    for workspace, names in chosen:
        _refuse_to_leave_changes(settings, workspace, names)
    wanted = {(workspace.held.name, name) for workspace, names in chosen for name in names}

    def records() -> dict[str, list[Message]]:
        return {w.name: [a for a in w.arrays if (w.name, _typed(_name_of(a))) in wanted] for w in _survey(settings)}

    def left() -> list[str]:
        return shown_titles(_name_of(record) for found in records().values() for record in found)

    on_disk = (stored for w, _ in chosen for stored in w.on_disk if (w.held.name, _typed(stored.entry.title)) in wanted)
    for note, group in by_note(on_disk).items():
        try:
            note.strike_off({stored.title for stored in group})
        except OSError as error:
            raise Error(f"Cannot delete from {note.directory}: {error.strerror}. Check its permissions.") from None
    for name, found in records().items():
        if keys := [record["name"] for record in found]:
            client.ask_once(settings.runtime_dir, {"op": "free", "workspace": name, "names": keys})
    if not wait_until(lambda: not left(), _KERNEL_PATIENCE_SECONDS):
        raise Error(f"The kernel that has {format_list(left())} open has not let go yet. Try %gpu free there.")
    for workspace, names in chosen:
        print(printable(f"Freed {format_list(names)} in {workspace.held.name}."))
    if not chosen:
        print("Nothing is waiting.")


def _start_backend(workspace: BorrowedWorkspace) -> tuple[Backend, Transfers]:
    os.environ["GPUWS_BACKEND"] = workspace.choose_backend()
    runtime = the_runtime()
    return runtime.backend(), runtime.transfers


def _dump_overnight(settings: WorkspaceSettings, arguments: Arguments) -> None:
    borrowed = BorrowedWorkspace(settings.runtime_dir, find_workspace(_survey(settings), arguments.workspace))
    overnight.run(settings, borrowed, arguments.to, lambda: _start_backend(borrowed))


def _dump(settings: WorkspaceSettings, arguments: Arguments) -> None:
    workspace = waiting.find(waiting.survey(settings), arguments.workspace)
    borrowed = BorrowedWorkspace(settings.runtime_dir, workspace.held)
    saved = borrowed.dump(path_text(arguments.to), workspace.on_disk, *_start_backend(borrowed))
    if not saved:
        raise Error(f"Nothing is waiting in {arguments.workspace}. If its kernel is running, use %gpu dump there.")
    print(printable(f"Dumped {format_list(shown_titles(saved), 10)} to {arguments.to}."))
    if unreadable := borrowed.waiting.unreadable:
        raise Error(f"{format_list(unreadable)} was not dumped, as it was left by a later gpuws. Upgrade gpuws.")


def _doctor(settings: WorkspaceSettings, arguments: Arguments) -> None:
    logging.getLogger("gpuws").disabled = True  # The report says it all.
    runtime = the_runtime()
    print(doctor.diagnose(settings, runtime.backend, runtime.store.keeper, runtime.transfers.pinned))


def _show_help(settings: WorkspaceSettings, arguments: Arguments) -> None:
    print(f"{__doc__}\n\n{grammar.help_for(_COMMANDS)}\n\nWORKSPACE is a name as ls shows it, or a notebook's path.")


def _text(placeholder: str, description: str) -> Value[WorkspaceSettings]:
    return Value(placeholder, description, lambda settings, word: [word.removeprefix(_LITERAL)])


_WORKSPACE = Argument("workspace", _text("WORKSPACE", "a workspace's name, or a notebook's path"), required=True)
_DUMP = (_WORKSPACE, Argument("--to", _text("DIR", "a directory"), required=True))
_COMMANDS: tuple[Command[WorkspaceSettings], ...] = (
    Command("gpuws ls", (Argument("--json"),), _ls, "list every workspace, and what it holds"),
    Command(
        "gpuws free",
        (_WORKSPACE, Argument("names", _text("NAME", "a name"), many=True)),
        _free,
        "free these waiting entries and runs, or all that are waiting there",
    ),
    Command("gpuws free", (Argument("--all", required=True),), _free, "free what is waiting in every workspace"),
    Command("gpuws dump", _DUMP, _dump, "write a workspace's waiting entries and checkpoints to a folder"),
    Command("gpuws doctor", (), _doctor, "check the set-up"),
    Command("gpuws help", (), _show_help, "this text"),
)
# A keeper starts this when a wait runs out. It may be the keeper of an earlier release.
_OVERNIGHT_FLAG: Argument[WorkspaceSettings] = Argument("--overnight", required=True)
_OVERNIGHT = Command("gpuws dump", (*_DUMP, _OVERNIGHT_FLAG), _dump_overnight, "")


def _read(words: list[str], settings: WorkspaceSettings) -> tuple[Command[WorkspaceSettings], Arguments]:
    if "--" in words:
        end = words.index("--")
        words = [*words[:end], *(_LITERAL + word for word in words[end + 1 :])]
    name, *rest = ["help"] if grammar.asks_for_help(words) else words or ["ls"]
    if not (forms := tuple(command for command in _COMMANDS if command.name == f"gpuws {name}")):
        hint = suggestion(name, [command.name.split()[1] for command in _COMMANDS])
        raise Error(f"Unknown command {printable(name)}.{hint} gpuws help lists them.")
    return grammar.parse((_OVERNIGHT,) if name == "dump" and "--overnight" in rest else forms, rest, settings)


def main(argv: list[str] | None = None) -> int:
    failure = 2  # The exit status for a mistake in the command itself.
    try:
        settings = WorkspaceSettings()
        command, arguments = _read(sys.argv[1:] if argv is None else argv, settings)
        failure = 1
        command.run(settings, arguments)
    except (Error, Unavailable) as error:
        print(f"gpuws: {error}", file=sys.stderr)
        return failure
    return 0


if __name__ == "__main__":
    sys.exit(main())
