"""Whose work is waiting in each workspace, and which workspace a kernel should open.

A notebook's workspace carries a label that says which kernel and which file it belongs to. Its name is only for people.
"""

import itertools
import os
import sys
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, TypeAlias

import xxhash

from .._errors import Error, suggestion
from .._keeper.client import Exchange, HeldWorkspace, Reply, listed_workspaces
from .._keeper.protocol import Message, title_of
from .._units import format_list, format_size
from .notebook_file import NotebookFile
from .settings import WorkspaceSettings

Request: TypeAlias = Callable[[Message], Exchange[Reply]]

_LABEL_VERSION = 1
_VS_CODE_KERNELS = "kernel-v"


class Label(NamedTuple):
    kernel: str  # The connection file. Except in VS Code, it lasts over a restart and a crash.
    path: str | None
    file: str | None  # The notebook's identity, which lasts over a shutdown and a rename too.

    @property
    def name(self) -> str:
        return self.path or os.path.splitext(os.path.basename(self.kernel))[0]

    def stored(self) -> Message:
        return {"version": _LABEL_VERSION, **self._asdict()}

    def has_file_of(self, other: "Label") -> bool:
        return self.file is not None and self.file == other.file

    def is_same_notebook(self, other: "Label") -> bool:
        return self.kernel == other.kernel or self.has_file_of(other)

    def may_be_same_notebook(self, other: "Label") -> bool:
        """It has the same path, was moved to another disk, or is in the same folder and cannot be told apart."""
        if self.path is None or other.path is None:
            return False
        (folder, name), (other_folder, other_name) = os.path.split(self.path), os.path.split(other.path)
        if folder == other_folder:
            return name == other_name or None in (self.file, other.file)
        return name == other_name and not os.path.exists(other.path)


def read_label(stored: Message | None) -> Label | None:
    """A later release's label is read as belonging to nobody here."""
    if stored is None:
        return None
    fields = [stored.get(field) for field in Label._fields]
    is_known = stored.get("version") == _LABEL_VERSION and all(isinstance(text, str | None) for text in fields)
    return Label(fields[0] or "", fields[1], fields[2]) if is_known else Label("", None, None)


class Kernel:
    """The Jupyter kernel that this process is."""

    def __init__(self, connection_file: str, notebook: NotebookFile | None, exit_note: int | None) -> None:
        self.connection_file = connection_file
        self.notebook = notebook
        self.exit_note = exit_note  # A file that is written to if the front end ends the kernel by a signal.
        self._earlier: Label | None = None

    def label(self) -> Label:
        if self._earlier is not None and (self.notebook is None or self.notebook.identity is None):
            return self._earlier
        if self.notebook is None:
            return Label(self.connection_file, None, None)
        return Label(self.connection_file, self.notebook.path, self.notebook.identity)

    def follow_notebook(self) -> None:
        if self.notebook is not None:
            self.notebook.follow()

    def remember(self, label: Label | None) -> None:
        """Before its restart, this kernel may have known its notebook better than it does now."""
        if label is not None and label.kernel == self.connection_file and label.file is not None:
            self._earlier = label


def belongs_to(workspace: HeldWorkspace, mine: Label) -> bool:
    """The first release left no labels, and named a workspace by its notebook's path."""
    label = read_label(workspace.label)
    return workspace.name == mine.name if label is None else mine.is_same_notebook(label)


def was_taken_by(workspace: HeldWorkspace, mine: Label) -> bool:
    return workspace.label is not None and bool(workspace.label.get("taken")) and belongs_to(workspace, mine)


def name_to_open(workspaces: list[HeldWorkspace], mine: Label, refused: Collection[str] = ()) -> str:
    """This kernel's own workspace, else one that its notebook left, else a name that is not in use."""
    labelled = [(w, read_label(w.label)) for w in workspaces if w.name not in refused]
    closed = [(w, label) for w, label in labelled if w.pid is None and belongs_to(w, mine)]
    closed.sort(key=lambda pair: (pair[1] is None, pair[0].name != mine.name))
    # The kernel before a restart may still be listed, if it has only just died.
    own = [w for w, label in labelled if label is not None and label.kernel == mine.kernel] + [w for w, _ in closed]
    if own:
        return own[0].name
    taken = {*refused, *(workspace.name for workspace in workspaces)}
    numbered = (f"{mine.name} ({number})" for number in itertools.count(2))
    return next(name for name in itertools.chain([mine.name], numbered) if name not in taken)


def _may_belong_to(workspace: HeldWorkspace, mine: Label) -> bool:
    if (label := read_label(workspace.label)) is not None:
        return mine.may_be_same_notebook(label)
    # The first release numbered a second kernel's workspace, and knew no notebook in VS Code.
    in_vs_code = all(name.startswith(_VS_CODE_KERNELS) for name in (workspace.name, os.path.basename(mine.kernel)))
    return in_vs_code or workspace.name.rpartition("#")[0] == mine.name


def notices(workspaces: list[HeldWorkspace], mine: Label, granted: str) -> Iterator[tuple[str, str]]:
    """What a kernel that has opened `granted` should hear of the other workspaces, each with its name."""
    for workspace in workspaces:
        name, is_mine = workspace.name, belongs_to(workspace, mine)
        if name == granted or not (is_mine or _may_belong_to(workspace, mine)):
            continue
        if workspace.pid is not None:
            if is_mine:
                yield name, f"another process has the workspace {name} open, so this one is {granted}."
        elif workspace.arrays:
            names = format_list([title_of(array) for array in workspace.arrays])
            size = format_size(sum(array["nbytes"] for array in workspace.arrays))
            whose = "another kernel of this notebook left it" if is_mine else "it may or may not be this notebook's"
            remedy = f"This takes it: %config GPUWorkspace.name = {name!r}"
            yield name, f"{names}: {size} is waiting in another workspace, and {whose}. {remedy}"


def find_workspace(workspaces: list[HeldWorkspace], name_or_path: str) -> HeldWorkspace:
    """By its name, or else as the workspace of the notebook that is at that path, whatever it was called before."""
    notebook = NotebookFile(os.path.abspath(os.path.expanduser(name_or_path)))
    wanted = Label("", notebook.path, notebook.identity)
    labels = [(w, label) for w in workspaces if (label := read_label(w.label)) is not None]
    candidates = itertools.chain(
        (w for w in workspaces if w.name == name_or_path),
        (w for w, label in sorted(labels, key=lambda pair: pair[0].pid is None) if wanted.has_file_of(label)),
        (w for w, label in labels if label.path == wanted.path and None in (label.file, wanted.file)),
        (w for w in workspaces if w.label is None and w.name == wanted.path),
    )
    if (found := next(candidates, None)) is None:
        hint = suggestion(name_or_path, [workspace.name for workspace in workspaces])
        raise Error(f"The keeper has no workspace {name_or_path}.{hint} gpuws ls lists them.")
    return found


def _command_identity() -> str:
    """Tells apart scripts that ask for the same workspace, unless they were started in just the same way."""
    main = getattr(sys.modules.get("__main__"), "__file__", None)
    rank = [os.environ.get(variable) for variable in ("RANK", "SLURM_PROCID", "CUDA_VISIBLE_DEVICES")]
    return f"command {xxhash.xxh3_64_hexdigest(ascii((main, sys.orig_argv[1:], rank)).encode())}"


class WorkspaceChoice:
    """Which of the keeper's workspaces this process opens, and the label that it leaves on it."""

    def __init__(self, settings: WorkspaceSettings, request: Request, say_once: Callable[[str], None]) -> None:
        self.kernel: Kernel | None = None
        self.process_identity: str | None = None  # For a process that its command line does not tell from others.
        self._settings = settings
        self._request = request
        self._say_once = say_once
        self._found_label: Message | None = None
        self._was_taken = False  # The workspace was once offered to this notebook, and the user took it.
        self._offered: set[str] | None = None  # None until the user has been told of other workspaces.

    def set_kernel(self, kernel: Kernel) -> None:
        self.kernel, self._offered = kernel, None

    def follow_notebook(self) -> None:
        if self.kernel is not None:
            self.kernel.follow_notebook()

    def name(self) -> str | None:
        """None for a script that has been given none."""
        return self._settings.name or (self.kernel.label().name if self.kernel else None)

    def label(self) -> Label | None:
        """A workspace that the user has named belongs to whoever asks for that name."""
        return self.kernel.label() if self.kernel is not None and not self._settings.name else None

    def labelling(self) -> Message:
        """The label that the open workspace should have, and the name to ask for with it."""
        if self.kernel is None or (self._settings.name and not self._was_taken):
            return {"label": self._found_label, "name": None}  # Asking for a notebook's by name does not make it ours.
        label = self.kernel.label()
        if self._was_taken:  # The line that took it may have stayed in the notebook, so its name must stay too.
            return {"label": label.stored() | {"taken": True}, "name": None}
        return {"label": label.stored(), "name": label.name}

    def open(self, linger: float) -> Exchange[HeldWorkspace]:
        kernel = self.kernel
        held = yield from self._open_by_label(kernel, linger) if kernel and self.label() else self._open_by_name(linger)
        is_offered = bool(held.arrays) and held.name == self._settings.name and held.name in (self._offered or ())
        self._was_taken = is_offered or (kernel is not None and was_taken_by(held, kernel.label()))
        self._found_label = held.label
        return held

    def owner(self) -> str:
        """What tells this process, over a restart too, from others that ask for the same workspace."""
        process = self.kernel.connection_file if self.kernel else self.process_identity or _command_identity()
        return f"{process} {self._settings.name or ''}"

    def _ask_for(self, name: str | None, linger: float) -> Exchange[tuple[HeldWorkspace, list[str]]]:
        reply = yield from self._request({"op": "open", "name": name, "owner": self.owner(), "linger": linger})
        held = HeldWorkspace(reply.done["name"], label=reply.done.get("label"))
        for item in reply.items:
            held.add(item)
        return held, reply.done.get("rivals", [])

    def _open_by_name(self, linger: float) -> Exchange[HeldWorkspace]:
        wanted = self.name()
        held, rivals = yield from self._ask_for(wanted, linger)
        if held.name != wanted:
            clash = "had" if held.arrays else "has"
            self._say_once(f"another process {clash} the workspace {wanted} open, so this one is {held.name}.")
        if rivals:
            self._say_once(
                f"it cannot be known whether the entries waiting in {held.name} are this process's, or those in "
                f"{format_list(rivals)}. Check them, and give each process a workspace name of its own."
            )
        return held

    def _open_by_label(self, kernel: Kernel, linger: float) -> Exchange[HeldWorkspace]:
        kernel.follow_notebook()
        mine, refused = kernel.label(), list[str]()
        workspaces = listed_workspaces((yield from self._request({"op": "list", "brief": True})))
        while True:
            name = name_to_open(workspaces, mine, refused)
            held, _ = yield from self._ask_for(name, linger)
            if held.name == name or not held.arrays or held.label is None or belongs_to(held, mine):
                break
            # The name was in use after all, and the keeper gave `name#2`, in which another notebook's work waits.
            yield from self._request({"op": "close"})
            refused.append(name)
        kernel.remember(read_label(held.label))
        if self._offered is None:
            found = dict(notices(workspaces, mine, held.name))
            self._offered = set(found)
            for notice in found.values():
                self._say_once(notice)
        return held
