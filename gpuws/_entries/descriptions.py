"""An entry as the keeper stores it. docs/keeper-protocol.md specifies the formats.

Format 1 is one JSON text. Format 2 has a short JSON text and an attachment of any size, and is used
only for what format 1 cannot hold, such as objects, so that the first release can still reattach ordinary arrays.
"""

import contextlib
import io
import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import xxhash

from .._declarations.inputs.signature import Signature
from .._keeper import protocol
from .._keeper.protocol import Message
from .._memory.backend import HOST_CARD, Block, Layout
from .._memory.dtypes import as_dtype, name_of
from .._memory.heap import Span
from .cluster import Spread
from .entry import Checkpoint, Entry, LastUse, Member, Origin, OutOfDate, Source, checkpoint_entry
from .held_object import BufferFacts, HeldObject, Lineage, Pristine, Recording, Undo

TEXT_LIMIT = protocol.MESSAGE_LIMIT // 4  # Escaping may double a text, and a batch may hold one more.
_REUSE_VERSION = 1


class Unreadable(Exception):
    """A description from a later release, or a damaged one."""


class Attachment(NamedTuple):
    """Bytes that the keeper holds as it holds a block: by a descriptor."""

    id: str  # A digest of the contents, so that they are not sent again while they stay the same.
    contents: bytes

    def facts(self) -> Message:
        return {"id": self.id, "size": len(self.contents), "card": HOST_CARD, "parked": False, "attachment": True}


class Description(NamedTuple):
    text: str
    attachment: Attachment | None = None


class Outline(NamedTuple):
    """What can be told of an entry without its attachment."""

    name: str
    shape: list[int] | None = None
    dtype: str | None = None


def block_facts(block: Block) -> Message:
    return {"id": block.id, "size": block.size, "card": block.card, "parked": block.parked}


def block_from(facts: Message) -> Block:
    return Block(facts["size"], facts["card"], parked=facts["parked"], id=facts["id"])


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


def _object_facts(held: HeldObject) -> Message:
    """All but the skeleton."""
    lineage = held.lineage._asdict() | {"wrappings": [wrapping.as_json() for wrapping in held.lineage.wrappings]}
    return {"kind": held.recording.kind, "left_out": held.recording.left_out, **lineage}


def _object_from(facts: Message, skeleton: bytes) -> HeldObject:
    lineage = Lineage(
        born=facts["born"],
        pristine=facts["pristine"] and Pristine(*facts["pristine"]),
        was_asked_for=facts["was_asked_for"],
        links=dict(facts["links"]),
        live_classes=tuple((module, name) for module, name in facts["live_classes"]),
        has_computed_data=facts["has_computed_data"],
        wrappings=tuple(map(Signature.from_json, facts["wrappings"])),
        changed_by=tuple(facts["changed_by"]),
        spread=Spread.from_json(facts["spread"]) if facts.get("spread") else None,
        undos=tuple(Undo(*undo) for undo in facts.get("undos", ())),
    )
    return HeldObject(Recording(facts["kind"], skeleton, tuple(facts["left_out"])), lineage)


def _shape_and_dtype(members: list[Message]) -> Message:
    if members[0]["key"] is None:
        return {"shape": members[0]["shape"], "dtype": members[0]["dtype"]}
    return {"shape": [len(members)], "dtype": "dict"}


def _reuse_facts(entry: Entry) -> Message:
    facts = {name: getattr(entry.origin, name) for name in ("source", "reads", "once", "evaluation", "question")}
    return {"version": _REUSE_VERSION, **facts, "out_of_date": entry.out_of_date}


def _with_reuse_facts(entry: Entry, facts: Message | None) -> Entry:
    if facts is not None:
        if facts["version"] != _REUSE_VERSION:
            raise Unreadable
        source = facts["source"] and Source(tuple(facts["source"][0]), facts["source"][1])
        entry.origin = entry.origin._replace(
            source=source,
            reads=tuple(map(tuple, facts["reads"])),
            once=bool(facts.get("once")),
            evaluation=facts.get("evaluation", entry.id),
            question=facts.get("question"),
        )
        entry.out_of_date = facts["out_of_date"] and OutOfDate(*facts["out_of_date"])
    return entry


def details_of(entry: Entry) -> Message:
    """All but an object's skeleton. Checkpoints and dumps describe their entries in the same way."""
    signature = entry.origin.signature
    details = {
        "id": entry.id,
        "module": entry.origin.module,
        "incomplete": entry.incomplete,
        "signature": signature and signature.as_json(),
        "members": list(map(_member_facts, entry.live_members())),
        "reuse": _reuse_facts(entry),
    }
    return details | {"object": _object_facts(entry.object)} if entry.object else details


def skeleton_of(entry: Entry) -> bytes:
    return entry.object.recording.skeleton if entry.object else b""


def saved_facts(entry: Entry) -> Message:
    """An entry within a checkpoint or a dump."""
    return {"name": entry.name, "kept": entry.kept, "torn": entry.torn, **details_of(entry)}


def checkpoint_facts(checkpoint: Checkpoint) -> Message:
    """All but its label, which changes, and its entries."""
    facts = {name: getattr(checkpoint, name) for name in ("moment", "cell", "random_state", "non_finite", "checksums")}
    return facts | {"variables": sorted(checkpoint.variables), "notes": dict(checkpoint.notes)}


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


def _torn_facts(entry: Entry) -> Message:
    return {"torn": True} if entry.torn or entry.in_use else {}


def describe(entry: Entry, has_own_name: bool) -> Description:
    """`has_own_name` says whether the keeper can store the entry under its name, which format 1 needs."""
    if checkpoint := entry.checkpoint:
        skeletons = list(map(skeleton_of, checkpoint.entries))
        saved = [saved_facts(each) | {"skeleton": len(skeleton_of(each))} for each in checkpoint.entries]
        details: Message = {"id": entry.id, "checkpoint": checkpoint_facts(checkpoint), "entries": saved}
    else:
        skeletons, details = [skeleton_of(entry)], details_of(entry)
        text = _json({"format": 1, **details, **_torn_facts(entry)}) if has_own_name and not entry.object else None
        if text is not None and len(text) <= TEXT_LIMIT:
            return Description(text)
    contents = b"".join([_json(details).encode(), b"\n", *skeletons])
    return with_attachment(entry, Attachment(xxhash.xxh3_128_hexdigest(contents), contents))


def with_attachment(entry: Entry, attachment: Attachment) -> Description:
    if entry.checkpoint:
        outline = {"label": entry.checkpoint.label, "shape": [len(entry.checkpoint.entries)], "dtype": "checkpoint"}
    elif entry.object:
        outline = {"shape": [len(entry.members)], "dtype": entry.object.recording.kind}
    else:
        outline = _shape_and_dtype(list(map(_member_facts, entry.live_members())))
    text = _json({"format": 2, "name": entry.name, "attachment": attachment.id, **outline, **_torn_facts(entry)})
    return Description(text, attachment)


def to_record(entry: Entry, key: str, description: Description) -> Message:
    attached = [description.attachment.id] if description.attachment else []
    return {
        "name": key,
        **({} if key == entry.title else {"title": entry.title}),
        "blocks": [*(block.id for block in entry.blocks()), *attached],
        "nbytes": sum(member.span.nbytes for member in entry.live_members() if not member.is_borrowed),
        "kept": entry.kept,
        "rescued": entry.rescued and entry.is_waiting,
        "waiting": entry.is_waiting,
        "expires": entry.expires,
        "description": description.text,
    }


@contextlib.contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError):
        raise Unreadable from None


def outline_of(record: Message) -> Outline:
    """Of a description that cannot be read, only the name is known."""
    with contextlib.suppress(Unreadable), reading():
        stored = json.loads(record["description"])
        if stored["format"] == 1:
            return Outline(record["name"], **_shape_and_dtype(stored["members"]))
        if stored["format"] == 2:
            return Outline(record.get("title", stored["name"]), stored["shape"], stored["dtype"])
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


def _member_from(facts: Message, spans: SpanTable) -> Member:
    layout = Layout(tuple(facts["shape"]), as_dtype(facts["dtype"]), facts["order"])
    span, start = spans.span(facts["block"], facts["offset"], facts.get("span", layout.nbytes)), facts.get("start", 0)
    if layout.dtype.hasobject or not 0 <= start <= start + layout.nbytes <= span.nbytes:
        raise ValueError("the array does not fit its span")
    member = Member(facts["key"], layout, span, facts["checksum"] and int(facts["checksum"], 16), start=start)
    if "buffer" in facts:
        role, dtype, shape, *rest = facts["buffer"]
        member.buffer = BufferFacts(role, dtype, tuple(shape), *rest)
    return member


def _entry_from(name: str, details: Message, spans: SpanTable, skeleton: bytes) -> Entry:
    held = _object_from(details["object"], skeleton) if "object" in details else None
    if not details["members"] and not held:
        raise Unreadable
    members = [_member_from(facts, spans) for facts in details["members"]]
    origin = Origin(details["signature"] and Signature.from_json(details["signature"]), details["module"])
    entry = Entry(name, members, origin, held, incomplete=details["incomplete"], id=details["id"])
    return _with_reuse_facts(entry, details.get("reuse"))


def saved_from(facts: Message, spans: SpanTable, skeleton: bytes) -> Entry:
    entry = _entry_from(facts["name"], facts, spans, skeleton)
    entry.kept, entry.torn = bool(facts["kept"]), bool(facts["torn"])
    return entry


def from_record(record: Message, spans: SpanTable, attachments: Mapping[str, bytes]) -> Entry:
    """The entry's spans do not yet count as users of their blocks."""
    with reading():
        outline = json.loads(record["description"])
        if outline["format"] == 1:
            entry = _entry_from(record["name"], outline, spans, b"")
        elif outline["format"] == 2:
            rest = io.BytesIO(attachments[outline["attachment"]])
            details = json.loads(rest.readline())
            if "checkpoint" in details:
                saved = [saved_from(facts, spans, rest.read(facts["skeleton"])) for facts in details["entries"]]
                entry = checkpoint_entry(checkpoint_from(details["checkpoint"], outline["label"], saved), details["id"])
            else:
                entry = _entry_from(outline["name"], details, spans, rest.read())
        else:
            raise Unreadable
        entry.state, entry.torn, entry.last_use = "waiting", bool(outline.get("torn")), LastUse(None, 0.0)
        entry.kept, entry.rescued, entry.expires = record["kept"], record["rescued"], record["expires"]
        return entry
