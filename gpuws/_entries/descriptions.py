"""An entry as the keeper, checkpoints and dumps store it. docs/internals/keeper-protocol.md specifies the formats.

A description is a short outline, the details as JSON, and the skeletons. Unless the last two are small, they travel
as an attachment, which is not sent again while only the outline changes.
"""

import base64
import contextlib
import io
import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import xxhash

from .._keeper.protocol import Message
from .._memory.backend import HOST_CARD, Block, Layout
from .._memory.dtypes import as_dtype, name_of
from .._memory.heap import Span
from .._values.conversion import Key
from .entry import Checkpoint, Entry, LastUse, Member, Origin, OutOfDate, checkpoint_entry
from .recording import ARRAYS, BufferFacts, Lineage, Recording
from .signature import Signature

_FORMAT = 3
_LARGEST_INLINE = 16 << 10  # An attachment costs a descriptor, which thousands of small entries cannot each have.
_NOT_IN_REUSE = ("signature", "module", "cell")  # Of an origin's fields. A cell's number ends with its kernel.

_Size = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class Unreadable(Exception):
    """A description from a later release, or a damaged one."""


class Attachment(NamedTuple):
    """Bytes that the keeper holds as it holds a block: by a descriptor."""

    id: str  # A digest of the contents, so that they are not sent again while they stay the same.
    contents: bytes

    def facts(self) -> Message:
        return {"id": self.id, "size": len(self.contents), "card": HOST_CARD, "parked": False, "attachment": True}


class Outline(NamedTuple):
    """What can be told of an entry without its attachment."""

    name: str
    shape: list[int] | None = None
    dtype: str | None = None


def block_facts(block: Block) -> Message:
    return {"id": block.id, "size": block.size, "card": block.card, "parked": block.parked}


def block_from(facts: Message) -> Block:
    return Block(facts["size"], facts["card"], parked=facts["parked"], id=facts["id"])


# Writing.


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _member_facts(member: Member) -> Message:
    facts: Message = {
        "key": member.key,
        "shape": member.layout.shape,
        "dtype": name_of(member.layout.dtype),
        "order": member.layout.order,
        "block": member.span.block.id,
        "offset": member.span.offset,
        "checksum": None if member.checksum is None else f"{member.checksum:016x}",
    }
    if member.buffer:
        facts |= {"span": member.span.nbytes, "start": member.start, "buffer": member.buffer}
    return facts


def _stored_fields(record: Origin | Lineage, *left_out: str) -> Message:
    """Those that have their defaults are left out too, since most do."""
    defaults = record._field_defaults
    fields = ((name, value) for name, value in record._asdict().items() if name not in left_out)
    return {name: value for name, value in fields if name not in defaults or value != defaults[name]}


def details_of(entry: Entry) -> Message:
    """All but the skeleton."""
    origin, recording, lineage = entry.origin, entry.recording, entry.lineage
    reuse = {"version": 1, **_stored_fields(origin, *_NOT_IN_REUSE), "out_of_date": entry.out_of_date}
    details = {
        "id": entry.id,
        "module": origin.module,
        "incomplete": entry.incomplete,
        "signature": origin.signature and origin.signature.as_json(),
        "members": list(map(_member_facts, entry.live_members())),
        "reuse": reuse,
    }
    if (recording, lineage) != (ARRAYS, Lineage()):
        facts = _stored_fields(lineage) | {"wrappings": [wrapping.as_json() for wrapping in lineage.wrappings]}
        details["object"] = {"kind": recording.kind, "left_out": recording.left_out, **facts}
    return details


def skeleton_of(entry: Entry) -> bytes:
    return entry.recording.skeleton


def saved_facts(entry: Entry) -> Message:
    """An entry within a checkpoint or a dump."""
    return {"name": entry.name, "kept": entry.kept, "torn": entry.torn, **_crash_facts(entry), **details_of(entry)}


def _crash_facts(entry: Entry) -> Message:
    facts = {"died": entry.torn and entry.died, "whole": entry.whole_digest}
    return {name: value for name, value in facts.items() if value}


def checkpoint_facts(checkpoint: Checkpoint) -> Message:
    """All but its label, which changes, and its entries."""
    facts = {name: getattr(checkpoint, name) for name in ("moment", "cell", "random_state", "non_finite", "checksums")}
    return facts | {"variables": sorted(checkpoint.variables), "notes": dict(checkpoint.notes)}


def shape_and_dtype(entry: Entry) -> tuple[list[int], str]:
    """What `gpuws ls` shows of it."""
    if entry.is_object:
        return [len(entry.checkpoint.entries if entry.checkpoint else entry.members)], entry.recording.kind
    if entry.is_dict:
        return [len(entry.live_members())], "dict"
    return list(entry.members[0].layout.shape), name_of(entry.members[0].layout.dtype)


def outline_text(entry: Entry, attachment_id: str | None) -> str:
    shape, dtype = shape_and_dtype(entry)
    outline = {"format": _FORMAT, "name": entry.name, "shape": shape, "dtype": dtype}
    optional = {
        "attachment": attachment_id,
        "label": entry.checkpoint and entry.checkpoint.label,
        "torn": entry.torn or entry.in_use,
    }
    return _json(outline | {name: value for name, value in optional.items() if value} | _crash_facts(entry))


def describe(entry: Entry) -> tuple[str, Attachment | None]:
    if checkpoint := entry.checkpoint:
        skeletons = b"".join(each.recording.skeleton for each in checkpoint.entries)
        saved = [saved_facts(each) | {"skeleton": len(each.recording.skeleton)} for each in checkpoint.entries]
        details = _json({"id": entry.id, "checkpoint": checkpoint_facts(checkpoint), "entries": saved})
    else:
        skeletons, details = entry.recording.skeleton, _json(details_of(entry))
    if len(details) + len(skeletons) <= _LARGEST_INLINE:
        rest = f',"details":{details},"skeletons":"{base64.b64encode(skeletons).decode()}"}}'
        return outline_text(entry, None).removesuffix("}") + rest, None
    contents = b"".join([details.encode(), b"\n", skeletons])
    attachment = Attachment(xxhash.xxh3_128_hexdigest(contents), contents)
    return outline_text(entry, attachment.id), attachment


def to_record(entry: Entry, key: str, description: str) -> Message:
    return {
        "name": key,
        **({} if key == entry.title else {"title": entry.title}),
        "blocks": [*(block.id for block in entry.blocks()), *filter(None, [entry.attachment_id])],
        "nbytes": sum(member.span.nbytes for member in entry.live_members() if not member.is_borrowed),
        "kept": entry.kept,
        "rescued": entry.rescued and entry.is_waiting,
        "waiting": entry.is_waiting,
        "expires": entry.expires,
        "description": description,
    }


# Reading. A dump may be a stranger's, so the type of every field is checked.


def _stored_form(record: Any, *omitted: str, **others: tuple[Any, Any]) -> Any:
    """A struct with the fields of a named tuple, and with `others`, each given as a type and a default."""
    own = {name: (kind, record._field_defaults.get(name)) for name, kind in record.__annotations__.items()}
    fields = [(name, *field) for name, field in (own | others).items() if name not in omitted]
    return msgspec.defstruct(f"Stored{record.__name__}", fields)


def _with_fields(record: Any, stored: Any, **others: Any) -> Any:
    return record(**{name: getattr(stored, name) for name in record._fields if name not in others}, **others)


_StoredOrigin = _stored_form(Origin, *_NOT_IN_REUSE, version=(Literal[1], 1), out_of_date=(OutOfDate | None, None))
_StoredObject = _stored_form(Lineage, kind=(str, ""), left_out=(tuple[str, ...], ()), wrappings=(list[Message], []))


class _StoredMember(msgspec.Struct):
    key: Key
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=64)]
    dtype: str
    order: Literal["C", "F"]
    block: str
    offset: _Size
    checksum: str | None
    span: _Size | None = None
    start: _Size = 0
    buffer: BufferFacts | None = None


class _StoredEntry(msgspec.Struct):
    id: str
    module: str
    incomplete: bool
    signature: Message | None
    members: list[_StoredMember]
    reuse: _StoredOrigin = msgspec.field(default_factory=_StoredOrigin)  # type: ignore[valid-type]
    object: _StoredObject = msgspec.field(default_factory=_StoredObject)  # type: ignore[valid-type]
    name: str = ""
    kept: bool = False
    torn: bool = False
    died: float | None = None
    whole: str | None = None


@contextlib.contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, msgspec.ValidationError):
        raise Unreadable from None


def outline_of(record: Message) -> Outline:
    """Of a description that cannot be read, only the name is known."""
    with contextlib.suppress(Unreadable), reading():
        stored = json.loads(record["description"])
        if stored["format"] == 1:
            first, count = stored["members"][0], len(stored["members"])
            stored |= first if first["key"] is None else {"shape": [count], "dtype": "dict"}
        if stored["format"] <= _FORMAT:
            return Outline(record.get("title", stored.get("name", record["name"])), stored["shape"], stored["dtype"])
    return Outline(record["name"])


class SpanTable:
    """Gives every entry that describes the same bytes the same span."""

    def __init__(self, blocks: Mapping[str, Block]) -> None:
        self._blocks = blocks
        self._spans: dict[tuple[str, int], Span] = {}

    def span(self, block_id: str, offset: int, nbytes: int) -> Span:
        span = self._spans.setdefault((block_id, offset), Span(self._blocks[block_id], offset, nbytes))
        if span.nbytes != nbytes or not 0 <= offset <= offset + nbytes <= span.block.size:
            raise ValueError("the span does not fit its block")
        return span


def _member_from(stored: _StoredMember, spans: SpanTable) -> Member:
    layout = Layout(stored.shape, as_dtype(stored.dtype), stored.order)
    span = spans.span(stored.block, stored.offset, layout.nbytes if stored.span is None else stored.span)
    if layout.dtype.hasobject or stored.start + layout.nbytes > span.nbytes:
        raise ValueError("the array does not fit its span")
    checksum = None if stored.checksum is None else int(stored.checksum, 16)
    return Member(stored.key, layout, span, checksum, start=stored.start, buffer=stored.buffer)


def saved_from(facts: Message, spans: SpanTable, skeleton: bytes) -> Entry:
    """The inverse of `saved_facts`, and of `details_of`. Call it within `reading`."""
    stored: Any = msgspec.convert(facts, _StoredEntry)
    if not stored.members and not stored.object.kind:
        raise ValueError("an entry is empty")
    signature = stored.signature and Signature.from_json(stored.signature)
    wrappings = tuple(map(Signature.from_json, stored.object.wrappings))
    return Entry(
        stored.name,
        [_member_from(member, spans) for member in stored.members],
        _with_fields(Origin, stored.reuse, signature=signature, module=stored.module, cell=None),
        Recording(stored.object.kind, skeleton, stored.object.left_out),
        _with_fields(Lineage, stored.object, wrappings=wrappings),
        kept=stored.kept,
        incomplete=stored.incomplete,
        out_of_date=stored.reuse.out_of_date,
        torn=stored.torn,
        died=stored.died,
        whole_digest=stored.whole,
        id=stored.id,
    )


def checkpoint_from(facts: Message, label: str, entries: list[Entry]) -> Checkpoint:
    return Checkpoint(
        label,
        float(facts["moment"]),
        facts["cell"],
        entries,
        dict(facts["random_state"]),
        dict(facts["non_finite"]),
        tuple(facts.get("checksums", ())),
        frozenset(facts.get("variables", ())),
        dict(facts.get("notes", {})),
    )


def from_record(record: Message, spans: SpanTable, attachments: Mapping[str, bytes]) -> Entry:
    """The entry's spans do not yet count as users of their blocks."""
    with reading():
        outline = json.loads(record["description"])
        if outline["format"] > _FORMAT:
            raise Unreadable
        if "attachment" in outline:
            skeletons = io.BytesIO(attachments[outline["attachment"]])
            details = json.loads(skeletons.readline())
        else:  # Format 1 is the details alone.
            details = outline.get("details", outline)
            skeletons = io.BytesIO(base64.b64decode(outline.get("skeletons", "")))
        if "checkpoint" in details:
            saved = [saved_from(facts, spans, skeletons.read(facts["skeleton"])) for facts in details["entries"]]
            entry = checkpoint_entry(checkpoint_from(details["checkpoint"], outline["label"], saved), details["id"])
        else:
            entry = saved_from(details, spans, skeletons.read())
            entry.name = outline.get("name", record["name"])
        entry.state, entry.torn, entry.last_use = "waiting", bool(outline.get("torn")), LastUse(None, 0.0)
        entry.died, entry.whole_digest = outline.get("died", record.get("left")), outline.get("whole")
        entry.kept, entry.rescued, entry.expires = record["kept"], record["rescued"], record["expires"]
        return entry
