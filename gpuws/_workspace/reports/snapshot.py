"""The workspace at one moment, as plain immutable data that keeps no array alive."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from ..._entries.entry import Entry, Member
from ..._memory.backend import DISK_CARD, RAM_CARD
from ..._values.holders.holder import Holder, condensed
from .readers import LoanInfo
from .runs import RunInfo

Location = Literal["device", "host", "parked", "waiting", "pending", "cluster"]
ROLE_WORDS = {"parameter": "parameters", "buffer": "buffers", "optimizer state": "optimizer state", "data": "data"}


@dataclass(frozen=True, slots=True)
class ArrayInfo:
    """One workspace array. A dict has the shape `(len,)`, the dtype `dict`, no address, and `members`.

    An object has a `kind`, which is also its dtype, the shape `(number of buffers,)`, and neither address nor members.
    """

    id: str  # Never given to another array, even under the same name.
    name: str
    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    address: int | None
    location: Location
    kept: bool
    holders: tuple[str, ...]  # If its name is gone, the paths that a quick search finds to it.
    rescued: bool
    dropped: bool  # Its name is gone, but its memory is not back.
    parked: bool  # Also true of a waiting array that was parked.
    device: int | None
    declaration: str | None
    made_in: int | None  # Cell numbers.
    named_in: int | None
    expires: float | None  # When a rescued array will be freed unless it is claimed.
    members: tuple["ArrayInfo", ...] = ()
    at_risk: str | None = None  # Why it would not survive a restart, although the workspace should have a keeper.
    out_of_date: str | None = None  # Why its declaration would now give something else.
    kind: str | None = None  # The name of an object's type.
    roles: tuple[tuple[str, int], ...] = ()  # An object's bytes, by what they are: "parameter", "buffer" and so on.
    shared_bytes: int = 0  # What it shares with an older entry, and is counted there rather than in `nbytes`.
    copied_bytes: int = 0  # What the workspace has only a copy of, as the object could not be moved onto its memory.
    unrecorded: str | None = None  # Why a restart would bring back an object as it was earlier.
    left_out: tuple[str, ...] = ()  # The hooks and wrapped methods that an object would come back without.
    torn: bool = False  # Its kernel died in a cell that used it.
    parameters: int = 0  # How many numbers an object's own parameters hold.
    borrows_from: tuple[str, ...] = ()  # The ids of the entries that count its `shared_bytes`.
    lacks_variable: bool = False  # The workspace holds it, though its variable was deleted or rebound.
    attached_from: str | None = None  # The workspace or checkpoint that owns it. Here it is read-only, and in no total.
    readers: tuple[str, ...] = ()  # The other processes that have attached it.
    chunks: int = 0  # Of an array on a cluster. Its `members` are then the workers, each with the shape `(chunks,)`.
    missing_chunks: int | None = 0  # Those that no worker has. None while there is no Dask client to ask.
    worker: str | None = None  # The name of such a member's worker.
    on_disk: bool = False  # It is waiting in a dump, and takes no memory.


@dataclass(frozen=True, slots=True)
class VariableInfo:
    """Ordinary arrays of the user's. Views are counted once, under all their names."""

    name: str
    family: str
    shape: tuple[int, ...] | None
    dtype: str | None
    nbytes: int
    device: int
    role: str | None = None  # Such as "parameters", "gradients" or "optimizer state".
    release: str | None = None  # The line that lets it go, if a search has found one.


@dataclass(frozen=True, slots=True)
class Part:
    kind: Literal["workspace", "waiting", "variable", "cache", "other"]
    label: str
    nbytes: int
    entries: tuple[tuple[str, int], ...] = ()  # How the workspace's bytes divide among names. Only `why` fills it.


@dataclass(frozen=True, slots=True)
class DeviceInfo:
    """`parts` add up to `total_bytes - free_bytes`. None means that a figure is unavailable."""

    index: int
    name: str
    total_bytes: int | None
    free_bytes: int | None
    utilisation: int | None
    parts: tuple[Part, ...]
    notes: tuple[str, ...] = ()  # What libraries hold for themselves, with the remedy, and figures that they hide.


@dataclass(frozen=True, slots=True)
class CheckpointInfo:
    label: str
    names: tuple[str, ...]
    nbytes: int
    taken: float  # In Unix time.
    location: Literal["device", "parked", "host", "disk"]  # Parked is in host RAM, or a file for the host backend.
    made_in: int | None  # A cell's number, possibly from before a restart.
    non_finite: tuple[str, ...]  # The arrays and buffers that hold a NaN or an infinity.
    shared_bytes: int = 0  # Of `nbytes`, those that an older checkpoint has too. They are held once.


@dataclass(frozen=True, slots=True)
class Snapshot:
    backend: Literal["cuda", "host"]
    name: str | None
    arrays: tuple[ArrayInfo, ...]
    device_bytes: int  # In whole blocks, waiting and pending arrays included: what `capacity` caps.
    parked_bytes: int
    pending_bytes: int
    pinned_bytes: int  # Page-locked host memory: pinned arrays, pins, and the staging for transfers.
    adopted_bytes: int  # What native code allocated and gpuws is to free. `variables` lists it.
    capacity: int | None
    devices: tuple[DeviceInfo, ...]
    variables: tuple[VariableInfo, ...]
    fatal_error: str | None
    ram_bytes: int = 0  # The host buffers of objects, while the workspace is on a GPU.
    checkpoints: tuple[CheckpointInfo, ...] = ()  # Oldest first.
    loans: tuple[LoanInfo, ...] = ()
    runs: tuple[RunInfo, ...] = ()
    automatic_checkpoints: tuple[CheckpointInfo, ...] = ()  # Of a cell that is training, or that died doing so.


@dataclass(frozen=True, slots=True)
class Explanation:
    """The answer to `why`. It prints as `text`."""

    text: str
    holders: tuple[Holder, ...] = ()
    devices: tuple[DeviceInfo, ...] = ()
    is_partial: bool = False  # Very large variables were not searched, so there may be more holders.

    def __repr__(self) -> str:
        return self.text


def _location(entry: Entry, members: list[Member]) -> Location:
    if members and all(member.state == "pending" for member in members):
        return "pending"
    if entry.is_waiting:
        return "waiting"
    if all(member.span.block.card == RAM_CARD for member in members):
        return "host"
    return "parked" if _is_parked(members) else "device"


def _is_parked(members: list[Member]) -> bool:
    return any(m.span.block.parked for m in members) and all(
        m.span.block.parked or m.span.block.card == RAM_CARD for m in members
    )


def _as_object(info: ArrayInfo, entry: Entry, members: list[Member]) -> ArrayInfo:
    roles: collections.Counter[str] = collections.Counter()
    parameters = 0
    for member in members:
        if member.buffer and not member.is_borrowed:
            roles[member.buffer.role] += member.span.nbytes
            parameters += math.prod(member.buffer.shape) if member.buffer.role == "parameter" else 0
    return dataclasses.replace(
        info,
        dtype=entry.recording.kind,
        kind=entry.recording.kind,
        roles=tuple(roles.most_common()),
        parameters=parameters,
        shared_bytes=sum(member.layout.nbytes for member in members if member.is_borrowed),
        copied_bytes=sum(member.layout.nbytes for member in members if member.buffer and member.buffer.is_copy),
        unrecorded=None if info.dropped else entry.unrecorded,
        left_out=entry.recording.left_out,
    )


def describe(
    entry: Entry, at_risk: str | None = None, held_by: Mapping[Member, Iterable[Holder]] | None = None
) -> ArrayInfo:
    """Call within a transaction, unless the caller holds the entry's value."""
    dropped, signature = entry.has_lost_name(), entry.origin.signature

    def info(id_: str, name: str, members: list[Member], inner: tuple[ArrayInfo, ...] | None) -> ArrayInfo:
        only = members[0] if inner is None else None
        found = [holder for member in members for holder in held_by.get(member, ())] if dropped and held_by else []
        holders = (holder.path for holder in condensed(found, of_object=entry.is_object)) if found else ()
        return ArrayInfo(
            id=id_,
            name=name,
            shape=only.layout.shape if only else (len(members),),
            dtype=only.layout.dtype.name if only else "dict",
            nbytes=sum(member.span.nbytes for member in members if not member.is_borrowed),
            address=(only.span.address or None) if only else None,
            location=_location(entry, members),
            kept=entry.kept,
            holders=tuple(dict.fromkeys(holders)),
            rescued=entry.rescued,
            dropped=dropped,
            parked=_is_parked(members),
            device=next((m.span.block.device for m in members if m.span.block.card != RAM_CARD), None),
            declaration=signature and signature.text,
            made_in=entry.origin.cell,
            named_in=entry.last_use.cell,
            expires=entry.expires,
            members=inner or (),
            at_risk=at_risk,
            attached_from=entry.attached.place if entry.attached else None,
            readers=entry.attached.other_readers if entry.attached else (),
            lacks_variable=entry.is_held and entry.variable is not None and not entry.is_bound(),
            torn=entry.torn and not dropped,
            out_of_date=entry.out_of_date.reason if entry.out_of_date and not dropped else None,
        )

    members = [member for member in entry.members if member.state != "released"]
    if entry.is_object:
        return _as_object(info(entry.id, entry.name, members, ()), entry, members)
    if not entry.is_dict:
        return info(entry.id, entry.name, members, None)
    inner = tuple(info(f"{entry.id}/{m.key!r}", f"{entry.name}[{m.key!r}]", [m], None) for m in members)
    return info(entry.id, entry.name, members, inner)


def describe_checkpoint(entry: Entry) -> CheckpointInfo:
    checkpoint, blocks = entry.checkpoint, entry.blocks()
    assert checkpoint is not None
    location: Literal["device", "parked", "host", "disk"] = "host"
    if not checkpoint.entries or any(block.card == DISK_CARD for block in blocks):  # Only an unreadable one is empty.
        location = "disk"
    elif any(block.parked for block in blocks):
        location = "parked"
    elif any(block.is_on_device for block in blocks):
        location = "device"
    return CheckpointInfo(
        label=checkpoint.label,
        names=tuple(saved.name for saved in checkpoint.entries),
        nbytes=checkpoint.nbytes,
        taken=checkpoint.moment,
        location=location,
        made_in=checkpoint.cell,
        non_finite=tuple(checkpoint.non_finite),
        shared_bytes=checkpoint.nbytes - entry.nbytes(),
    )
