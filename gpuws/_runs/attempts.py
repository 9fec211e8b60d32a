"""The stored form of a run: automatic checkpoints, with notes on where the cell was.

A run has one attempt, and for a while a second, since the last finished one is set aside when the run starts over.
The labels of an attempt's checkpoints begin with `~run NAME ID`, and go on with one of

    start       all that the cell reads, as it found it
    hidden <X>  the entry X as it found it, if no variable X held that and it may hold the run's changes now
    last        the last save, in a loop or at the end
    header N    what the header of a loop or a `with` statement read, for evaluating it again
    trainer N   the last save of a framework's own loop
"""

import os
import time
from collections import defaultdict
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, field

from .._entries.entry import Checkpoint, Entry
from .._entries.signature import Signature
from .._errors import Error
from .._saved.checkpoints import Checkpoints
from .outputs import Stamp

PREFIX = "~run "
VERSION = 1

Notes = TypeVar("Notes", bound=Struct)


class Left(Struct):
    """How the run last left things. It is not known after a crash."""

    fingerprints: dict[str, str]
    digests: dict[str, str]  # Of entries, which can be compared by these while they wait.
    rebound: list[str]
    signature: dict[str, Any]
    random_state: dict[str, Any]
    earlier_random_state: dict[str, Any]  # Just before that. A generator that it does not use may have another seed.
    not_its_own: list[str] = []  # The inputs that something else had changed by then, by their labels.
    new_parts: dict[str, str] = {}  # The fingerprints of the attributes and settings that it has added.
    moment: float = field(default_factory=time.time)  # When it last added them.


class Start(Struct):
    fingerprints: dict[str, str]  # Of the variables as the run found them.
    applied: list[str]  # Those of them that may hold its changes now.
    order: float = field(default_factory=time.time)  # When it last made them.
    evaluations: list[str] = []  # Of the entries that its last execution found, which may have been declared anew.
    left: Left | None = None
    is_accepted: bool = False  # The next execution takes it as it is.
    signature: dict[str, Any] | None = None  # If set, it takes the place of that of the saves so far.
    outputs: dict[str, Stamp] | None = None  # Likewise.
    ended: float | None = None  # When its last execution did, unless that was by a crash.
    process: int | None = None  # The one that is executing the cell, or that died doing so.
    version: int = VERSION

    @property
    def rebound(self) -> set[str]:
        return set(self.left.rebound if self.left else ())


class Save(Struct):
    source: str
    where: str  # For messages.
    signature: dict[str, Any]
    loop: int | None = None  # The number of the statement. None at the end, and in a framework's loop.
    changed: list[str] = []  # So are the variables whose digests differ from `baseline`, or are not in it.
    baseline: dict[str, str] = {}
    no_inputs: list[str] = []  # The cell has bound these without reading them.
    new_parts: list[str] = []  # The attributes and settings that it has added to what was there before.
    random_state: dict[str, Any] = {}  # Of the generators that it has moved.
    remade: list[int] = []  # The statements that make its loggers, files and progress bars.
    marks: dict[str, int] = {}  # The positions of files and progress bars.
    headers: list[str] = []  # The labels of those checkpoints that it needs.
    left_out: list[str] = []  # What could not be saved at the end.
    outputs: dict[str, Stamp] = {}  # The files that it has written.
    output: list[dict[str, Any]] = []
    version: int = VERSION


def as_notes(record: Struct) -> dict[str, Any]:
    notes: dict[str, Any] = msgspec.to_builtins(record)
    return notes


def hidden_part(name: str) -> str:
    return f"hidden <{name}>"


class Attempt:
    """A view of the checkpoints, which are the only record."""

    def __init__(self, checkpoints: Checkpoints, name: str, key: str | None = None) -> None:
        self.name = name
        self._checkpoints = checkpoints
        self._prefix = f"{PREFIX}{name} {key or os.urandom(4).hex()} "

    def label(self, part: str) -> str:
        return self._prefix + part

    def copies(self, part: str = "") -> list[Checkpoint]:
        return [copy for copy in self._checkpoints.all() if copy.label.startswith(self.label(part))]

    def _read(self, copy: Checkpoint, kind: type[Notes]) -> Notes:
        try:
            if copy.notes.get("version") == VERSION:
                return msgspec.convert(copy.notes, kind)
            problem = "was saved by another release of gpuws. Go back to that one"
        except msgspec.ValidationError as error:
            problem = f"is damaged ({error}). Restore it from a dump"
        raise Error(f"The run {self.name} {problem}, or discard it with %gpu free {self.name}.")

    @property
    def start(self) -> Start:
        return self._read(self.copies("start")[0], Start)

    def update(self, **changes: Any) -> None:
        self._checkpoints.amend(self.label("start"), notes=as_notes(msgspec.structs.replace(self.start, **changes)))

    @property
    def last(self) -> Save | None:
        return next((self._read(copy, Save) for copy in self.copies("last")), None)

    @property
    def newest(self) -> Save | None:
        """None if it has no save past its start."""
        saves = [*self.copies("last"), *self.copies("trainer")]
        return self._read(max(saves, key=lambda copy: copy.moment), Save) if saves else None

    @property
    def saved_at(self) -> float:
        """The time of its newest save past its start, or 0."""
        return max((copy.moment for copy in [*self.copies("last"), *self.copies("trainer")]), default=0.0)

    @property
    def signature(self) -> Signature:
        """What it depends on. Only for one that has a save past its start."""
        newest = self.newest
        assert newest is not None
        return Signature.from_json(self.start.signature or newest.signature)

    @property
    def outputs(self) -> dict[str, Stamp]:
        if (accepted := self.start.outputs) is not None:
            return accepted
        return newest.outputs if (newest := self.newest) else {}

    @property
    def is_finished(self) -> bool:
        return (last := self.last) is not None and last.loop is None

    def saved(self, part: str) -> dict[str, Entry]:
        return {entry.name: entry for copy in self.copies(part) for entry in copy.entries}

    @property
    def ordinary(self) -> frozenset[str]:
        """The variables that were no entries when it began."""
        return self.copies("start")[0].variables

    def began_with(self, entry: Entry) -> bool:
        """Putting back the last save makes an entry what it was then, although the start may have been saved anew."""
        saved = (self.saved(part).get(entry.name) for part in ("start", "last"))
        evaluations = [*self.start.evaluations, *(each.origin.evaluation for each in saved if each)]
        return entry.origin.evaluation in evaluations

    def changed(self) -> set[str]:
        """The variables that the cell had changed, made or deleted by its last save."""
        if (last := self.last) is None:
            return set()
        names, digests = self.saved("last"), self._checkpoints.digests_in(self.label("last"))
        different = {name for name in names if digests.get(name, "") != last.baseline.get(name)}
        return {name for name in different if name[0].isidentifier()}.union(last.changed)

    def changed_since(self, label: str) -> set[str]:
        """The variables in an earlier checkpoint that are otherwise in the last save."""
        earlier, last = map(self._checkpoints.digests_in, (label, self.label("last")))
        return {name for name in earlier if name.isidentifier() and earlier[name] != last.get(name)}

    def drop(self, part: str = "", but: tuple[str, ...] = ()) -> None:
        if labels := [copy.label for copy in self.copies(part) if copy.label not in but]:
            self._checkpoints.drop(*labels)


def all_attempts(checkpoints: Checkpoints) -> dict[str, list[Attempt]]:
    """By the name of the run. The one that ran last comes first."""
    starts = [copy for copy in checkpoints.all() if copy.label.startswith(PREFIX) and copy.label.endswith(" start")]
    found = defaultdict(list)
    for copy in sorted(starts, key=lambda copy: -copy.notes.get("order", 0)):
        _, name, key, _ = copy.label.split(" ")
        found[name].append(Attempt(checkpoints, name, key))
    return dict(found)


def in_order(checkpoints: Checkpoints) -> list[Attempt]:
    """The attempt of each run that ran last, from the earliest."""
    return [attempts[0] for attempts in all_attempts(checkpoints).values()][::-1]
