"""An entry: one name in the workspace, with its buffers and a way to put them together.

Any package may read one; only the store changes it.
"""

import os
import time
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from .._errors import Error
from .._memory.backend import RAM_CARD, Array, Block, Layout, Owner, bytes_layout
from .._memory.heap import Span
from .._process import identity
from .._values.conversion import Key
from .cluster import Spread
from .recording import ARRAYS, BufferFacts, Footprint, Lineage, Recording, Reference
from .signature import Signature

Namespace: TypeAlias = dict[str, Any]

_NO_LINEAGE = Lineage()

State: TypeAlias = Literal["waiting", "live", "dropped", "freed", "replaced", "released"]

# docs/internals/architecture.md draws these. `Ledger.move` is the only place where a state changes.
NEXT_STATES: dict[State, tuple[State, ...]] = {
    "waiting": ("live", "freed", "replaced"),
    "live": ("dropped", "freed", "replaced"),
    "dropped": ("released",),
    "freed": ("released",),
    "replaced": ("released",),
    "released": (),
}


@dataclass(eq=False, slots=True)
class Member:
    """One array of an entry, or the bytes of one buffer of an object. Members may share a span."""

    key: Key
    layout: Layout
    span: Span
    checksum: int | None  # As declared. None if no declaration would give these contents.
    state: Literal["live", "pending", "released"] = "live"
    handed_out: weakref.ref[Array] | None = None  # Weak, because the user's variable is the owner.
    # The workspace's own reference to the memory: while the entry is held, and for as long as a recorded skeleton
    # needs the buffer, even if the live object has let it go.
    held: Owner | None = None
    start: int = 0  # Within the span. A buffer may be part of another entry's array.
    buffer: BufferFacts | None = None
    is_borrowed: bool = False  # Its span's bytes are counted for another member.

    def present_array(self) -> Array | None:
        return None if self.handed_out is None else self.handed_out()

    def part_of(self, span_bytes: Array) -> Array:
        """Its own bytes, out of those of its span or of a copy of that."""
        return span_bytes[self.start : self.start + self.layout.nbytes]


class Source(NamedTuple):
    """With the signature's text, what is needed to run a declaration again."""

    names: tuple[str, ...]
    is_body: bool


class OutOfDate(NamedTuple):
    """Something that it was declared from has changed, and its line has not been run since."""

    reason: str
    is_inherited: bool = False  # It ends when the entries that it was declared from are no longer out of date.


class Origin(NamedTuple):
    """How an entry was made."""

    signature: Signature | None  # None for an ordinary variable that was taken in.
    module: str
    cell: int | None = None
    source: Source | None = None
    reads: tuple[tuple[str, str], ...] = ()  # The name and id of each entry that it was declared from.
    once: bool = False  # Its inputs are not looked at, so its declaration might not make it again.
    evaluation: str = ""  # Stands for the one that it comes from. That lasts over a rollback, and over stepping on.
    question: Literal["asked", "accepted"] | None = None  # Its declaration has failed, since it holds work.
    steps: int = 0  # How many an optimizer has taken on its parameters, in plain cells.
    trained_by: tuple[str, ...] = ()  # Digests of the texts and ids of those cells.


class LastUse(NamedTuple):
    cell: int | None
    moment: float  # On the monotonic clock.


@dataclass(eq=False, frozen=True, slots=True, weakref_slot=True)
class Variable:
    """Where a magic bound an entry's name."""

    namespace: Namespace
    identity: int  # Of the value that it bound. A dict cannot be referred to weakly.


class Attached(NamedTuple):
    """Where an entry that is another workspace's comes from, and who else has it."""

    workspace: str
    name: str
    checkpoint: str | None
    owner_pid: int | None  # None while it is waiting there.
    other_readers: tuple[str, ...] = ()
    is_still_owned: bool = True  # That workspace has the same memory still.

    @property
    def place(self) -> str:
        return self.workspace if self.checkpoint is None else f"checkpoint {self.checkpoint} of {self.workspace}"

    @property
    def title(self) -> str:
        return f"{self.name} from {self.place}"


class Checkpoint(NamedTuple):
    """Copies of some entries at one moment. It is held as one entry, so that the keeper has all of it or none."""

    label: str
    moment: float
    cell: int | None
    entries: list["Entry"]  # They are in no ledger. Their members lie on the spans of the checkpoint's own entry.
    random_state: dict[str, Any]
    non_finite: dict[str, int]  # By entry and member, whether the worst that it holds is an infinity or a NaN.
    checksums: tuple[int, ...] = ()  # Of each of its spans, if known. Checkpoints share the spans that are equal.
    variables: frozenset[str] = frozenset()  # The names among `entries` that stand for ordinary variables.
    notes: Mapping[str, Any] = {}  # Plain data, for whoever took an automatic one.

    @property
    def is_automatic(self) -> bool:
        """Whether gpuws took it for its own ends. No label of the user's starts with a tilde."""
        return self.label.startswith("~")

    @property
    def nbytes(self) -> int:
        return sum(span.nbytes for span in spans_of(self.entries))


@dataclass(eq=False, slots=True)
class Entry:
    name: str
    members: list[Member]
    origin: Origin
    recording: Recording = ARRAYS
    lineage: Lineage = _NO_LINEAGE
    state: State = "live"
    checkpoint: Checkpoint | None = None  # If set, it has no object of the user's, but holds its spans as one does.
    attached: Attached | None = None  # If set, its memory is read-only, and this workspace's keeper never has it.
    kept: bool = False
    rescued: bool = False  # It outlived a crash without being kept.
    expires: float | None = None  # When a rescued entry stops waiting, in Unix time.
    incomplete: bool = False  # It is a dict that has lost a member.
    at_risk: str | None = None  # Why the keeper could not take it.
    out_of_date: OutOfDate | None = None
    in_use: bool = False  # Code that may write to it has started since it was last known to be whole.
    torn: bool = False  # It was in use when its process died.
    died: float | None = None  # When that was, in Unix time.
    whole_digest: str | None = None  # Of its buffers when it was last known to be whole, if that was noted.
    crash_note: str | None = None  # Which state a crash has left it in, until the user has been told.
    trained_before: frozenset[str] = frozenset()  # The cells that had trained it when a declaration handed it back.
    was_stopped: bool = False  # One of them has been stopped from training it again, and awaits the answer.
    variable: Variable | None = None
    reference: Reference | None = None  # To its object. None until that is put together, and once it has left.
    held: tuple[Any, ...] = ()  # Its `value()`, while the workspace keeps it alive.
    footprint: Footprint | None = None
    unrecorded: str | None = None  # Why its last recording is behind, if it is.
    wrappings_ahead: int = 0  # How many of the wrappings are still to come in this run of the notebook.
    attachment_id: str | None = None  # Of the attachment that still describes it to the keeper.
    last_use: LastUse = field(default_factory=lambda: LastUse(None, time.monotonic()))
    revision: int = 0  # The ledger's version at its last change.
    id: str = field(default_factory=lambda: os.urandom(8).hex())

    def __post_init__(self) -> None:
        if not self.origin.evaluation:
            self.origin = self.origin._replace(evaluation=self.id)

    @property
    def title(self) -> str:
        return f"checkpoint {self.checkpoint.label}" if self.checkpoint else self.name

    @property
    def is_waiting(self) -> bool:
        return self.state == "waiting"

    @property
    def is_current(self) -> bool:
        """Whether it is the workspace's entry for its name, and not one on its way out."""
        return self.state in ("waiting", "live")

    @property
    def is_held(self) -> bool:
        """Whether the workspace keeps it alive, so that it needs no variable."""
        return self.is_waiting or self.kept or bool(self.held)

    @property
    def born(self) -> float:
        return self.lineage.born

    @property
    def spread(self) -> Spread | None:
        return self.lineage.spread

    @property
    def is_object(self) -> bool:
        """Whether a skeleton puts it together. It then ends with its object; arrays end with their last view."""
        return bool(self.recording.kind)

    @property
    def is_dict(self) -> bool:
        return not self.is_object and self.members[0].key is not None

    def value(self) -> Any:
        """Its object, if it has one and that is alive. `Store.value_of` also gives arrays."""
        return None if self.reference is None else self.reference()

    def let_containers_go(self) -> None:
        """They are held for the sake of their ids, and must not be the reason that the object or its memory lives."""
        if self.reference is not None:
            self.reference.loaded = None
        if self.footprint is not None:
            self.footprint.containers.clear()

    def copy(self, members: list[Member]) -> "Entry":
        """The same description with other members. It is in no ledger, and refers to nothing of the user's."""
        return replace(
            self,
            members=members,
            state="live",
            in_use=False,
            whole_digest=None,
            variable=None,
            reference=None,
            held=(),
            footprint=None,
            unrecorded=None,
            attachment_id=None,
        )

    def live_members(self) -> list[Member]:
        return [member for member in self.members if member.state == "live"]

    def blocks(self) -> list[Block]:
        return list(dict.fromkeys(member.span.block for member in self.live_members()))

    def device(self) -> int | None:
        """None if it has not been mapped, or is an object with nothing on a device."""
        return next((block.device for block in self.blocks() if block.card != RAM_CARD), None)

    def nbytes(self) -> int:
        """Leaves out what it shares with an older entry."""
        return sum(m.span.nbytes for m in self.members if m.state != "released" and not m.is_borrowed)

    def variable_value(self) -> Any:
        """What its variable holds now, which need not be the entry. None if there is no such variable."""
        return None if self.variable is None else self.variable.namespace.get(self.name)

    def is_value(self, value: Any) -> bool:
        """Whether `value` is this entry's array or object, or a dict that holds one of its members."""
        if self.is_object:
            return self.reference is not None and value is self.reference()
        if not self.is_dict:
            return value is not None and value is self.members[0].present_array()
        if not issubclass(type(value), dict):
            return False
        return any(dict.get(value, member.key, self) is member.present_array() for member in self.members)

    def is_exactly(self, value: Any) -> bool:
        """Like `is_value`, but a dict must hold all of the members and nothing else."""
        if not self.is_dict or not self.is_value(value):
            return self.is_value(value)
        members = self.live_members()
        same = all(dict.get(value, member.key, self) is member.present_array() for member in members)
        return same and dict.__len__(value) == len(members)

    def is_bound(self) -> bool:
        return (
            self.variable is not None and self.name in self.variable.namespace and self.is_value(self.variable_value())
        )

    def altered_dict(self) -> dict[Any, Any] | None:
        """The entry's variable, if the user has replaced or added items in that dict."""
        value = self.variable_value()
        if self.variable is None or not self.is_dict or type(value) is not dict:
            return None
        if identity(value) != self.variable.identity and not self.is_value(value):
            return None
        if not all(member.key in value for member in self.members):
            return None
        return None if self.is_exactly(value) else value

    def has_lost_name(self) -> bool:
        """Whether it was freed or replaced, or its variable is gone. Something may still hold its memory."""
        return not self.is_current or (self.variable is not None and not self.is_held and not self.is_bound())


class Outcome(NamedTuple):
    """An entry that a line has handed out."""

    entry: Entry
    value: object
    status: str
    warnings: tuple[str, ...] = ()  # They are said even where the status is not.


def require_own(entries: Iterable[Entry], participle: str) -> None:
    for entry in entries:
        if entry.attached:
            raise Error(
                f"{entry.name} is attached read-only from {entry.attached.place}, so it cannot be {participle} here. "
                f"Do that there, or declare a copy of your own: %gpu mine = copy.deepcopy({entry.name})"
            )


def refuse_on_cluster(entries: Iterable[Entry | None], verb: str) -> None:
    if remote := next((entry for entry in entries if entry and entry.spread), None):
        raise Error(
            f"The chunks of {remote.name} lie on a cluster, and cannot be {verb}. Lost ones are computed "
            f"again. To write them to disk, use {remote.name}.to_zarr(PATH)."
        )


def spans_of(entries: Iterable[Entry]) -> list[Span]:
    return list(dict.fromkeys(member.span for entry in entries for member in entry.members))


def checkpoint_entry(checkpoint: Checkpoint, entry_id: str | None = None) -> Entry:
    entry_id = entry_id or os.urandom(8).hex()
    members = [Member(n, bytes_layout(span.nbytes), span, None) for n, span in enumerate(spans_of(checkpoint.entries))]
    name, origin = f"checkpoint {entry_id}", Origin(None, "__main__")
    recording, lineage = Recording("checkpoint", b""), Lineage(checkpoint.moment)
    return Entry(name, members, origin, recording, lineage, checkpoint=checkpoint, kept=True, id=entry_id)
