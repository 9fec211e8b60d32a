"""The `%gpu` subcommands that take only names and switches, such as `free`, `keep` and `why`."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from IPython.display import display

from .._api.runtime import Runtime
from .._api.workspace import GPUWorkspace
from .._declare.results import Outcome
from .._errors import Error
from .._report import doctor, readers
from .._sharing import workspaces
from .._units import format_list, format_size, printable
from . import parsing, tables
from .help_text import HELP
from .keep_lines import keep
from .restore_lines import restore
from .status_lines import MOST_LINES, status_line


class Usage(NamedTuple):
    fewest: int
    most: int | None
    takes_all: bool = False  # `--all` stands for every entry's name.
    flags: tuple[str, ...] = ()

    @property
    def known_flags(self) -> tuple[str, ...]:
        return ("--all",) if self.takes_all else self.flags


SUBCOMMANDS = {
    "ls": Usage(0, 0, flags=("--workspaces",)),
    "panel": Usage(0, 0, flags=("--dock",)),
    "why": Usage(0, 1, flags=("--deep",)),
    "free": Usage(1, None, takes_all=True),
    "keep": Usage(1, None, flags=("--all", "--object")),
    "unkeep": Usage(1, None),
    "restore": Usage(0, None),
    "refresh": Usage(0, None, flags=("--fresh",)),
    "park": Usage(1, None, takes_all=True),
    "unpark": Usage(1, None, takes_all=True),
    "trim": Usage(0, 0),
    "doctor": Usage(0, 0),
    "help": Usage(0, 0),
}


class Subcommands:
    """Each of `SUBCOMMANDS` is carried out by the method of its name."""

    def __init__(self, shell: Any, ws: GPUWorkspace, runtime: Runtime, show_panel: Callable[[bool], None]) -> None:
        self._shell = shell
        self._ws = ws
        self._runtime = runtime
        self._store = runtime.store
        self._overview = runtime.overview
        self._show_panel = show_panel

    def run(self, command: str, words: list[str]) -> None:
        usage = SUBCOMMANDS[command]
        known = usage.known_flags
        for word in words:
            if word.startswith("-") and word not in known:
                raise parsing.unknown_flag(word, known)
        names = [word for word in words if not word.startswith("-")]
        if "--all" in words and names:
            raise Error(f"Give %gpu {command} either names or --all, not both.")
        if len(names) < usage.fewest and "--all" not in words:
            raise Error(f"Say what to {command}: %gpu {command} NAME ...{', or --all' if '--all' in known else ''}")
        if usage.most is not None and len(names) > usage.most:
            limit = "one name at most" if usage.most else "no arguments"
            raise Error(f"%gpu {command} takes {limit}. %gpu help shows the usage.")
        names = parsing.names_in(" ".join(names), self._ws)
        if "--all" in words and usage.takes_all:
            self._runtime.catch_up()
            names = [entry.name for entry in self._store.current() if command == "free" or not entry.attached]
            if command == "free" and (copies := self._store.checkpoints()):
                self._runtime.checkpoints.drop(copies)
                print(f"freed {format_list([printable(entry.title) for entry in copies], 10)}")
        options = {"flags": set(words) & set(known)} if usage.flags else {}
        getattr(self, f"_{command}")(*names, **options)

    def _help(self) -> None:
        print(HELP)

    def _doctor(self) -> None:
        print(doctor.diagnose(self._ws, self._runtime.backend, self._store.keeper, self._runtime.transfers.pinned))

    def _ls(self, flags: set[str]) -> None:
        if flags:
            print(workspaces.listing(self._ws.runtime_dir, self._store.keeper.workspace_name))
            return
        display(tables.as_bundle(self._ws.snapshot()), raw=True)

    def _panel(self, flags: set[str]) -> None:
        self._show_panel("--dock" in flags)

    def _why(self, name: str | None = None, *, flags: set[str]) -> None:
        print(self._ws.why(name, deep="--deep" in flags))

    def _trim(self) -> None:
        print(f"gave back {format_size(self._ws.trim())}")

    def _free(self, *names: str) -> None:
        self._store.refresh()
        entries = self._store.free(names, self._shell.user_ns)
        self._runtime.catch_up()
        held = [entry for entry in entries if entry.nbytes()]
        remote = {entry.name: self._runtime.why.of_leftovers([entry.name]) for entry in entries if entry.spread}
        gone = [printable(entry.name) for entry in entries if not (entry.nbytes() or remote.get(entry.name))]
        if gone or not entries:
            print(f"freed {format_list(gone, 10) or 'nothing'}")
        for explanation in itertools.chain(self._runtime.why.of_entries(held[:MOST_LINES]), *remote.values()):
            print(explanation)
        if len(held) > MOST_LINES:
            print(f"{len(held) - MOST_LINES} more are still held. %gpu ls lists them.")
        self._tell_of_readers(names)

    def _tell_of_readers(self, names: tuple[str, ...]) -> None:
        for line in readers.left_behind(self._store, names)[:MOST_LINES]:
            print(printable(line))

    def _keep(self, *names: str, flags: set[str]) -> None:
        keep(self._ws, self._runtime, self._shell.user_ns, list(names), "--all" in flags, "--object" in flags)

    def _unkeep(self, *names: str) -> None:
        self._ws.unkeep(*names)
        gone = [name for name in names if name not in self._ws]
        if still := [name for name in names if name not in gone]:
            print(f"no longer kept: {format_list(still, 10)}")
        if gone:
            print(f"dropped {format_list(gone, 10)}, which had no variable")

    def _restore(self, *names: str) -> None:
        restore(self._ws, self._runtime, self._shell.user_ns, list(names))

    def _refresh(self, *names: str, flags: set[str]) -> None:
        is_idle = True
        for step in self._runtime.refresher.refresh(list(names), "--fresh" in flags, self._shell.user_ns):
            is_idle = False
            print(status_line(self._overview, Outcome(step.entry, None, step.status), with_remedy=False))
        if is_idle:
            print("nothing is out of date")

    def _park(self, *names: str) -> None:
        self._tell_of_move("parked", self._ws.park(*names), names)

    def _unpark(self, *names: str) -> None:
        self._tell_of_move("unparked", self._ws.unpark(*names), names)

    def _tell_of_move(self, verb: str, moved: list[str], asked: tuple[str, ...]) -> None:
        wanted = set(asked)
        along = [name for name in moved if name not in wanted]
        own = format_list([name for name in moved if name in wanted], 10) or "nothing"
        has_object = any(entry.object for entry in filter(None, map(self._store.entry, moved)))
        reason = "in the same memory" if has_object else "as small arrays share a block"
        print(f"{verb} {own}" + (f"; also {format_list(along)}, {reason}" if along else ""))
        self._tell_of_readers(tuple(moved))
