"""Which of the keeper's workspaces this process opens, and the label that it leaves on it."""

import os
import sys
from collections.abc import Callable
from typing import TypeAlias

import xxhash

from .._keeper.client import Exchange, HeldWorkspace, Reply, listed_workspaces
from .._keeper.protocol import Message
from .._units import format_list
from . import ownership
from .ownership import Kernel, Label
from .settings import WorkspaceSettings

Request: TypeAlias = Callable[[Message], Exchange[Reply]]


def _command_identity() -> str:
    """Tells apart scripts that ask for the same workspace, unless they were started in just the same way."""
    main = getattr(sys.modules.get("__main__"), "__file__", None)
    rank = [os.environ.get(variable) for variable in ("RANK", "SLURM_PROCID", "CUDA_VISIBLE_DEVICES")]
    return f"command {xxhash.xxh3_64_hexdigest(ascii((main, sys.orig_argv[1:], rank)).encode())}"


class WorkspaceChoice:
    def __init__(self, settings: WorkspaceSettings, request: Request, say_once: Callable[[str], None]) -> None:
        self.kernel: Kernel | None = None
        self.process_identity: str | None = None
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
        self._was_taken = is_offered or (kernel is not None and ownership.was_taken_by(held, kernel.label()))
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
        """The choice is made here, and not by the keeper, so that the first release's keeper serves too."""
        kernel.follow_notebook()
        mine, refused = kernel.label(), list[str]()
        workspaces = listed_workspaces((yield from self._request({"op": "list", "brief": True})))
        while True:
            name = ownership.name_to_open(workspaces, mine, refused)
            held, _ = yield from self._ask_for(name, linger)
            if held.name == name or not held.arrays or held.label is None or ownership.belongs_to(held, mine):
                break
            # The name was in use after all, and the keeper gave `name#2`, in which another notebook's work waits.
            yield from self._request({"op": "close"})
            refused.append(name)
        kernel.remember(ownership.read_label(held.label))
        if self._offered is None:
            notices = dict(ownership.notices(workspaces, mine, held.name))
            self._offered = set(notices)
            for notice in notices.values():
                self._say_once(notice)
        return held
